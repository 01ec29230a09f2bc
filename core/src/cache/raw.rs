//! What a C library needs: leases as plain numbers, which can be copied, and a hit with no call.
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

use core::ptr;

use super::lease::{free_slot, release_fenced};
use super::reader::{Slot, Slots};
use super::region::{LAGGING, Region};
use super::{Cache, Lease, Reader, Request};
use crate::{Lock, Registrar};

/// A lease that has a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawLease {
    /// The slot's address.
    pub slot: usize,
    /// The region's address.
    pub region: usize,
    /// Tells it from the slot's other leases.
    pub generation: u32,
}

/// A hit that failed. Pass it to [`Cache::clear`], or its reader loses a slot.
#[must_use]
#[derive(Debug)]
#[repr(transparent)]
pub struct Refusal<'c>(pub(super) Option<&'c Slot>);

impl Refusal<'_> {
    /// One that has left nothing to clear.
    pub const CLEAN: Self = Self(None);
}

impl<K: Copy> Lease<'_, K> {
    /// What [`Cache::release_raw`] needs once the lease has been forgotten, if it has a slot.
    #[inline(always)]
    pub fn raw(&self) -> Option<RawLease> {
        let (slot, region) = (self.hold.slot?, ptr::from_ref(self.hold.region).expose_provenance());
        Some(RawLease {
            slot: ptr::from_ref(slot).expose_provenance(),
            region,
            generation: slot.generation(),
        })
    }
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// [`try_hit`](Self::try_hit) with no call in it, for a function that has to save no register.
    #[inline(always)]
    pub fn try_hit_in_leaf(
        &self,
        reader: Reader,
        request: Request,
    ) -> Result<Lease<'_, R::Key>, Refusal<'_>> {
        self.hit_or_refusal(reader, request, LAGGING)
    }

    /// Releases a raw lease, and returns whether it was still held. `caches` is seldom called.
    ///
    /// # Safety
    /// Its [`Lease`] was forgotten, its cache is among `caches`, and no other thread releases a copy
    /// at the same time.
    #[inline(always)]
    pub unsafe fn release_raw<'c>(lease: RawLease, caches: impl FnOnce() -> &'c [Self]) -> bool
    where
        Self: 'c,
    {
        // SAFETY: the cache is alive, and both lie in its storage.
        let (slot, region) = unsafe {
            (
                &*ptr::with_exposed_provenance::<Slot>(lease.slot),
                &*ptr::with_exposed_provenance(lease.region),
            )
        };
        let was_held = slot.end_generation(lease.generation);
        if was_held && free_slot(slot, region) {
            Self::finish_release(caches(), region);
        }
        was_held
    }

    #[cold]
    #[inline(never)]
    fn finish_release(caches: &[Self], region: &Region<R::Key>) {
        let owner = caches
            .iter()
            .find(|cache| cache.regions.as_ptr_range().contains(&ptr::from_ref(region)));
        owner.inspect(|&cache| release_fenced(region, cache));
    }

    /// Whether some lease has a slot, as every raw one has.
    pub fn has_slot_leases(&self) -> bool {
        self.books().is_ok_and(|books| self.readers[..books.readers].iter().any(Slots::holds_any))
    }
}
