//! Hooks in the process's memory calls: libc's own, and those that a survey finds in other code.
//!
//! Other libraries overwrite a function's entry, and then reach the kernel through libc's
//! `syscall`. These hooks sit where a function enters the kernel, `syscall` among them. So they see
//! a call whichever library came first, no thread can be caught halfway, and libc still does its
//! own bookkeeping and sets `errno`.
//!
//! ```text
//! site ─▶ stub ─▶ entry ─▶ each copy of pindown, newest first ─▶ kernel
//!         patch   x86_64   chain, intercept
//! ```
#![allow(unsafe_code, reason = "patches machine code")]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod chain;
mod functions;
mod install;
mod intercept;
mod judge;
mod loaded;
mod locking;
mod patch;
mod self_test;
mod site;
mod stock;
mod survey;
mod verdict;

use std::io::{self, Read, Seek};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use super::code::Image;
use super::hazard::Hazard;
use crate::{Error, Tracker, error};
use install::Libc;
use survey::Survey;

/// Hooks are never removed, and an attempt that failed is not repeated.
static INSTALLED: OnceLock<Result<Hooks, String>> = OnceLock::new();

/// The process's hooks, which report to its [`Tracker`].
#[derive(Debug)]
pub struct Hooks {
    libc: Libc,
    loss: OnceLock<String>,
}

impl Hooks {
    /// Installs and tests them, once, and starts the survey.
    pub fn install() -> Result<&'static Self, Error> {
        let unavailable = |reason| {
            error!(Unavailable, "cannot use libc hooks: {reason}", "use monitor=userfaultfd")
        };
        Tracker::current()?;
        if INSTALLED.get().is_none() {
            // Under no lock, since this takes the loader's. Threads that race each get to the same result.
            let _ = INSTALLED.set(Libc::install().map(|libc| Self { libc, loss: OnceLock::new() }));
        }
        let hooks = match INSTALLED.get() {
            Some(Ok(hooks)) => hooks,
            Some(Err(reason)) => return Err(unavailable(reason.as_str())),
            None => return Err(unavailable("the process forked while they were being installed")),
        };
        Survey::start(hooks)?;
        hooks.loss().map_or(Ok(hooks), |reason| Err(unavailable(reason)))
    }

    /// The hooks, if they have been installed. This is safe inside `malloc`.
    #[inline]
    fn existing() -> Option<&'static Self> {
        INSTALLED.get()?.as_ref().ok()
    }

    /// Whether [`hazard`](Self::hazard) and [`loss`](Self::loss) are up to date. They are not once code has
    /// been mapped, or another library has hooked or unhooked libc.
    #[inline]
    pub fn is_settled(&self) -> bool {
        Survey::is_complete(&self.libc) || self.loss().is_some()
    }

    /// Brings them up to date, unless that is left to another thread. Returns whether they are.
    #[inline]
    pub fn settle(&'static self) -> bool {
        self.is_settled() || (Survey::advance(self), self.is_settled()).1
    }

    /// The worst that the process's code can do unseen, and its cause. It never gets better.
    #[inline]
    pub fn hazard(&self) -> (Hazard, &'static str) {
        verdict::current()
    }

    /// Why they miss calls through libc, if they do. They will not recover.
    #[inline]
    pub fn loss(&self) -> Option<&str> {
        self.loss.get().map(String::as_str)
    }

    /// Whether another library has overwritten them for good.
    #[inline]
    pub fn are_lost() -> bool {
        Self::existing().is_some_and(|hooks| hooks.loss().is_some())
    }

    /// Gives a thread that has only just taken the survey over a few milliseconds to finish it.
    pub fn await_survey(&self) {
        Survey::await_thread(self);
    }

    /// Takes stock of the mappings again, after the record has lost every origin.
    pub fn recover(&self, tracker: &Tracker) {
        // Without the list, they merely stay of unknown origin.
        let _ = stock::take_stock(tracker, self.hazard().0 != Hazard::Remaps);
    }

    /// The start of `munmap`, which every hooking library overwrites. It is cheap enough for a hit.
    pub fn canary(&self) -> Option<&'static AtomicUsize> {
        self.libc.canary()
    }

    /// What a survey would make of `file`: how many calls it would hook, and the hazard of the rest.
    pub fn survey_file(file: impl Read + Seek) -> io::Result<(usize, Hazard)> {
        judge::judge(&mut Image::new(file)?, 0..usize::MAX, 0).map(|it| (it.sites.len(), it.hazard))
    }
}
