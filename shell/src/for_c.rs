//! What only the C library calls. It is hidden, and no part of the Rust API.
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

pub use pindown_core::cache::{RawLease, Refusal, Release};

use crate::engine::Cache;
use crate::{Access, Context, Lease, Request, readers};

#[doc(hidden)]
impl Lease<'_> {
    /// What `Context::release_raw` needs once the lease has been forgotten.
    #[inline(always)]
    pub fn raw(&self) -> Option<RawLease> {
        self.inner().raw().filter(|_| !self.is_tracked)
    }
}

#[doc(hidden)]
impl Context {
    /// The few instructions that `pin` starts with. They make no call.
    #[inline(always)]
    pub fn try_pin(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_>, Refusal<'_>> {
        let request = Request::new(address.addr(), len, access);
        let lease = self.first().try_hit_in_leaf(readers::current_in_library(), request)?;
        Ok(Lease::untracked(lease, &self.engine, address.addr(), len))
    }

    /// Has to follow a `try_pin` that failed.
    pub fn clear(&self, refusal: Refusal<'_>) {
        self.first().clear(refusal);
    }

    /// Releases a raw lease, with no call.
    ///
    /// # Safety
    /// Its `Lease` was this context's and was forgotten, and no other thread releases a copy at
    /// the same time.
    #[inline(always)]
    pub unsafe fn release_raw(&self, lease: RawLease) -> Release {
        // SAFETY: the caller's promise.
        unsafe { Cache::release_raw(lease) }
    }

    /// Has to follow a release that is unfinished.
    pub fn finish_release(&self, lease: RawLease) {
        self.engine.caches().for_each(|cache| cache.finish_release(lease));
    }

    /// Whether a raw lease, a shared pool or a symmetric heap still uses it.
    pub fn is_in_use(&self) -> bool {
        let is_registered = Arc::strong_count(&self.engine.registrations) > 1;
        // Acquire: pairs with the drop of the last registration's token.
        fence(Acquire);
        is_registered || self.engine.caches().any(Cache::has_slot_leases)
    }
}
