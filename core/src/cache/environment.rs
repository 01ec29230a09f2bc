//! The cache's whole contract with the system around it, apart from the registrar.
#![allow(unsafe_code, reason = "memory safety rests on the host's barrier")]

use core::fmt;
use core::sync::atomic::AtomicUsize;

use super::{Budget, Limit};
use crate::journal::{Entry, Journal};
use crate::{DeviceError, Span};

/// What a cache may borrow from its embedder. Start from [`Environment::BARE`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Environment<'s> {
    /// Where monitors record releases.
    pub journal: &'s Journal,
    /// Decides which memory may stay cached.
    pub monitor: &'s dyn Monitor,
    /// Services of the operating system.
    pub host: &'s dyn Host,
    /// A budget shared with other caches. It replaces [`Config::max_bytes`](super::Config).
    pub budget: Option<&'s Budget>,
}

impl Environment<'_> {
    /// No operating system. Everything is cached, and the embedder reports each release through
    /// [`Cache::invalidate`](super::Cache::invalidate).
    pub const BARE: Self = Self { journal: &SILENT, monitor: &Bare, host: &Bare, budget: None };
}

impl fmt::Debug for Environment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").field("budget", &self.budget).finish_non_exhaustive()
    }
}

static SILENT: Journal<[Entry; 0]> = Journal::new();

struct Bare;

impl Monitor for Bare {
    fn watch(&self, _: Span) -> Result<Notice, Unwatched> {
        Ok(Notice::Prompt)
    }
}

// SAFETY: the default `barrier` promises nothing.
unsafe impl Host for Bare {}

/// Promises to report the release of pages. It is called with no lock held.
pub trait Monitor: Sync {
    /// Starts watching `pages`, which are about to be registered. Pages that it refuses are
    /// registered for one use.
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched>;

    /// Makes sure that every release so far has been reported. It is called before each hit on a
    /// [`Notice::Lagging`] region, which on `false` is not used.
    fn catch_up(&self) -> bool {
        true
    }

    /// A word that changes when the monitor may have stopped working. Every hit reads it.
    #[doc(hidden)]
    fn canary(&self) -> &AtomicUsize {
        static CONSTANT: AtomicUsize = AtomicUsize::new(0);
        &CONSTANT
    }

    /// Records whatever a change of the canary means. No key goes out until it returns.
    #[doc(hidden)]
    fn review(&self) {}
}

/// When a [`Monitor`] reports a release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// Before the address can be reused.
    Prompt,
    /// Perhaps only after, unless [`Monitor::catch_up`] is called.
    Lagging,
}

/// Why a [`Monitor`] does not vouch for some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unwatched {
    /// Nothing is watching.
    NoMonitor,
    /// They are shared or belong to a file, and can be dropped from elsewhere.
    SharedMapping,
    /// The processor cannot access them, so they may be a device's memory.
    Inaccessible,
    /// The monitor cannot watch them.
    Refused,
}

/// Services of an operating system. The defaults suit bare metal.
///
/// # Safety
/// `barrier` does what it says whenever it returns `true`.
pub unsafe trait Host: Sync {
    /// Makes every other thread pass a full memory fence, which spares each hit its own.
    ///
    /// The cache calls it once when it is made, and on `false` never again. If it fails later,
    /// regions that were hit stay registered until it succeeds.
    #[doc(alias = "membarrier")]
    fn barrier(&self) -> bool {
        false
    }

    /// Lets other threads run. `round` counts the calls of one wait, from 0.
    fn pause(&self, round: u32) {
        let _ = round;
        core::hint::spin_loop();
    }

    /// Whether this is a forked child, whose copy of the cache must do nothing. The host also
    /// has to move the journal's head in the child, which stops the lock-free hits.
    fn is_inherited(&self) -> bool {
        false
    }

    /// Unpins something else for a cache that has met `limit` and has nothing left to evict.
    /// Returns whether it did.
    fn relieve(&self, limit: Limit) -> bool {
        let _ = limit;
        false
    }

    /// Hears of each failed deregistration, also of those that no call can return.
    fn deregistration_failed(&self, pages: Span, cause: DeviceError) {
        let _ = (pages, cause);
    }
}
