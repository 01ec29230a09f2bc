//! Opening the caches, counting who uses them, and closing them after the last.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use pindown_core::cache::{Budget, Config, Environment};
use pindown_core::rails::{Link, MAX_RAILS};
use pindown_hal::{
    Chore, InChild, Process, Uncancellable, ZeroedPages, error, hides_pages, locked, may_cache,
};

use super::{
    Allowance, AppendOnly, Cache, Caches, LeasedRanges, Open, OwnedMemory, chores, limits,
};
use crate::device_memory::Vendors;
use crate::diagnostics::Fallbacks;
use crate::monitor::Monitors;
use crate::profile::{Profile, RailProfile};
use crate::{Device, Error, Keys, Registrar, Settings};

/// Keeps the [`Caches`] open. A context has one, as has each pool, owned lease and registration.
#[derive(Debug)]
pub(crate) struct User {
    /// The first rail's cache. Here a hit reaches it with one load less.
    first: NonNull<Cache>,
    caches: Arc<Caches>,
}

// SAFETY: `first` stands for a reference into the caches, which threads may share.
unsafe impl Send for User {}
// SAFETY: as for `Send`.
unsafe impl Sync for User {}

impl User {
    /// Makes a cache for each device. They have the first one's page size, and share its budget.
    pub(crate) fn open(
        rails: Vec<(Device, Link, Config)>,
        (monitors, vendors, profile): (Monitors, Vendors, Option<Profile>),
        (owned, allowance): (Arc<dyn OwnedMemory>, Allowance),
        fallbacks: Arc<Fallbacks>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let (common, devices) = (rails[0].2, rails.iter().map(|(device, ..)| device));
        let fork_hazard = devices.clone().find_map(limits::fork_hazard);
        if let Some(reason) = &fork_hazard {
            fallbacks.report(error!(Unavailable, "a fork will invalidate every region: {reason}"));
        }
        let profile = profile.map(Arc::new);
        let observers = (0..MAX_RAILS).filter_map(|rail| Some(RailProfile(profile.clone()?, rail)));
        let caches = Arc::new(Caches {
            observers: observers.collect(),
            profile,
            open: Open::default().into(),
            users: 1.into(),
            registrations: Arc::default(),
            zero_based: AppendOnly::default(),
            owned,
            monitors,
            vendors,
            budget: Budget::new(common.max_bytes),
            allowance,
            has_collector: settings.collector.into(),
            only_caller: chores::NOBODY.into(),
            process: Process::current()?,
            fallbacks,
            leased: settings.check_leases.then(LeasedRanges::default),
            page_size: common.page_size,
            needs_fork_protection: fork_hazard.is_some(),
            needs_shared_pages: limits::needs_shared_pages(devices),
        });
        // After a failure, its drop closes the caches that have been made.
        let mut user = Self { first: NonNull::dangling(), caches };
        rails.into_iter().try_for_each(|(device, link, config)| user.add(device, link, config))?;
        user.first = NonNull::from(&user.all()[0]);
        Ok(user)
    }

    /// Makes the cache of one more rail. One thread at a time calls it.
    pub(crate) fn add(&self, device: Device, link: Link, mut config: Config) -> Result<(), Error> {
        // SAFETY: only the caches and their borrowers get these, and the last user drops them all.
        let (lent, open): (&'static Caches, &Open) =
            unsafe { (&*Arc::as_ptr(&self.caches), &*self.open.get()) };
        let mut environment = Environment::BARE;
        (environment.journal, environment.monitor) = (lent.process.journal(), &lent.monitors);
        (environment.host, environment.budget) = (lent, Some(&lent.budget));
        environment.device_memory = Some(&lent.vendors);
        environment.classifier = Some(&lent.monitors);
        environment.observer = lent.observers.get(self.all().len()).map(|it| it as _);
        environment.around_release = |rest| (Uncancellable::new(), rest()).1;

        let fork_hazard = limits::fork_hazard(&device).filter(|_| !lent.needs_fork_protection);
        if let Some(reason) = &fork_hazard {
            lent.fallbacks.report(error!(
                Unavailable,
                "a fork will invalidate a new rail's regions: {reason}"
            ));
        }
        if may_cache(&device) {
            lent.fallbacks.report(error!(
                Unavailable,
                "libfabric's own cache may answer with a key for pages that are gone",
                "set FI_MR_CACHE_MAX_COUNT=0"
            ));
        }
        let is_lost = lent.needs_fork_protection || fork_hazard.is_some();
        config.fork_invalidates = is_lost;
        // SAFETY: the pages are dropped after the cache, here or by `Open`.
        let storage = unsafe { ZeroedPages::new(config.storage_bytes::<Keys>(), InChild::Copied) };
        let (pages, storage) = storage.map_err(|cause| {
            let error = Error::from(cause).with_context("no room for the cache's metadata");
            error.with_remedy("lower max_regions")
        })?;
        // The first time takes the loader's lock, which a miss must not.
        hides_pages(&device);
        if device.is_thread_bound() {
            lent.has_collector.store(false, Relaxed);
            locked(&open.borrowers).iter().for_each(|(chore, _)| chore.await_round());
        }
        let cache = Cache::new(device, config, environment, storage)?;
        // It can fail, so it comes before the cache is in place, and does nothing until then.
        let rail = self.all().len();
        let chore = Chore::new(move |occasion| lent.do_chores(rail, is_lost, occasion))?;
        if let Some(Err(error)) = lent.has_collector.load(Relaxed).then(|| chore.start_collector())
        {
            lent.has_collector.store(false, Relaxed);
            lent.fallbacks
                .report(error.with_context("freed memory stays pinned until the next pin"));
        }
        let mut subscription = None;

        locked(&open.storage).push(pages);
        lent.zero_based.push(link.is_zero_based, |_| ());
        open.caches.push(cache, |cache| {
            // SAFETY: the cache never moves, and `Open` drops the subscription first.
            subscription =
                lent.monitors.tracker().map(|tracker| unsafe { tracker.subscribe(cache) });
        });
        locked(&open.borrowers).push((chore, subscription));
        lent.set_budget(None, lent.has_collector.load(Relaxed));
        Ok(())
    }

    /// The first rail's cache.
    #[inline]
    pub(crate) fn first(&self) -> &Cache {
        // SAFETY: the caches are open, and never move.
        unsafe { self.first.as_ref() }
    }

    /// Whether dropping this one would close the caches.
    pub(crate) fn is_last(&self) -> bool {
        // Acquire: pairs with the other users' drops.
        self.users.load(Acquire) == 1
    }

    pub(crate) fn has_same_caches(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.caches, &other.caches)
    }
}

impl Deref for User {
    type Target = Caches;

    #[inline]
    fn deref(&self) -> &Caches {
        &self.caches
    }
}

impl Clone for User {
    fn clone(&self) -> Self {
        // First, so that the `Arc`'s check for overflow covers the count too.
        let caches = Arc::clone(&self.caches);
        // Relaxed: `self` keeps the count above 0.
        caches.users.fetch_add(1, Relaxed);
        Self { first: self.first, caches }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        // AcqRel: all that any user did comes before the closing.
        if self.users.fetch_sub(1, AcqRel) != 1 {
            return;
        }
        // The chores may still be reading the list. In a child, a thread that is gone may hold the lock.
        // SAFETY: nothing replaces it before the last step.
        let _ = unsafe { &(*self.open.get()).borrowers }.try_lock().map(|mut it| it.clear());
        self.owned.shut_down(self);
        // SAFETY: every other borrow of the caches came from a user, and none is left.
        let open = std::mem::take(unsafe { &mut *self.open.get() });
        // In a forked child, even closing a device could undo the parent's registrations.
        if self.process.is_inherited() {
            std::mem::forget(open.caches);
        }
    }
}
