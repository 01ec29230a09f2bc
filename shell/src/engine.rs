//! A cache together with everything that it borrows.
#![allow(unsafe_code, reason = "the cache borrows from the struct that owns it")]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use pindown_core::cache::{self, Environment};
use pindown_core::{Storage, Switch};
use pindown_hal::{Canary, Device, ErrorKind, FutexLock, Keys, Pages, Process, SetupError};

use crate::monitor::Monitors;
use crate::services::Services;
use crate::settings::{Settings, invalid};
use crate::statistics::Fallbacks;
use crate::{backend, limits};

pub(crate) type Cache = cache::Cache<'static, Device, FutexLock>;

/// What the cache borrows.
#[derive(Debug)]
pub(crate) struct Surroundings {
    pub(crate) monitors: Monitors,
    pub(crate) services: Services,
    pub(crate) fallbacks: Arc<Fallbacks>,
    pub(crate) leave_pinned: bool,
}

#[derive(Debug)]
pub(crate) struct Engine {
    cache: ManuallyDrop<Cache>,
    canary: Canary,
    pub(crate) surroundings: Arc<Surroundings>,
    _storage: Pages,
}

impl Engine {
    pub(crate) fn new(
        device: Device,
        settings: &Settings,
        fallbacks: Fallbacks,
    ) -> Result<Self, SetupError> {
        let mut config = limits::config(settings, &device)?;
        let process = Process::current()?;
        let fallbacks = Arc::new(fallbacks);
        let monitors = Monitors::start(settings, Arc::clone(&fallbacks))?;
        let canary = monitors.canary();
        config.leave_pinned = settings.leave_pinned != Switch::Off;
        if let Some(reason) = backend::fork_hazard(&device) {
            config.fork_invalidates = true;
            fallbacks.report(format_args!("a fork will invalidate every region: {reason}"));
        }

        let bytes = config.storage_bytes::<Keys>();
        let pages = Pages::new(bytes).map_err(|error| {
            let message = format_args!("no room for the cache's books: {error}: lower max_regions");
            SetupError::new(ErrorKind::Unavailable, message)
        })?;
        let services = Services { process };
        let surroundings = Arc::new(Surroundings {
            monitors,
            services,
            fallbacks,
            leave_pinned: config.leave_pinned,
        });
        // SAFETY: the pages are fresh. Neither they nor the surroundings move, and the engine
        // drops both after the cache, which it lends out for no longer than it lives itself.
        let (storage, lent) =
            unsafe { (Storage::from_zeroed(pages.start(), bytes), &*Arc::as_ptr(&surroundings)) };
        let mut environment = Environment::BARE;
        environment.journal = process.journal();
        environment.monitor = &lent.monitors;
        environment.host = &lent.services;
        let cache = Cache::new(device, config, environment, storage).map_err(invalid)?;
        Ok(Self { cache: ManuallyDrop::new(cache), canary, surroundings, _storage: pages })
    }

    /// The cache, once it is known that its monitors still work.
    #[inline]
    pub(crate) fn cache(&self) -> &Cache {
        self.surroundings.monitors.check_hooks();
        &self.cache
    }

    /// The cache, for a call that hands out no key.
    #[inline]
    pub(crate) fn unchecked_cache(&self) -> &Cache {
        &self.cache
    }

    /// The cache, if a glance says that its monitors still work.
    #[inline(always)]
    pub(crate) fn cache_for_hit(&self) -> Option<&Cache> {
        self.canary.is_intact().then_some(&self.cache)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // In a forked child, even closing the device could undo the parent's registrations.
        if !self.surroundings.services.process.is_inherited() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.cache) };
        }
    }
}
