//! The cache's whole contract with the system around it, apart from the registrar.
#![allow(unsafe_code, reason = "memory safety rests on the host's barrier")]

use core::fmt;
use core::sync::atomic::AtomicUsize;

use super::{Budget, DeviceMemory, Host, Limit, Misses};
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
    /// Recognises the memory of GPUs and other accelerators. It needs the feature `device-memory`.
    pub device_memory: Option<&'s dyn DeviceMemory>,
    /// It is asked in place of [`Monitor::watch`].
    #[doc(hidden)]
    pub classifier: Option<&'s dyn Classifier>,
    #[doc(hidden)]
    pub observer: Option<&'s dyn Observer>,
    /// It runs the only part of a release that can call the registrar, the host or the observer.
    #[doc(hidden)]
    pub around_release: fn(&dyn Fn()),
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
        classifier: None,
        observer: None,
        around_release: |rest| rest(),
    };
}

// Through these, a build that lacks a feature also lacks the code behind it.
pub(super) const HAS_DEVICES: bool = cfg!(feature = "device-memory");
pub(super) const HAS_CHECKS: bool = HAS_DEVICES || IS_HOSTED;
const IS_HOSTED: bool = cfg!(feature = "unstable");

impl<'s> Environment<'s> {
    pub(super) fn device_memory(&self) -> Option<&'s dyn DeviceMemory> {
        self.device_memory.filter(|_| HAS_DEVICES)
    }

    pub(super) fn classifier(&self) -> Option<&'s dyn Classifier> {
        self.classifier.filter(|_| IS_HOSTED)
    }

    pub(super) fn observer(&self) -> Option<&'s dyn Observer> {
        self.observer.filter(|_| IS_HOSTED)
    }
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
    /// No key goes out until it returns. It may also be called when nothing has changed.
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
    /// The monitor cannot tell yet.
    Pending,
}

/// A monitor that can also vouch for a whole range at once, or by looking at pages before each hit.
pub trait Classifier: Sync {
    /// Does [`Monitor::watch`]. With `is_persistent`, only unmaps need be noticed.
    fn watch(&self, pages: Span, is_persistent: bool) -> Result<Terms, Unwatched>;

    /// Whether `pages` are still what they were when `tag` was given for them.
    fn is_current(&self, pages: Span, tag: u64) -> bool;

    /// The word that [`Terms::Counted`] is about. It is asked for once.
    fn counter(&self) -> &AtomicUsize {
        Bare.canary()
    }

    /// Whether its terms hold. While they do not, its regions stay but serve no pin, and pins call
    /// [`Monitor::review`]. It has to record an event, of any range, once this has turned false.
    fn is_settled(&self) -> bool {
        true
    }
}

/// How a [`Classifier`] vouches for pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Terms {
    /// By reporting their release.
    Notice(Notice),
    /// By prompt reports, as for all of this range. That holds until an event touches the range, or
    /// the cache is asked whether it has regions there.
    Within(Span),
    /// By [`Classifier::is_current`], with this tag, in addition to any reports.
    Checked(u64),
    /// By prompt reports, and only while [`Classifier::counter`] has this value.
    Counted(usize),
}

/// It is told of each registration and each deregistration, with no lock held, and never of a hit.
pub trait Observer: Sync {
    /// The time, in any unit.
    fn now(&self) -> u64;

    /// A pin of `asked` has registered `region`, which took from `since` on. `reason` counts only that pin.
    fn registered(&self, asked: Span, region: Span, reason: Misses, since: u64);

    /// `region` has been deregistered, which took from `since` on.
    fn deregistered(&self, region: Span, end: End, since: u64);
}

/// Why a region has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It was idle, and this was in another's way.
    Evicted(Limit),
    /// It was invalidated or merged.
    Invalidated,
    /// It was not to outlast its leases.
    Unleased,
}
