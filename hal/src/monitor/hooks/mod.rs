//! Hooks in libc's own memory calls, which see what `free` does as well as what the program does.
//!
//! Other libraries overwrite a function's entry, and then reach the kernel through libc's
//! `syscall`. These hooks sit where a function enters the kernel, `syscall` among them. So they see
//! a call whichever library came first, no thread can be caught halfway, and libc still does its
//! own bookkeeping and sets `errno`.
//!
//! ```text
//! libc ─▶ stub ─▶ entry ─▶ each copy of pindown, newest first ─▶ kernel
//!         patch   x86_64   chain, intercept
//! ```
#![allow(unsafe_code, reason = "patches machine code")]

#[cfg(has_hooks)]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
#[cfg(has_hooks)]
mod chain;
#[cfg(has_hooks)]
mod functions;
#[cfg_attr(not(has_hooks), path = "unsupported.rs")]
mod install;
#[cfg(has_hooks)]
mod intercept;
#[cfg(has_hooks)]
mod objects;
#[cfg(has_hooks)]
mod patch;
#[cfg(has_hooks)]
mod self_test;
#[cfg(has_hooks)]
mod site;
#[cfg(has_hooks)]
mod survey;

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use pindown_core::Span;
use pindown_core::journal::Event;

use crate::system::lock::locked;
use crate::system::process::PerProcess;
use crate::{Error, Tracker, error, with_ample_stack};
use install::Libc;

/// Hooks are never removed, and an attempt that failed is not repeated.
static INSTALLED: OnceLock<Result<Hooks, String>> = OnceLock::new();
/// Whether the hooks have taken stock of this process's mappings.
static HAS_SURVEYED: PerProcess<Mutex<bool>> = PerProcess::new();

/// Whether the hooks see every call through libc.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// The hooks see every call.
    Working,
    /// The hooks are being tested by a caller further up this thread's stack.
    Unsure,
    /// The hooks miss calls for this reason, and will not recover.
    Lost(&'static str),
}

/// The first word of a hooked function, which whoever hooks it or unhooks it changes.
#[derive(Debug)]
struct Canary {
    /// Relaxed: it is only compared.
    word: &'static AtomicUsize,
    /// SeqCst, like `Hooks::is_trusted`: a review's events come before its verdict.
    expected: AtomicUsize,
}

/// The process's hooks, which report to its [`Tracker`].
#[derive(Debug)]
pub struct Hooks {
    libc: Libc,
    /// `munmap`'s is the first.
    canaries: Vec<Canary>,
    /// Off during a review, and for good after one that failed.
    is_trusted: AtomicBool,
    loss: OnceLock<String>,
    sees_malloc: bool,
}

impl Hooks {
    /// Installs and tests them, once. Memory that is mapped by then counts as being of known origin.
    pub fn install() -> Result<&'static Self, Error> {
        let unavailable = |reason| {
            error!(Unavailable, "cannot use libc hooks: {reason}", "use monitor=userfaultfd")
        };
        let tracker = Tracker::current()?;
        if INSTALLED.get().is_none() {
            // Under no lock, since this takes the loader's. Threads that race each get to the same result.
            let _ = INSTALLED.set(Libc::locate().and_then(|libc| Self::new(libc, tracker)));
        }
        let hooks = match INSTALLED.get() {
            Some(Ok(hooks)) => hooks,
            Some(Err(reason)) => return Err(unavailable(reason.as_str())),
            None => return Err(unavailable("the process forked while they were being installed")),
        };
        if let Health::Lost(reason) = hooks.health() {
            return Err(unavailable(reason));
        }
        let mut has_surveyed = locked(HAS_SURVEYED.get_or_default()?);
        if !*has_surveyed {
            install::survey(tracker, hooks.sees_malloc, hooks.sees_malloc).map_err(|cause| {
                Error::system("read the list of mappings", cause, "mount /proc")
            })?;
            *has_surveyed = true;
        }
        Ok(hooks)
    }

    fn new(libc: Libc, tracker: &Tracker) -> Result<Self, String> {
        let canary = |entry: usize| Canary {
            // SAFETY: libc's code is readable and stays mapped, and the word is only loaded.
            word: unsafe { &*ptr::with_exposed_provenance(entry & !(size_of::<usize>() - 1)) },
            expected: AtomicUsize::new(0),
        };
        let canaries: Vec<_> = libc.entries().map(canary).collect();
        libc.hook(|| Self::note(&canaries))?;
        let (is_trusted, sees_malloc) = (AtomicBool::new(true), libc.sees_malloc(tracker));
        Ok(Self { libc, canaries, is_trusted, loss: OnceLock::new(), sees_malloc })
    }

    fn note(canaries: &[Canary]) {
        canaries.iter().for_each(|it| it.expected.store(it.word.load(Relaxed), SeqCst));
    }

    /// The hooks, if they have been installed. This is safe inside `malloc`.
    #[inline]
    fn existing() -> Option<&'static Self> {
        INSTALLED.get()?.as_ref().ok()
    }

    /// Whether there are hooks, and nobody has touched libc since they were tested.
    pub(crate) fn are_working() -> bool {
        Self::existing().is_some_and(Self::are_unchanged)
    }

    #[inline]
    fn are_unchanged(&self) -> bool {
        self.canaries.iter().all(|it| it.word.load(Relaxed) == it.expected.load(SeqCst))
            && self.is_trusted.load(SeqCst)
    }

    /// Whether they still work. If another library has hooked or unhooked libc, every cache is
    /// emptied, and the hooks are repaired and tested again.
    #[inline]
    pub fn health(&'static self) -> Health {
        match self.are_unchanged() {
            true => Health::Working,
            false => self.loss().unwrap_or_else(|| with_ample_stack(|| self.review())),
        }
    }

    /// Whether another library has overwritten them for good. It only reads flags.
    #[inline]
    pub fn are_lost() -> bool {
        Self::existing().is_some_and(|hooks| hooks.loss.get().is_some())
    }

    fn loss(&'static self) -> Option<Health> {
        self.loss.get().map(|reason| Health::Lost(reason))
    }

    #[cold]
    fn review(&'static self) -> Health {
        let Ok(tracker) = Tracker::current() else { return Health::Unsure };
        tracker.journal().record(Event::Suspected(Span::ALL));
        crate::system::loader::note_mapping();
        let Some(_turn) = Libc::await_turn() else { return Health::Unsure };
        if self.loss.get().is_none() && !self.are_unchanged() {
            self.is_trusted.store(false, SeqCst);
            // Calls may have gone unseen meanwhile.
            let outcome = self.libc.hook(|| Self::note(&self.canaries)).and_then(|()| {
                install::survey(tracker, false, self.sees_malloc)
                    .map_err(|cause| format!("the list of mappings cannot be read: {cause}"))
            });
            match outcome {
                Ok(()) => self.is_trusted.store(true, SeqCst),
                Err(reason) => {
                    _ = self.loss.set(format!("another library has overwritten them, and {reason}"))
                }
            }
        }
        self.loss().unwrap_or(Health::Working)
    }

    /// Takes stock of the stack and the heap again, after the record has lost every origin.
    pub fn recover(&self, tracker: &Tracker) {
        // Without the list, they merely stay of unknown origin.
        let _ = install::survey(tracker, false, self.sees_malloc);
    }

    /// The start of `munmap`, which every hooking library overwrites. It is cheap enough for a hit.
    pub fn canary(&self) -> Option<&'static AtomicUsize> {
        self.canaries.first().map(|canary| canary.word)
    }

    /// Whether `malloc` gets its memory through libc. If not, older mappings are of unknown origin.
    pub fn sees_malloc(&self) -> bool {
        self.sees_malloc
    }
}

/// Stops glibc's `malloc` from giving memory back, for the whole process. Returns whether it could.
#[doc(alias = "disable_sbrk")]
pub fn keep_freed_memory() -> bool {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator.
    return unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1) == 1 && libc::mallopt(libc::M_MMAP_MAX, 0) == 1
    };
    #[cfg(not(target_env = "gnu"))]
    false
}
