//! The record of what was tried and could not be had, so that no fallback is silent.

mod log;

pub(crate) use log::{Log, STANDARD_ERROR, destination, printable};

use std::fmt::Display;
use std::sync::Mutex;

use ::log::Level;
use pindown_core::Switch;
use pindown_hal::{Error, ErrorKind, error, locked};

/// Further kinds of trouble go unsaid.
const MOST_WARNINGS: usize = 64;

#[derive(Debug)]
pub(crate) struct Fallbacks {
    errors: Mutex<Vec<Error>>,
    /// What a report adds to its advice: each kind of trouble, and how it was first said.
    warnings: Mutex<Vec<(String, String)>>,
    pub(crate) log: Log,
}

impl Fallbacks {
    /// `said` are the warnings about the settings, which the program's logger has had already.
    pub(crate) fn new(log: Log, said: &[String]) -> Self {
        said.iter().for_each(|warning| log.write(Level::Warn, warning));
        let warnings = Mutex::new(said.iter().map(|it| (String::new(), it.clone())).collect());
        Self { errors: Mutex::default(), warnings, log }
    }

    /// Logs `fallback` and keeps it.
    pub(crate) fn report(&self, fallback: Error) {
        self.log.say(Level::Warn, &fallback);
        locked(&self.errors).push(fallback);
    }

    /// Logs `message` and keeps it as advice, unless trouble of this `kind` has been.
    pub(crate) fn warn_once(&self, kind: &str, message: impl Display) {
        let mut warnings = locked(&self.warnings);
        if warnings.len() < MOST_WARNINGS && !warnings.iter().any(|(it, _)| it == kind) {
            warnings.push((kind.into(), message.to_string()));
            drop(warnings);
            self.log.say(Level::Warn, message);
        }
    }

    /// Keeps `message` as advice, for a fallback that has been logged already.
    pub(crate) fn advise(&self, message: &str) {
        locked(&self.warnings).push((String::new(), message.into()));
    }

    pub(crate) fn advice(&self) -> Vec<String> {
        locked(&self.warnings).iter().map(|(_, message)| message.clone()).collect()
    }

    /// Reports that `what` is not used, because of `error`.
    pub(crate) fn skip(&self, what: impl Display, error: Error) {
        self.report(error.with_context(format_args!("not using {what}")));
    }

    /// Gets `what` as far as `switch` asks: not at all, or else fail, or else do without.
    pub(crate) fn obtain<T>(
        &self,
        switch: Switch,
        what: &str,
        get: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        match switch {
            Switch::Off => Ok(None),
            Switch::On => get().map(Some),
            Switch::Auto => Ok(get().map_err(|error| self.skip(what, error)).ok()),
        }
    }

    /// The first of `candidates` for which `attempt` succeeds. If none does, the error has every reason.
    pub(crate) fn first_that_works<C: Copy + Display, T>(
        &self,
        candidates: &[C],
        mut attempt: impl FnMut(C) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_final = |kind| matches!(kind, ErrorKind::InvalidInput | ErrorKind::TimedOut);
        let mut failures = Vec::new();
        for &candidate in candidates {
            match attempt(candidate) {
                Ok(result) => {
                    failures.into_iter().for_each(|(candidate, error)| self.skip(candidate, error));
                    return Ok(result);
                }
                Err(error) if candidates.len() == 1 || is_final(error.kind()) => return Err(error),
                Err(error) => failures.push((candidate, error)),
            }
        }
        let reasons: Vec<_> = failures.iter().map(|(it, error)| format!("{it}: {error}")).collect();
        Err(error!(Unavailable, ("no back end works here. {}", reasons.join(". "))))
    }

    pub(crate) fn errors(&self) -> Vec<Error> {
        locked(&self.errors).clone()
    }

    pub(crate) fn messages(&self) -> Vec<String> {
        locked(&self.errors).iter().map(Error::to_string).collect()
    }
}
