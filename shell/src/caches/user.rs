//! Opening the caches, counting who uses them, and closing them after the last.

use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use pindown_core::cache::{Budget, Config, Environment};
use pindown_core::unstable::{set_inspector, set_observer};
use pindown_hal::{BeforeFork, InChild, Process, ZeroedPages, error};

use super::{Cache, Caches, LeasedRanges, Open, OwnedMemory, fork, limits};
use crate::device_memory::Vendors;
use crate::diagnostics::Fallbacks;
use crate::monitor::Monitors;
use crate::profile::{Profile, RailProfile};
use crate::{Device, Error, Keys};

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
        (devices, configs): (Vec<Device>, Vec<Config>),
        (monitors, vendors, profile): (Monitors, Vendors, Option<Profile>),
        owned: Arc<dyn OwnedMemory>,
        fallbacks: Arc<Fallbacks>,
        checks_leases: bool,
    ) -> Result<Self, Error> {
        let common = configs[0];
        let fork_hazard = devices.iter().find_map(limits::fork_hazard);
        if let Some(reason) = &fork_hazard {
            fallbacks.report(error!(Unavailable, "a fork will invalidate every region: {reason}"));
        }
        let profile = profile.map(Arc::new);
        let observers =
            (0..devices.len()).filter_map(|rail| Some(RailProfile(profile.clone()?, rail)));
        let caches = Arc::new(Caches {
            observers: observers.collect(),
            profile,
            open: Open::default().into(),
            users: 1.into(),
            registrations: Arc::default(),
            owned,
            monitors,
            vendors,
            budget: Budget::new(common.max_bytes),
            process: Process::current()?,
            fallbacks,
            leased: checks_leases.then(LeasedRanges::default),
            page_size: common.page_size,
            needs_fork_protection: fork_hazard.is_some(),
            needs_shared_pages: limits::needs_shared_pages(&devices),
        });
        // SAFETY: only the caches get this. They are dropped before the last `Arc` is: by the last
        // user, or here after a failure.
        let lent: &'static Caches = unsafe { &*Arc::as_ptr(&caches) };
        let mut environment = Environment::BARE;
        (environment.journal, environment.monitor) = (lent.process.journal(), &lent.monitors);
        (environment.host, environment.budget) = (lent, Some(&lent.budget));
        environment.device_memory = Some(&lent.vendors);
        set_inspector(&mut environment, &lent.monitors);

        let mut open = Open::default();
        for (rail, (device, mut config)) in devices.into_iter().zip(configs).enumerate() {
            lent.observers.get(rail).inspect(|&observer| set_observer(&mut environment, observer));
            config.fork_invalidates = lent.needs_fork_protection;
            // SAFETY: `Open` drops the pages after the caches.
            let storage =
                unsafe { ZeroedPages::new(config.storage_bytes::<Keys>(), InChild::Copied) };
            let (pages, storage) = storage.map_err(|cause| {
                let error = Error::from(cause).with_context("no room for the cache's metadata");
                error.with_remedy("lower max_regions")
            })?;
            open.storage.push(pages);
            open.caches.push(Cache::new(device, config, environment, storage)?);
        }
        if let Some(tracker) = lent.monitors.tracker() {
            // SAFETY: the vector never grows again, and `Open` drops the subscriptions first.
            open.subscriptions
                .extend(open.caches.iter().map(|it| unsafe { tracker.subscribe(it) }));
        }
        for cache in &open.caches {
            // SAFETY: as for the subscriptions.
            let (cache, is_lost) = (unsafe { &*ptr::from_ref(cache) }, lent.needs_fork_protection);
            open.before_fork.push(BeforeFork::new(move || fork::prepare(cache, is_lost))?);
        }
        // SAFETY: nobody has asked for the caches yet. The monitors reach them by subscription.
        unsafe { *caches.open.get() = open };
        Ok(Self { first: NonNull::from(&caches.all()[0]), caches })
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
        self.owned.shut_down(self);
        // SAFETY: every borrow of the caches came from a user, and none is left.
        let open = std::mem::take(unsafe { &mut *self.open.get() });
        // In a forked child, even closing a device could undo the parent's registrations.
        if self.process.is_inherited() {
            std::mem::forget(open.caches);
        }
    }
}
