//! The record of what was tried and could not be had, so that no fallback is silent.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use pindown_core::Switch;
use pindown_hal::{Error, ErrorKind, error, locked};

#[derive(Debug, Default)]
pub(crate) struct Fallbacks(Mutex<Vec<Error>>, Mutex<BTreeSet<String>>);

impl Fallbacks {
    /// Logs `fallback` and keeps it.
    pub(crate) fn report(&self, fallback: Error) {
        log::warn!("{fallback}");
        locked(&self.0).push(fallback);
    }

    /// Logs `cause` in its `context`, unless that cause has been logged before.
    pub(crate) fn warn_once(&self, cause: Error, context: impl FnOnce() -> String) {
        if locked(&self.1).insert(cause.reason().into()) {
            log::warn!("{}", cause.with_context(context()));
        }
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
        locked(&self.0).clone()
    }

    pub(crate) fn messages(&self) -> Vec<String> {
        locked(&self.0).iter().map(Error::to_string).collect()
    }
}
