//! The caches of one context, together with everything that they borrow.
#![allow(unsafe_code, reason = "the caches borrow from the struct that owns them")]

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

use pindown_core::cache::{self, Budget, Environment};
use pindown_core::rails::Network;
use pindown_core::{Access, PageSize, Span, Storage, Switch};
use pindown_hal::{
    Device, Error, ErrorKind, FutexLock, Keys, Pages, Process, Subscription, Tracker,
};

use crate::monitor::Monitors;
use crate::pool::{LeasedRanges, Pools};
use crate::services::Services;
use crate::settings::{Settings, invalid};
use crate::statistics::Fallbacks;
use crate::{CacheError, Limit, Rail, backend, limits};

pub(crate) type Cache = cache::Cache<'static, Device, FutexLock>;

/// What the caches borrow.
#[derive(Debug)]
pub(crate) struct Surroundings {
    pub(crate) monitors: Monitors,
    pub(crate) services: Services,
    pub(crate) budget: Budget,
    pub(crate) fallbacks: Arc<Fallbacks>,
}

#[derive(Debug)]
pub(crate) struct Engine {
    /// One for each rail that has a device. There is at least one.
    caches: ManuallyDrop<Vec<Cache>>,
    /// What lets the hooks and the userfaultfd reach the caches.
    subscriptions: Vec<Subscription>,
    /// With a monitor, and once it has been lost.
    networks: [Network; 2],
    pub(crate) pools: Pools,
    /// Each shared pool and symmetric heap that is registered here has a clone.
    pub(crate) registrations: Arc<()>,
    /// Present under `check_leases`.
    pub(crate) leased: Option<LeasedRanges>,
    pub(crate) page_size: PageSize,
    /// Whether a fork can take pinned pages from this process.
    pub(crate) fears_fork: bool,
    /// Whether pools are made of shared pages, which `mprotect` cannot move.
    pub(crate) shares_pool_pages: bool,
    pub(crate) surroundings: Arc<Surroundings>,
    _storage: Vec<Pages>,
}

impl Engine {
    pub(crate) fn new(
        rails: Vec<Rail>,
        settings: &Settings,
        fallbacks: Fallbacks,
    ) -> Result<Arc<Self>, Error> {
        let links: Vec<_> = rails.iter().map(|rail| rail.link).collect();
        let unmonitored = Network::new(&links, limits::policy(settings))?;
        let is_in_order = rails.is_sorted_by_key(|rail| rail.device.is_none());
        let devices: Vec<_> = rails.into_iter().filter_map(|rail| rail.device).collect();
        let configs = devices.iter().map(|device| limits::config(settings, device));
        let configs = configs.collect::<Result<Vec<_>, _>>()?;
        let Some(&common) = configs.first().filter(|_| is_in_order) else {
            return Err(invalid("the first rail needs a device, and those without one come last"));
        };
        let process = Process::current()?;
        let fallbacks = Arc::new(fallbacks);
        let monitors = Monitors::start(settings, Arc::clone(&fallbacks))?;
        let mut policy = *unmonitored.policy();
        (policy.leave_pinned, policy.leave_pinned_pipeline) = monitors.what_stays(settings);
        let networks = [Network::new(&links, policy)?, unmonitored];
        let fork_hazard = devices.iter().find_map(backend::fork_hazard);
        if let Some(reason) = &fork_hazard {
            fallbacks.report(format_args!("a fork will invalidate every region: {reason}"));
        }
        let shares_pool_pages = backend::needs_shared_pages(&devices);
        let pools = Pools::new(settings, common.max_bytes / devices.len(), &fallbacks);
        let surroundings = Arc::new(Surroundings {
            monitors,
            services: Services { process, engine: OnceLock::new() },
            budget: Budget::new(common.max_bytes),
            fallbacks,
        });

        // Without a monitor the cache keeps nothing anyway, and counts the reason.
        let leaves_pinned = settings.leave_pinned != Switch::Off && !policy.leave_pinned_pipeline;
        // In this order, so that after a failure the caches go before their storage.
        let mut storage = Vec::new();
        let mut caches = Vec::new();
        for (device, mut config) in devices.into_iter().zip(configs) {
            (config.leave_pinned, config.fork_invalidates) = (leaves_pinned, fork_hazard.is_some());
            let bytes = config.storage_bytes::<Keys>();
            let pages = Pages::new(bytes).map_err(|error| {
                let message =
                    format_args!("no room for the cache's books: {error}: lower max_regions");
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
            // SAFETY: the pages are fresh. Neither they nor the surroundings move, and the engine
            // drops both after the caches, which it lends out for no longer than it lives itself.
            let (books, lent) = unsafe {
                (Storage::from_zeroed(pages.start(), bytes), &*Arc::as_ptr(&surroundings))
            };
            storage.push(pages);
            let mut environment = Environment::BARE;
            environment.journal = process.journal();
            environment.monitor = &lent.monitors;
            environment.host = &lent.services;
            environment.budget = Some(&lent.budget);
            caches.push(Cache::new(device, config, environment, books)?);
        }

        let subscribe = |tracker: &'static Tracker| {
            // SAFETY: the vector never grows, and the engine drops the subscriptions first.
            caches.iter().map(|cache| unsafe { tracker.subscribe(cache) }).collect()
        };
        let engine = Arc::new(Self {
            subscriptions: surroundings.monitors.tracker().map(subscribe).unwrap_or_default(),
            caches: ManuallyDrop::new(caches),
            networks,
            pools,
            registrations: Arc::default(),
            leased: settings.check_leases.then(LeasedRanges::default),
            page_size: common.page_size,
            fears_fork: fork_hazard.is_some(),
            shares_pool_pages,
            surroundings,
            _storage: storage,
        });
        engine.surroundings.services.engine.get_or_init(|| Arc::downgrade(&engine));
        Ok(engine)
    }

    /// The first rail's cache.
    #[inline]
    pub(crate) fn cache(&self) -> &Cache {
        &self.caches[0]
    }

    #[inline]
    pub(crate) fn caches(&self) -> std::slice::Iter<'_, Cache> {
        self.caches.iter()
    }

    #[inline]
    pub(crate) fn network(&self) -> &Network {
        &self.networks[usize::from(self.surroundings.monitors.is_lost())]
    }

    /// Registers memory of pindown's own with every rail. After a failure, revoke it.
    pub(crate) fn pin_owned(&self, span: Span, access: Access) -> Result<Vec<Keys>, CacheError> {
        self.caches().map(|cache| cache.pin_owned(span, access).map(|lease| lease.key())).collect()
    }

    /// Goes on after a failure, and returns the first.
    pub(crate) fn on_every_rail(
        &self,
        work: impl Fn(&Cache) -> Result<(), CacheError>,
    ) -> Result<(), CacheError> {
        let outcomes: Vec<_> = self.caches().map(work).collect();
        outcomes.into_iter().collect()
    }

    /// Makes room for a cache that has met `limit`, and returns whether it did.
    pub(crate) fn relieve(&self, limit: Limit) -> bool {
        let is_shared = !matches!(limit, Limit::Regions(_));
        is_shared && self.caches().any(|cache| cache.evict() == Ok(true))
            || self.pools.relieve(self)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.surroundings.services.process.is_inherited()
    }

    /// Notes a new lease, and returns whether leases are being checked.
    #[inline(always)]
    pub(crate) fn track(&self, address: usize, len: usize) -> bool {
        let leased = self.leased.as_ref().filter(|_| !self.is_inherited());
        leased.inspect(|leased| leased.add(address, len)).is_some()
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn untrack(&self, address: usize, len: usize) {
        // In a forked child, a thread that is gone may hold the lock.
        if let Some(leased) = self.leased.as_ref().filter(|_| !self.is_inherited()) {
            leased.remove(address, len);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // In a forked child, even closing a device could undo the parent's registrations.
        if self.is_inherited() {
            self.pools.abandon();
            return;
        }
        self.pools.close_or_leak(self);
        self.subscriptions.clear();
        // SAFETY: they are not used again.
        unsafe { ManuallyDrop::drop(&mut self.caches) };
    }
}
