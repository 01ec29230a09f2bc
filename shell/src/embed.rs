//! What a binding to another language needs besides the ordinary interface.
//!
//! The C library is built from these. They are the two halves of a pin and of a release, as
//! [`pindown_core::cache::hit`] describes them, for a [`Context`] and its first rail.
//! [`get_region`] and [`put_region`] are for an interface that releases by region.
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

pub use pindown_core::cache::hit::{RawLease, Release, Retry};
use pindown_core::cache::{Pin, hit};
use pindown_hal::Uncancellable;

use crate::caches::CoreLease;
use crate::{CacheError, Context, Keys, Lease, Request, Span, readers};

/// Leases a cached region with no call, even in a shared library, where reading a thread-local
/// would be one. After a failure, [`pin_slow`] has to follow.
#[inline(always)]
pub fn pin_fast(context: &Context, request: Request) -> Result<Lease<'_>, Retry<'_>> {
    context.caches.pin_fast(readers::current_in_library(), request)
}

/// Finishes a pin whose fast half has failed, registering a region if need be.
#[inline(always)]
pub fn pin_slow<'c>(
    context: &'c Context,
    request: Request,
    retry: Retry<'_>,
) -> Result<Lease<'c>, CacheError> {
    context.caches.pin_slow(request, retry)
}

/// Turns a lease into numbers, or gives it back if the context has no room for another.
///
/// A lease from [`pin_fast`] is never given back.
#[inline(always)]
pub fn into_raw(lease: Lease<'_>) -> Result<RawLease, Lease<'_>> {
    lease.into_raw()
}

/// Releases a raw lease with no call.
///
/// # Safety
/// `lease` came from [`into_raw`], its context is alive, and no other thread releases a copy at the
/// same time.
#[inline]
pub unsafe fn release_fast(lease: RawLease) -> Release {
    // SAFETY: the caller's promise, and every context's key is `Keys`.
    unsafe { hit::release_fast::<Keys>(lease) }
}

/// Finishes a release that [`release_fast`] has left unfinished.
///
/// # Safety
/// It is called once for such a lease.
#[inline]
pub unsafe fn release_slow(context: &Context, lease: RawLease) {
    context.caches.leased().inspect(|leased| leased.remove_kept(lease));
    // SAFETY: the caller's promise, and only one cache has its region.
    context.caches.all().iter().for_each(|cache| unsafe { hit::release_slow(cache, lease) });
}

/// Which of a context's ways of pinning [`get_region`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pinning {
    /// That of [`Context::pin`].
    Cached,
    /// That of [`Context::lookup`].
    Lookup,
    /// That of [`Context::pin_uncached`].
    Uncached,
    /// That of [`Context::pin_persistent`].
    Persistent,
}

/// A region of which the caller holds one lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// What [`put_region`] takes. It is above 0, and the same for every lease of the region.
    pub id: u64,
    /// Its keys.
    pub keys: Keys,
    /// All that they reach.
    pub pages: Span,
}

/// Leases a region of `rail`, for an interface that keeps nothing for each lease. `None` if a lookup
/// finds none. `check_leases` does not see these leases.
#[inline]
pub fn get_region(
    context: &Context,
    rail: usize,
    request: Request,
    pinning: Pinning,
) -> Result<Option<Region>, CacheError> {
    let (cache, mut retry) = (context.caches.cache_of(rail)?, Retry::NONE);
    if pinning == Pinning::Cached {
        match hit::pin_fast(cache, readers::current_in_library(), request) {
            Ok(lease) => return region_of(lease).map(Some),
            Err(failed) => retry = failed,
        }
    }
    let (_uncancellable, reader) = (Uncancellable::new(), readers::assigned());
    let acquire = |pin| cache.acquire(reader, request, &pin, &mut None);
    let lease = match pinning {
        Pinning::Cached => hit::pin_slow(cache, reader, request, retry),
        Pinning::Lookup => acquire(Pin::Lookup),
        Pinning::Uncached => acquire(Pin::Uncached),
        Pinning::Persistent => acquire(Pin::Persistent),
    };
    CacheError::if_cached(context.caches.noted(lease.and_then(region_of)))
}

#[inline]
fn region_of(lease: CoreLease<'_>) -> Result<Region, CacheError> {
    Ok(Region { keys: lease.key(), pages: lease.region(), id: hit::into_region(lease)? })
}

/// Releases one lease of the region `id`, with no lock unless that ends the region. Returns `false`
/// if the context has no such lease.
///
/// # Safety
/// If that region has leases, the caller got one of them from [`get_region`], and has not released it.
#[inline]
pub unsafe fn put_region(context: &Context, id: u64) -> bool {
    // SAFETY: the caller's promise.
    context.caches.all().iter().any(|cache| unsafe { hit::release_region(cache, id) })
}

/// Whether a lease, a shared pool or a symmetric heap still uses the context.
pub fn is_in_use(context: &Context) -> bool {
    context.caches.has_registrations() || context.caches.all().iter().any(hit::has_leases)
}
