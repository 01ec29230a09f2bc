//! One context's registration caches: one for each rail, under one monitor and one budget.
#![allow(unsafe_code, reason = "the caches borrow from the set that holds them")]

mod allowance;
mod append_only;
mod chores;
mod lease;
mod leased;
mod limits;
mod regions;
mod registration;
mod user;

pub(crate) use allowance::Allowance;
pub(crate) use append_only::AppendOnly;
pub(crate) use lease::CoreLease;
pub use lease::{Lease, OwnedLease};
pub(crate) use limits::config;
pub use regions::MemoryRegion;
pub use registration::Registration;
pub(crate) use registration::announce_release;
pub(crate) use user::User;

use std::cell::UnsafeCell;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pindown_core::cache::{self, Budget, Host};
use pindown_core::unstable::Explain;
use pindown_hal::{
    Chore, FutexLock, Occasion, Process, Subscription, ZeroedPages, host, is_pinnable,
};

use crate::device_memory::Vendors;
use crate::diagnostics::Fallbacks;
use crate::monitor::Monitors;
use crate::profile::{Profile, RailProfile};
use crate::{Access, CacheError, Device, DeviceError, Limit, PageSize, Span};
use leased::LeasedRanges;

pub(crate) type Cache = cache::Cache<'static, Device, FutexLock>;

/// Memory that stays registered until its owner says otherwise, as the pools' does.
pub(crate) trait OwnedMemory: Debug + Send + Sync {
    /// Deregisters some that is not in use, and returns whether it did.
    fn make_room(&self, caches: &Caches) -> bool;

    /// Gives back what has long been spare, and keeps a fork from copying what is free.
    fn do_chores(&self, caches: &Caches, occasion: Occasion);

    /// Deregisters all of it, since the caches' last user has gone.
    fn shut_down(&self, caches: &Caches);
}

/// The caches, and everything that they borrow. Only a [`User`] lends it out.
#[derive(Debug)]
pub(crate) struct Caches {
    /// Replaced only by the drop of the last user, when nothing else has it.
    open: UnsafeCell<Open>,
    users: AtomicUsize,
    /// The users that are a [`Registration`]. Each is counted here for a moment longer than there.
    registrations: Arc<AtomicUsize>,
    owned: Arc<dyn OwnedMemory>,
    pub(crate) monitors: Monitors,
    pub(crate) vendors: Vendors,
    pub(crate) profile: Option<Arc<Profile>>,
    /// The profile as each rail would see it.
    observers: Vec<RailProfile>,
    /// Whether a peer names the bytes of each rail's regions by their offsets.
    zero_based: AppendOnly<bool>,
    pub(crate) budget: Budget,
    pub(crate) allowance: Allowance,
    /// Whether the collector's thread may call every registrar. Relaxed: a rail that forbids that is
    /// published afterwards.
    has_collector: AtomicBool,
    /// Otherwise, the thread that has called them, if there is just one. Relaxed: it is only compared.
    only_caller: AtomicUsize,
    pub(crate) process: &'static Process,
    pub(crate) fallbacks: Arc<Fallbacks>,
    /// Present under `check_leases`.
    pub(crate) leased: Option<LeasedRanges>,
    pub(crate) page_size: PageSize,
    /// Whether a fork can take pinned pages from this process.
    pub(crate) needs_fork_protection: bool,
    /// Whether pools are made of shared pages, which `mprotect` cannot move.
    pub(crate) needs_shared_pages: bool,
}

// SAFETY: `open` is only read while more than one thread can reach it.
unsafe impl Sync for Caches {}

/// The fields are dropped in this order, since each borrows the next.
#[derive(Debug, Default)]
struct Open {
    /// What lets the chores, the hooks and the userfaultfd reach the caches.
    borrowers: Mutex<Vec<(Chore, Option<Subscription>)>>,
    /// One for each rail that has a device.
    caches: AppendOnly<Cache>,
    storage: Mutex<Vec<ZeroedPages>>,
}

impl Caches {
    /// Each rail's cache, in order.
    #[inline]
    pub(crate) fn all(&self) -> &[Cache] {
        // SAFETY: see the field.
        unsafe { (*self.open.get()).caches.as_slice() }
    }

    #[inline]
    pub(crate) fn cache_of(&self, rail: usize) -> Result<&Cache, CacheError> {
        let missing =
            CacheError::Config("no rail with a device has that number; they count from 0");
        self.all().get(rail).ok_or(missing)
    }

    pub(crate) fn is_zero_based(&self, rail: usize) -> bool {
        self.zero_based.as_slice().get(rail) == Some(&true)
    }

    /// Does `work` with every cache, even after a failure, and returns the first failure.
    pub(crate) fn on_every_rail(
        &self,
        work: impl Fn(&Cache) -> Result<(), CacheError>,
    ) -> Result<(), CacheError> {
        self.all().iter().map(work).fold(Ok(()), Result::and)
    }

    /// Every pin's outcome goes through here, so that each failure is counted.
    #[inline(always)]
    pub(crate) fn noted<T>(&self, outcome: Result<T, CacheError>) -> Result<T, CacheError> {
        outcome.inspect_err(|error| self.note_failure(error))
    }

    /// Counts a pin that has failed, and logs the first of each kind.
    #[cold]
    pub(crate) fn note_failure(&self, error: &CacheError) {
        let is_counted = *error != CacheError::NotCached && !self.process.is_inherited();
        if let Some(profile) = self.profile.as_ref().filter(|_| is_counted) {
            profile.note_failure();
            self.fallbacks
                .warn_once(Explain::remedy(error), format_args!("a pin has failed: {error}"));
        }
    }

    /// The leases, if they are being checked. In a forked child, a thread that is gone may hold their lock.
    #[inline]
    pub(crate) fn leased(&self) -> Option<&LeasedRanges> {
        self.leased.as_ref().filter(|_| !self.process.is_inherited())
    }

    /// Notes a new lease, and returns whether leases are being checked.
    #[inline]
    pub(crate) fn track(&self, address: usize, len: usize) -> bool {
        self.leased().inspect(|leased| leased.add(address, len)).is_some()
    }

    #[inline]
    pub(crate) fn untrack(&self, address: usize, len: usize) {
        self.leased().inspect(|leased| leased.remove(address, len));
    }
}

// SAFETY: `membarrier` returns only when every running thread of the process has fenced.
unsafe impl Host for Caches {
    fn barrier(&self) -> bool {
        host::barrier()
    }

    fn pause(&self, round: u32) {
        host::pause(round);
    }

    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    fn has_collector(&self) -> bool {
        self.has_collector.load(Relaxed)
    }

    fn note_garbage(&self, bytes: usize) {
        Chore::hurry(bytes);
    }

    fn review_budget(&self, pages: Span) {
        self.set_budget(Some(pages), self.has_collector());
    }

    fn may_mean_full(&self, cause: DeviceError, pages: Option<Span>, access: Access) -> bool {
        matches!(cause, DeviceError::BadAddress | DeviceError::Other(libc::EIO | libc::EAGAIN))
            && pages.is_none_or(|pages| is_pinnable(pages, access))
    }

    fn before_registering(&self) {
        if !self.has_collector() {
            self.note_caller();
        }
        if let caches @ [_, _, ..] = self.all() {
            caches.iter().for_each(Cache::collect_invalidated);
        }
    }

    fn relieve(&self, limit: Limit) -> bool {
        let is_shared = !matches!(limit, Limit::Regions(_));
        let is_raised = || {
            let before = self.budget.ceiling();
            let is_higher = self.allowance.ceiling(self.all().len()) > before;
            is_higher.then(|| self.set_budget(None, self.has_collector())).is_some()
        };
        is_shared && self.all().iter().any(|cache| cache.evict_for(limit) == Ok(true))
            || is_raised()
            || self.owned.make_room(self)
    }

    fn deregistration_failed(&self, pages: Span, cause: DeviceError) {
        let message = format_args!("cannot deregister {pages}, which stays pinned: {cause}");
        self.fallbacks.log.say(log::Level::Error, message);
    }
}
