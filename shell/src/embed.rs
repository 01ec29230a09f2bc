//! What a binding to another language needs besides the ordinary interface.
//!
//! The C library is built from these. They are the two halves of a pin and of a release, as
//! [`pindown_core::cache::hit`] describes them, for a [`Context`] and its first rail.
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

use pindown_core::cache::hit;
pub use pindown_core::cache::hit::{RawLease, Release, Retry};

pub use crate::transfer::Transfer;
use crate::{CacheError, Context, Error, Keys, Lease, Request, SymmetricHeap, readers};

/// Leases a cached region with no call, even in a shared library, where reading a thread-local
/// would be one. After a failure, [`pin_slow`] has to follow.
#[inline]
pub fn pin_fast(context: &Context, request: Request) -> Result<Lease<'_>, Retry<'_>> {
    context.caches.pin_fast(readers::current_in_library(), request)
}

/// Finishes a pin whose fast half has failed, registering a region if need be.
#[inline]
pub fn pin_slow<'c>(
    context: &'c Context,
    request: Request,
    retry: Retry<'_>,
) -> Result<Lease<'c>, CacheError> {
    context.caches.pin_slow(request, retry)
}

/// Turns a lease into numbers, or gives it back if the binding has to keep it whole.
///
/// A lease from [`pin_fast`] is never given back.
#[inline]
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
pub fn release_slow(context: &Context, lease: RawLease) {
    context.caches.all().iter().for_each(|cache| hit::release_slow(cache, lease));
}

/// Whether a raw lease, a shared pool or a symmetric heap still uses the context.
pub fn is_in_use(context: &Context) -> bool {
    context.caches.has_registrations() || context.caches.all().iter().any(hit::has_slot_leases)
}

/// Does [`SymmetricHeap::register`] in a PE that may have failed to get a context.
///
/// The other PEs then fail with its reason, and do not wait for it.
pub fn register_or_refuse(
    heap: &mut SymmetricHeap,
    context: Result<&Context, Error>,
) -> Result<(), Error> {
    heap.register_or_refuse(context)
}
