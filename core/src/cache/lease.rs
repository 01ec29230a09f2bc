//! Proof that a region stays registered.
#![allow(unsafe_code, reason = "a lease is what makes reading the key safe")]

use core::fmt;

use super::metadata::NONE;
use super::region::{FENCED, ONE_LEASE, PARKED, RETIRED, Region};
use super::slots::Slot;
use super::{Error, Reader};
use crate::sync::{SeqCst, compiler_fence, fence};
use crate::{Access, Span};

/// The cache, as far as a lease needs it.
pub(super) trait LeaseSource<K>: Sync {
    /// If `region` has no lease left, deregisters it if it is retired, or unparks it.
    fn after_release(&self, region: &Region<K>);

    /// Takes a slot of `reader` that holds no region, for a raw lease that is counted.
    fn ticket(&self, reader: Reader) -> Option<&Slot>;
}

/// Keeps a region registered until it is dropped, on any thread.
///
/// If the pages are released meanwhile, the key lives on and names the old ones.
#[must_use = "the region may be deregistered as soon as the lease is dropped"]
pub struct Lease<'c, K: Copy> {
    pub(super) hold: Hold<'c, K>,
}

impl<K: Copy> Lease<'_, K> {
    /// What the registrar returned for the region.
    #[inline]
    pub fn key(&self) -> K {
        // SAFETY: the region was registered when the hold was confirmed, and the hold keeps it so.
        unsafe { self.hold.region.key() }
    }

    /// The whole region, which may be larger than the request.
    #[inline]
    pub fn region(&self) -> Span {
        self.hold.region.pages()
    }

    /// The rights that the key carries.
    pub fn access(&self) -> Access {
        self.hold.region.access()
    }

    /// Whether its region counts it, and no slot holds it.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_counted(&self) -> bool {
        self.hold.slot.is_none()
    }

    /// A second lease on the same region, even if that was invalidated since. It is counted in
    /// the region, and so leaves the reader's slots to short-lived leases.
    pub fn try_clone(&self) -> Result<Self, Error> {
        match self.hold.region.count() {
            true => Ok(Self { hold: Hold { slot: None, ..self.hold } }),
            false => Err(Error::TooManyLeases),
        }
    }
}

impl<K: Copy + fmt::Debug> fmt::Debug for Lease<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("region", &self.region()).field("key", &self.key()).finish()
    }
}

/// A mark in a slot, or else one of the region's count. It may yet prove to be on the wrong region.
pub(super) struct Hold<'c, K: Copy> {
    pub(super) region: &'c Region<K>,
    pub(super) slot: Option<&'c Slot>,
    pub(super) cache: &'c dyn LeaseSource<K>,
}

impl<'c, K: Copy> Hold<'c, K> {
    /// # Safety
    /// With the hold in place, the region was seen to be open, or under the lock to be registered.
    #[inline]
    pub(super) unsafe fn confirm(self) -> Lease<'c, K> {
        Lease { hold: self }
    }
}

impl<K: Copy> Drop for Hold<'_, K> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(slot) = self.slot else { return release_counted(self.region, self.cache) };
        if free_slot(slot, self.region) {
            release_fenced(self.region, self.cache);
        }
    }
}

/// Frees the slot, and returns whether `release_fenced` has to follow.
#[inline]
pub(super) fn free_slot<K: Copy>(slot: &Slot, region: &Region<K>) -> bool {
    slot.mark(NONE);
    // Whoever retires the region then runs the host's barrier and scans the slots. So either it
    // sees this slot free, or this load sees that it is retired.
    compiler_fence(SeqCst);
    region.state() & (RETIRED | FENCED) != 0
}

#[inline(never)]
fn release_counted<K: Copy>(region: &Region<K>, cache: &dyn LeaseSource<K>) {
    after_uncount(region, region.uncount(), cache);
}

/// Ends the release of a counted lease, which has left the region in `state`.
#[inline]
pub(super) fn after_uncount<K: Copy>(region: &Region<K>, state: usize, cache: &dyn LeaseSource<K>) {
    if state & (RETIRED | PARKED) != 0 && state < ONE_LEASE {
        cache.after_release(region);
    }
}

#[cold]
#[inline(never)]
pub(super) fn release_fenced<K: Copy>(region: &Region<K>, cache: &dyn LeaseSource<K>) {
    // Stands in for the host's barrier where there is none.
    fence(SeqCst);
    if region.state() & RETIRED != 0 {
        cache.after_release(region);
    }
}
