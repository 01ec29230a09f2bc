//! The cache's whole contract with the system around it, apart from the registrar.
#![allow(unsafe_code, reason = "memory safety rests on the host's barrier")]

use core::fmt;
use core::sync::atomic::AtomicUsize;

use super::observer::Observer;
use super::{Budget, DeviceMemory, Host};
use crate::Span;
use crate::journal::{Entry, Journal};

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
    /// Recognises the memory of GPUs and other accelerators.
    pub device_memory: Option<&'s dyn DeviceMemory>,
    /// It is asked in place of [`Monitor::watch`].
    pub(super) inspector: Option<&'s dyn Inspector>,
    pub(super) observer: Option<&'s dyn Observer>,
    /// It runs the rest of a release that goes on to the lock.
    pub(super) around_release: fn(&dyn Fn()),
}

impl Environment<'_> {
    /// No operating system. Everything is cached, and the embedder reports each release through
    /// [`Cache::invalidate`](super::Cache::invalidate).
    pub const BARE: Self = Self {
        journal: &SILENT,
        monitor: &Bare,
        host: &Bare,
        budget: None,
        device_memory: None,
        inspector: None,
        observer: None,
        around_release: |rest| rest(),
    };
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

    /// A word that changes when the monitor may have stopped working, such as the code that it has
    /// patched.
    ///
    /// Every hit reads it.
    fn canary(&self) -> &AtomicUsize {
        static CONSTANT: AtomicUsize = AtomicUsize::new(0);
        &CONSTANT
    }

    /// Records in the journal whatever a change of the [`canary`](Self::canary) means.
    ///
    /// No key goes out until it returns.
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

/// A monitor that can also vouch for pages by looking at them before each hit.
pub trait Inspector: Sync {
    /// Does [`Monitor::watch`]. With `is_persistent`, only unmaps need be noticed.
    fn watch(&self, pages: Span, is_persistent: bool) -> Result<Terms, Unwatched>;

    /// Whether `pages` are still what they were when `tag` was given for them.
    fn is_current(&self, pages: Span, tag: u64) -> bool;
}

/// How an [`Inspector`] vouches for pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// By reporting their release.
    Notice(Notice),
    /// By [`Inspector::is_current`], with this tag, in addition to any reports.
    #[cfg_attr(not(feature = "unstable"), expect(dead_code, reason = "only hosts inspect"))]
    Checked(u64),
}
