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

/// How far [`Cache::release_raw`] got.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// All the way.
    Done,
    /// [`Cache::finish_release`] has to follow.
    Unfinished,
    /// The lease had been released already.
    NotHeld,
}

/// A hit that failed. Pass it to its cache's [`Cache::clear`], or its reader loses a slot.
#[must_use]
#[derive(Debug)]
#[repr(transparent)]
pub struct Refusal<'c>(pub(super) Option<&'c Slot>);

impl Refusal<'_> {
    /// One that has left nothing to clear.
    pub const CLEAN: Self = Self(None);
}

#[doc(hidden)]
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

#[doc(hidden)]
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

    /// Releases a raw lease, with no call.
    ///
    /// # Safety
    /// Its [`Lease`] was forgotten, its cache is alive and of this type, and no other thread
    /// releases a copy at the same time.
    #[inline(always)]
    pub unsafe fn release_raw(lease: RawLease) -> Release {
        // SAFETY: the cache is alive, and both lie in its storage.
        let (slot, region): (&Slot, &Region<R::Key>) = unsafe {
            (
                &*ptr::with_exposed_provenance(lease.slot),
                &*ptr::with_exposed_provenance(lease.region),
            )
        };
        match slot.end_generation(lease.generation) {
            true if free_slot(slot, region) => Release::Unfinished,
            true => Release::Done,
            false => Release::NotHeld,
        }
    }

    /// Does the rest of an unfinished release, if the lease was this cache's.
    pub fn finish_release(&self, lease: RawLease) {
        let offset = lease.region.wrapping_sub(self.regions.as_ptr().addr());
        let region = self.regions.get(offset / size_of::<Region<R::Key>>());
        region.inspect(|region| release_fenced(region, self));
    }

    /// Whether some lease has a slot, as every raw one has.
    pub fn has_slot_leases(&self) -> bool {
        self.books().is_ok_and(|books| self.readers[..books.readers].iter().any(Slots::holds_any))
    }
}
