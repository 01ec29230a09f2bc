//! The handle that a program holds.
#![allow(unsafe_code, reason = "keeps a short cut to the first cache")]

use std::ptr::NonNull;
use std::sync::Arc;

use pindown_core::{Access, Span};
use pindown_hal::{Device, Error};

use crate::engine::{Cache, Engine};
use crate::lease::{CoreLease, Lease};
use crate::statistics::{Fallbacks, Statistics};
use crate::{CacheError, Rail, Request, Settings, backend, readers};

/// A device, its registration cache and its pools of registered memory, for any number of threads.
///
/// It may have up to eight devices, which are called rails. Calls that name none use the first.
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
    pub(crate) engine: Arc<Engine>,
    /// The engine's. Here a hit reaches it with one load less.
    first: NonNull<Cache>,
}

// SAFETY: `first` stands for a reference into the engine, which threads may share.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    /// Opens the back end that `settings` ask for.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let fallbacks = Fallbacks::default();
        let rails = backend::open(settings, &fallbacks)?.into_iter().map(Rail::from).collect();
        Engine::new(rails, settings, fallbacks).map(Self::of)
    }

    fn of(engine: Arc<Engine>) -> Self {
        Self { first: engine.cache().into(), engine }
    }

    #[inline(always)]
    pub(crate) fn first(&self) -> &Cache {
        // SAFETY: the engine is alive, and its caches never move.
        unsafe { self.first.as_ref() }
    }

    /// Caches for `device`: an adopted protection domain or ring, or the program's own registrar.
    /// The settings that choose a device play no part.
    pub fn with_device(device: Device, settings: &Settings) -> Result<Self, Error> {
        Self::with_rails([device], settings)
    }

    /// The same for one to eight rails. Each device has its own cache, and they share the monitor
    /// and the limit on pinned bytes. Rails that need no key come last.
    pub fn with_rails(
        rails: impl IntoIterator<Item = impl Into<Rail>>,
        settings: &Settings,
    ) -> Result<Self, Error> {
        Engine::new(rails.into_iter().map(Into::into).collect(), settings, Fallbacks::default())
            .map(Self::of)
    }

    /// The device of each rail.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.engine.caches().map(Cache::registrar)
    }

    /// The device that the keys are for.
    pub fn device(&self) -> &Device {
        self.first().registrar()
    }

    /// Leases a region that covers the `len` bytes at `address`, registering one if need be.
    #[inline(always)]
    pub fn pin(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        Ok(match self.first().try_hit(readers::current(), address.addr(), len, access) {
            Some(lease) => Lease::untracked(lease, &self.engine, address.addr(), len),
            None => Lease::new(
                self.pin_slowly(address, len, access)?,
                &self.engine,
                address.addr(),
                len,
            ),
        })
    }

    #[cold]
    #[inline(never)]
    fn pin_slowly(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<CoreLease<'_>, CacheError> {
        let (reader, address) = (readers::assigned(), address.expose_provenance());
        if let Some(lease) = self.first().try_longer_hit(reader, address, len, access) {
            return Ok(lease);
        }
        self.engine.cache().pin_slowly(reader, address, len, access)
    }

    /// Pins every one of `requests` or none, with at most one system call for all the hits.
    pub fn pin_batch(&self, requests: &[Request]) -> Result<Vec<Lease<'_>>, CacheError> {
        let mut leases = Vec::with_capacity(requests.len());
        self.engine.cache().pin_batch(readers::assigned(), requests, |request, lease| {
            let (address, len) = request.buffer();
            leases.push(Lease::new(lease, &self.engine, address, len));
        })?;
        Ok(leases)
    }

    /// Leases a region that covers the buffer, if there is one. It never registers.
    pub fn lookup(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Option<Lease<'_>>, CacheError> {
        let lease = self.engine.cache().lookup(readers::assigned(), address.addr(), len, access)?;
        Ok(lease.map(|lease| Lease::new(lease, &self.engine, address.addr(), len)))
    }

    /// Registers the buffer for this lease alone, past the cache but within its limits.
    #[doc(alias = "bypass")]
    pub fn pin_uncached(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        let lease = self.engine.cache().pin_uncached(address.expose_provenance(), len, access)?;
        Ok(Lease::new(lease, &self.engine, address.addr(), len))
    }

    /// Like `pin`, but the region outlasts its leases and is never evicted, under any monitor and
    /// in any kind of mapping. The caller vouches for the pages, and calls
    /// [`revoke`](Self::revoke) or [`invalidate`](Self::invalidate) before it releases them.
    pub fn pin_persistent(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, CacheError> {
        let lease = self.engine.cache().pin_persistent(address.expose_provenance(), len, access)?;
        Ok(Lease::new(lease, &self.engine, address.addr(), len))
    }

    /// Reports that these bytes are about to be released, so that no region touching them is used
    /// again. Leases keep their keys.
    ///
    /// It does not allocate, log or deregister, so an allocator or a registrar may call it.
    pub fn invalidate(&self, address: *const u8, len: usize) {
        if let Some(span) = clipped(address, len) {
            self.engine.caches().for_each(|cache| cache.invalidate(span));
        }
    }

    /// Deregisters every region that touches these bytes. After `Ok`, none of their keys works.
    pub fn revoke(&self, address: *const u8, len: usize) -> Result<(), CacheError> {
        let Some(span) = clipped(address, len) else { return Ok(()) };
        let outcome = self.engine.on_every_rail(|cache| cache.revoke(span));
        self.engine.surroundings.monitors.end_idle_watches(span);
        outcome
    }

    /// Revokes everything but the keys of pools, and stops watching what no context has cached.
    pub fn flush(&self) -> Result<(), CacheError> {
        let outcome = self.engine.on_every_rail(Cache::flush);
        self.engine.surroundings.monitors.end_idle_watches(Span::ALL);
        outcome
    }

    /// Deregisters what was invalidated and is not leased, and returns how many regions that was.
    /// Misses do this too, so only a program that never misses needs to call it.
    pub fn collect(&self) -> Result<usize, CacheError> {
        self.engine.caches().map(Cache::collect).sum()
    }

    /// The counters, the monitor and the fallbacks.
    pub fn statistics(&self) -> Result<Statistics, CacheError> {
        let surroundings = &self.engine.surroundings;
        let (cache, monitor) = (self.engine.cache().statistics()?, surroundings.monitors.kind());
        Ok(Statistics {
            cache,
            rails: self.engine.caches().map(Cache::statistics).collect::<Result<_, _>>()?,
            monitor,
            leave_pinned: self.engine.network().policy().leave_pinned,
            leave_pinned_pipeline: self.engine.network().policy().leave_pinned_pipeline,
            fallbacks: surroundings.fallbacks.all(),
        })
    }

    /// Whether this is a forked child's copy, on which every call fails or does nothing.
    pub fn is_inherited(&self) -> bool {
        self.engine.is_inherited()
    }

    /// Like dropping it, but says whether everything was deregistered. Owned leases, pools and blocks
    /// keep their regions and the device until they are dropped.
    pub fn close(self) -> Result<(), CacheError> {
        let (engine, flushed) = (&self.engine, self.flush());
        let pools = match Arc::strong_count(engine) == 1 && !self.is_inherited() {
            true => engine.pools.close(engine),
            false => engine.pools.trim(engine).map(drop),
        };
        match flushed.and(pools) {
            Err(CacheError::Inherited) => Ok(()),
            result => result,
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.engine.pools.show_leaks(&self.engine);
        // Failures are logged, and what is leased goes with its last lease.
        let _ = self.flush();
    }
}

/// A range that wraps still releases whatever lies up to the end.
fn clipped(address: *const u8, len: usize) -> Option<Span> {
    Span::between(address.addr(), address.addr().saturating_add(len))
}
