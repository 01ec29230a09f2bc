//! Hooks in libc's own memory calls, which see what `free` does as well as what the program does.
//!
//! Other libraries overwrite a function's entry. These hooks replace the one instruction at which
//! it enters the kernel, so no thread can be caught halfway, and libc still does its own
//! bookkeeping and sets `errno`.
#![allow(unsafe_code, reason = "patches machine code")]

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
#[path = "."]
mod supported {
    #[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
    #[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
    mod arch;
    mod functions;
    pub(super) mod install;
    mod intercept;
    mod patch;
    mod self_test;
}

use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use pindown_core::Span;
use pindown_core::journal::Event;

use crate::lock::locked;
use crate::{Error, Process};

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
use supported::install::install;

#[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
fn install() -> Result<(), String> {
    Err("they need glibc on x86-64 or aarch64".into())
}

/// Hooks are never removed, and an attempt that failed is not repeated.
static INSTALLED: OnceLock<Result<Hooks, String>> = OnceLock::new();
/// SeqCst: whoever still sees `false` has its pending region in place before the flush is read.
static IS_LOST: AtomicBool = AtomicBool::new(false);

/// Eight bytes of code, and what they have to be.
#[derive(Clone, Copy, Debug)]
pub struct Canary {
    address: usize,
    expected: u64,
}

impl Canary {
    /// One that is always intact.
    pub fn constant() -> Self {
        static WORD: u64 = 0;
        // SAFETY: it is a static.
        unsafe { Self::at((&raw const WORD).expose_provenance()) }
    }

    /// One that never is.
    pub fn broken() -> Self {
        Self { expected: 1, ..Self::constant() }
    }

    /// # Safety
    /// The aligned word that holds `address` stays readable for ever.
    unsafe fn at(address: usize) -> Self {
        let canary = Self { address: address & !7, expected: 0 };
        Self { expected: canary.read(), ..canary }
    }

    #[inline(always)]
    fn read(&self) -> u64 {
        // SAFETY: the promise made to `at`. Volatile, since other libraries write it unannounced.
        unsafe { ptr::with_exposed_provenance::<u64>(self.address).read_volatile() }
    }

    /// Whether nobody has overwritten it.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        self.read() == self.expected
    }
}

/// The process's hooks, whose notices go to the [`Process`]'s journal.
#[derive(Debug)]
pub struct Hooks {
    /// The start of `munmap`, and then of every other function, and every patch.
    canaries: Vec<Canary>,
    /// The hooked functions.
    code: Vec<Span>,
}

impl Hooks {
    /// Installs and tests them, once. It declines if another library has hooked libc.
    pub fn install() -> Result<&'static Self, Error> {
        let _one_at_a_time = locked(&Process::shared()?.hooks);
        if INSTALLED.get().is_none()
            && let Err(reason) = install()
        {
            // Not `get_or_init`, whose lock a forked child could inherit while it is held.
            let _ = INSTALLED.set(Err(reason));
        }
        let reason = match INSTALLED.get() {
            Some(Ok(hooks)) if hooks.are_intact() => return Ok(hooks),
            Some(Err(reason)) => reason,
            _ => "another library has overwritten them",
        };
        Err(Error::unavailable(format_args!(
            "cannot use libc hooks: {reason}; use monitor=userfaultfd"
        )))
    }

    /// Whether they all still work. The first time that they do not, every cache is emptied.
    ///
    /// A library has to make libc's code writable before it can patch it, and the hook in
    /// `mprotect` sees that. Comparing the code catches one that goes round `mprotect`.
    pub fn are_intact(&self) -> bool {
        if !IS_LOST.load(SeqCst) && !self.canaries.iter().all(Canary::is_intact) {
            declare_lost();
        }
        !IS_LOST.load(SeqCst)
    }

    /// The start of `munmap`, which every hooking library overwrites. It is cheap enough for a hit.
    pub fn canary(&self) -> Canary {
        self.canaries.first().copied().unwrap_or_else(Canary::constant)
    }
}

fn declare_lost() {
    if !IS_LOST.swap(true, SeqCst) {
        record(Event::Suspected(Span::ALL));
    }
}

fn record(event: Event) {
    if let Some(process) = Process::existing() {
        process.journal().record(event);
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
