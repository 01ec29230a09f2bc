//! The handle that a program holds, which wires the monitor, the caches and the pools together.

mod backend;
mod nearness;
mod outlets;
mod pools;
mod rails;
mod reporter;
mod statistics;

pub use rails::Rail;
pub use statistics::Statistics;

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use log::Level;
use pindown_core::cache::{DeviceMemory, Pin};
use pindown_core::rails::Network;
use pindown_core::unstable::Roughly;
use pindown_hal::{error, with_ample_stack};

use crate::caches::{self, Allowance, AppendOnly, Cache, User};
use crate::device_memory::Vendors;
use crate::diagnostics::Fallbacks;
use crate::monitor::Monitors;
use crate::pool::Pools;
use crate::profile::Profile;
use crate::{
    Access, CacheError, Device, DmaBuf, Error, Lease, Location, Monitor, Registration, Report,
    Request, Settings, Span, Switch, readers,
};
use nearness::Nearness;
use outlets::Subscription;
use rails::{Blueprint, Routing};
use reporter::Reporter;

/// A device, its registration cache and its pools of registered memory, for any number of threads.
///
/// It may have up to 32 devices, which are called rails. Calls that name none use the first.
///
/// Pinning reads and writes no memory, so it is safe. Using a key is not: while a transfer runs,
/// or a peer holds an rkey, the memory belongs to the device. A key covers whole pages.
///
/// In a forked child, every call on an inherited context fails or does nothing.
///
/// ```
/// use pindown::{Access, Context, Settings};
///
/// let mut settings = Settings::default();
/// settings.set("monitor", "manual")?;
/// let context = Context::open(&settings)?;
/// let buffer = vec![0_u8; 8192];
/// for _ in 0..3 {
///     let _lease = context.pin(buffer.as_ptr(), buffer.len(), Access::REMOTE_READ)?;
/// }
/// assert_eq!(context.statistics()?.cache.hits, 2);
/// // Under `manual`, the program says when a buffer goes.
/// context.revoke(buffer.as_ptr(), buffer.len())?;
/// # Ok::<(), pindown::Error>(())
/// ```
#[derive(Debug)]
pub struct Context {
    pools: Arc<Pools>,
    pub(crate) caches: User,
    /// Each added rail adds one, and the last counts.
    routings: AppendOnly<Routing>,
    /// What it takes to add a rail.
    blueprint: Box<Mutex<Blueprint>>,
    opened: Instant,
    subscription: Option<Subscription>,
}

#[inline]
fn request(address: *const u8, len: usize, access: Access) -> Request {
    Request::new(address.expose_provenance(), len, access)
}

impl Context {
    /// Opens the back end that `settings` ask for.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        Self::logged(settings, |fallbacks| {
            Ok(backend::open(settings, fallbacks)?.into_iter().map(Rail::from).collect())
        })
    }

    /// Opens a context over `rails`, and tells the log how that went.
    fn logged(
        settings: &Settings,
        rails: impl FnOnce(&Fallbacks) -> Result<Vec<Rail>, Error>,
    ) -> Result<Self, Error> {
        with_ample_stack(|| {
            let fallbacks = Arc::new(settings.fallbacks());
            let opened =
                rails(&fallbacks).and_then(|it| Self::new(it, settings, Arc::clone(&fallbacks)));
            let log = &fallbacks.log;
            match &opened {
                Ok(context) => context.log_summary("opened"),
                Err(error) => {
                    log.write(Level::Error, format_args!("cannot open a context: {error}"))
                }
            }
            opened
        })
    }

    fn new(
        rails: Vec<Rail>,
        settings: &Settings,
        fallbacks: Arc<Fallbacks>,
    ) -> Result<Self, Error> {
        // Whatever can be refused comes before the monitors, since hooks cannot be taken back.
        let links: Vec<_> = rails.iter().map(|rail| rail.link).collect();
        let cards: Vec<_> = rails.iter().map(|rail| rail.card.clone()).collect();
        let unmonitored = Network::new(&links, rails::policy(settings))?;
        let is_in_order = rails.is_sorted_by_key(|rail| rail.device.is_none());
        let mut devices: Vec<_> = rails.into_iter().filter_map(|rail| rail.device).collect();
        let allowance = Allowance::new(settings)?;
        let configs =
            devices.iter().map(|it| caches::config(settings, it, devices.len(), &allowance));
        let mut configs = configs.collect::<Result<Vec<_>, _>>()?;
        if devices.is_empty() || !is_in_order {
            return Err(error!(
                InvalidInput,
                "the first rail needs a device, and those without one come last"
            ));
        }

        let needs_monitor = !backend::page_on_demand(&mut devices, settings, &fallbacks)?;
        let monitors = Monitors::start(settings, needs_monitor, Arc::clone(&fallbacks))?;
        let vendors = Vendors::new(settings, monitors.has_hooks(), Arc::clone(&fallbacks));
        let mut policy = *unmonitored.policy();
        (policy.leave_pinned, policy.leave_pinned_pipeline) =
            monitors.what_stays(settings, needs_monitor);
        let (routings, networks) =
            (AppendOnly::default(), [Network::new(&links, policy)?, unmonitored]);
        routings.push(Routing { networks, nearness: Nearness::new(&cards) }, |_| ());
        // Without a monitor the cache keeps nothing anyway, and counts the reason.
        let leaves_pinned = settings.leave_pinned != Switch::Off && !policy.leave_pinned_pipeline;
        configs.iter_mut().for_each(|config| config.leave_pinned = leaves_pinned);

        let has_monitor = monitors.kind() != Monitor::None;
        let profile = settings
            .is_profiled()
            .then(|| Profile::new(leaves_pinned, has_monitor, Arc::clone(&fallbacks)));
        let pools = Arc::new(Pools::new(settings, &fallbacks));
        let caches = User::open(
            devices.into_iter().zip(&links).zip(configs).map(|((a, &b), c)| (a, b, c)).collect(),
            (monitors, vendors, profile),
            (pools.clone(), allowance),
            fallbacks,
            settings,
        )?;
        let blueprint = Box::new(Mutex::new(Blueprint {
            settings: settings.clone(),
            links,
            cards,
            leaves_pinned,
        }));
        let mut context =
            Self { pools, caches, routings, blueprint, opened: Instant::now(), subscription: None };
        context.subscription = Subscription::new(&context.reporter(), settings)?;
        Ok(context)
    }

    fn reporter(&self) -> Reporter {
        Reporter {
            caches: self.caches.clone(),
            pools: Arc::clone(&self.pools),
            opened: self.opened,
        }
    }

    fn log_summary(&self, event: &str) {
        let log = &self.caches.fallbacks.log;
        if let Some(Ok(it)) = log.is_on(Level::Info).then(|| self.report()) {
            let Report { backend, monitor, hits, misses, evictions, .. } = &it;
            let (limit, seconds) = (Roughly(it.max_bytes), it.registration_seconds);
            log.write(Level::Info, format_args!(
                "{event} a context: back end {backend}, monitor {monitor}, max_bytes {limit}, {hits} hits, \
                 {misses} misses, {evictions} evictions, {seconds:.3} s registering"
            ));
        }
    }

    /// Opens a context over `device`: an adopted protection domain or ring, or the program's own
    /// registrar. The settings that choose a device play no part.
    pub fn with_device(device: Device, settings: &Settings) -> Result<Self, Error> {
        Self::with_rails([device], settings)
    }

    /// Opens a context over 1 to 32 rails.
    ///
    /// Each device has its own cache, and they share the monitor and the limit on pinned bytes.
    /// Rails that need no key come last.
    pub fn with_rails(
        rails: impl IntoIterator<Item = impl Into<Rail>>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let rails = rails.into_iter().map(Into::into).collect();
        Self::logged(settings, |_| Ok(rails))
    }

    /// The device of each rail.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.caches.all().iter().map(Cache::registrar)
    }

    /// The device that the keys are for.
    pub fn device(&self) -> &Device {
        self.caches.first().registrar()
    }

    /// Leases a region that covers the `len` bytes at `address`, registering one if need be.
    ///
    /// A `len` of zero is refused.
    #[inline(always)]
    pub fn pin(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        self.caches.pin(request(address, len, access))
    }

    /// Pins every one of `requests` or none, with at most one system call for all the hits.
    ///
    /// Buffers that miss, adjoin and have the same rights are registered together, in whatever order they come.
    pub fn pin_batch(&self, requests: &[Request]) -> Result<Vec<Lease<'_>>, CacheError> {
        let (cache, reader, mut caught_up) = (self.caches.first(), readers::assigned(), None);
        let mut acquire = |request, pin| cache.acquire(reader, request, &pin, &mut caught_up);
        let mut leases: Vec<_> = requests.iter().map(|&it| acquire(it, Pin::Lookup).ok()).collect();
        let mut places: Vec<_> = (0..leases.len()).filter(|&it| leases[it].is_none()).collect();
        places.sort_by_key(|&it| (requests[it].access().bits(), requests[it].buffer().0));
        let missing: Vec<_> = places.iter().map(|&it| requests[it]).collect();
        let mut places = places.into_iter();
        let mut outcome = cache.pin_batch(reader, &missing, |_, lease| {
            places.next().map(|place| leases[place].insert(lease));
        });
        // In the caller's order, one region may serve what has just taken two.
        if matches!(outcome, Err(CacheError::Exhausted { .. })) {
            leases.clear();
            outcome = requests
                .iter()
                .try_for_each(|&it| acquire(it, Pin::Cached).map(|it| leases.push(Some(it))));
        }
        self.caches.noted(outcome.map_err(|error| {
            let held = leases.iter().flatten().map(|it| (it.region(), it.access().bits()));
            let mut held: Vec<_> = held.collect();
            held.sort_unstable_by_key(|&(region, access)| (region.start(), region.len(), access));
            held.dedup();
            cache.batch_error(error, held.into_iter().map(|(region, _)| region))
        }))?;
        Ok(leases
            .into_iter()
            .flatten()
            .zip(requests)
            .map(|(it, &request)| self.caches.lease(it, request))
            .collect())
    }

    /// Leases a region that covers the buffer, if there is one. It never registers.
    pub fn lookup(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Option<Lease<'_>>, CacheError> {
        CacheError::if_cached(self.caches.acquire(0, request(address, len, access), Pin::Lookup))
    }

    /// Registers the buffer for this lease alone, past the cache but within its limits.
    #[doc(alias = "bypass")]
    pub fn pin_uncached(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        self.caches.acquire(0, request(address, len, access), Pin::Uncached)
    }

    /// Leases a region that outlasts its leases and is never evicted.
    ///
    /// That holds under any monitor and in any kind of mapping. The caller vouches that their file, if
    /// they have one, loses none of the pages. An unmap still ends the region, if the monitor can see it.
    /// Otherwise call [`revoke`](Self::revoke) or [`invalidate`](Self::invalidate) before it.
    pub fn pin_persistent(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        self.caches.acquire(0, request(address, len, access), Pin::Persistent)
    }

    /// Registers a buffer of any size with every rail, until the result is dropped. After a failure, none of it is.
    ///
    /// It is cut into regions if a device needs that. Its pages are touched, and its regions registered, on several
    /// threads. Pins and routes inside it hit, if they ask for no other rights than `access`. The caller vouches for
    /// the pages as for [`pin_persistent`](Self::pin_persistent).
    ///
    /// ```
    /// # use pindown::{Access, Context, Settings};
    /// # let context = Context::open(&Settings::default())?;
    /// let weights = vec![0_u8; 1 << 20];
    /// let registration = context.register(weights.as_ptr(), weights.len(), Access::REMOTE_READ)?;
    /// for region in registration.regions() {
    ///     println!("rail {}: {} has rkey {:#x}", region.rail, region.span, region.keys.rkey);
    /// }
    /// # Ok::<(), pindown::Error>(())
    /// ```
    pub fn register(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Registration, Error> {
        let (request, cache) = (request(address, len, access), self.caches.first());
        with_ample_stack(|| {
            let pages = cache.statistics().and_then(|_| cache.pages(request))?;
            if self.caches.vendors.locate(address.addr()) == Location::Host {
                self.caches.touch(pages, access)?;
            }
            let buffer = Span::new(address.addr(), len).unwrap_or(pages);
            Registration::new(&self.caches, buffer, access, Pin::Dedicated)
        })
    }

    /// Registers `len` bytes at `offset` in a dma-buf with one rail, for this lease alone.
    ///
    /// Work requests name the first of them as `address`, which has to lie as far into a page as
    /// `offset` does. The descriptor may be closed afterwards.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn pin_dmabuf(
        &self,
        rail: usize,
        (dmabuf, offset): (BorrowedFd<'_>, u64),
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        let dmabuf = DmaBuf::new(dmabuf.as_raw_fd(), offset);
        self.caches.acquire(rail, Request::new(address, len, access), Pin::DmaBuf(dmabuf))
    }

    /// Reports that these bytes are about to be released, so that no region touching them is used
    /// again. Leases keep their keys.
    ///
    /// It does not allocate, log or deregister, so an allocator or a registrar may call it.
    pub fn invalidate(&self, address: *const u8, len: usize) {
        if let Some(span) = clipped(address, len) {
            self.caches.all().iter().for_each(|cache| cache.invalidate(span));
        }
    }

    /// Deregisters every region that touches these bytes. After `Ok`, none of their keys works.
    pub fn revoke(&self, address: *const u8, len: usize) -> Result<(), CacheError> {
        let Some(span) = clipped(address, len) else { return Ok(()) };
        let outcome = self.caches.on_every_rail(|cache| cache.revoke(span));
        self.caches.monitors.end_idle_watches(span);
        outcome
    }

    /// Revokes everything but the keys of pools, and stops watching what no context has cached.
    pub fn flush(&self) -> Result<(), CacheError> {
        let outcome = self.caches.on_every_rail(Cache::flush);
        self.caches.monitors.end_idle_watches(Span::ALL);
        outcome
    }

    /// Deregisters what was invalidated and is not leased, and returns how many regions that was.
    /// That happens by itself too, a little later. It also finds the regions of freed device memory and of changed files.
    pub fn collect(&self) -> Result<usize, CacheError> {
        self.caches.all().iter().map(Cache::collect).sum()
    }

    /// Deregisters one cached region of `rail` that has no lease, and returns whether there was one.
    pub fn evict(&self, rail: usize) -> Result<bool, CacheError> {
        self.caches.cache_of(rail)?.evict()
    }

    /// The counters, the monitor and the fallbacks.
    pub fn statistics(&self) -> Result<Statistics, CacheError> {
        let (cache, monitor) = (self.caches.first().statistics()?, self.caches.monitors.kind());
        let fallback_errors = self.caches.fallbacks.errors();
        Ok(Statistics {
            cache,
            rails: self.caches.all().iter().map(Cache::statistics).collect::<Result<_, _>>()?,
            backend: self.device().backend(),
            monitor,
            leave_pinned: self.network().policy().leave_pinned,
            leave_pinned_pipeline: self.network().policy().leave_pinned_pipeline,
            fallbacks: fallback_errors.iter().map(Error::to_string).collect(),
            fallback_errors,
        })
    }

    /// What the context has done, why its pins have missed, and what would help.
    ///
    /// It has all the details only under the setting `profile`, or one that implies it.
    pub fn report(&self) -> Result<Report, CacheError> {
        self.reporter().report()
    }

    /// Whether this is a forked child's copy, on which every call fails or does nothing.
    pub fn is_inherited(&self) -> bool {
        self.caches.process.is_inherited()
    }

    /// Closes the context, as dropping it does, and says whether everything was deregistered.
    ///
    /// Owned leases, pools and blocks keep their regions and the device until they are dropped.
    pub fn close(mut self) -> Result<(), CacheError> {
        self.subscription = None;
        let flushed = self.flush();
        let pools = match self.caches.is_last() && !self.is_inherited() {
            true => self.pools.close(&self.caches),
            false => self.pools.trim(&self.caches).map(drop),
        };
        match flushed.and(pools) {
            Err(CacheError::Inherited) => Ok(()),
            result => result,
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.subscription = None;
        self.log_summary("closed");
        self.pools.show_leaks(&self.caches);
        // Failures are logged, and what is leased goes with its last lease.
        let _ = self.flush();
    }
}

/// A range that wraps still releases whatever lies up to the end.
fn clipped(address: *const u8, len: usize) -> Option<Span> {
    Span::between(address.addr(), address.addr().saturating_add(len))
}
