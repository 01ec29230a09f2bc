//! Leases as plain numbers, for languages that copy them freely.
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

use super::reader::{Slot, Slots};
use super::{Cache, Lease};
use crate::{Lock, Registrar};

/// A lease's slot, and the slot's generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawLease(pub [usize; 2]);

impl<K: Copy> Lease<'_, K> {
    /// Keeps the lease until [`Cache::release_raw`]. It fails for one that has no slot.
    #[inline(always)]
    pub fn into_raw(self) -> Result<RawLease, Self> {
        let Some(slot) = self.slot() else { return Err(self) };
        core::mem::forget(self);
        Ok(RawLease([core::ptr::from_ref(slot).addr(), slot.generation() as usize]))
    }
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// Releases a raw lease, and returns whether it was this cache's and was still held.
    ///
    /// # Safety
    /// It came from [`Lease::into_raw`], and no other thread releases a copy at the same time.
    #[inline(always)]
    pub unsafe fn release_raw(&self, RawLease([address, generation]): RawLease) -> bool {
        let distance = address.wrapping_sub(self.readers.as_ptr().addr());
        let slots = self.readers.get(distance / size_of::<Slots>());
        let slot =
            slots.and_then(|slots| slots.get(distance % size_of::<Slots>() / size_of::<Slot>()));
        let held = slot.and_then(|slot| {
            Some((slot, self.regions.get(slot.end_generation(generation as u32)? as usize)?))
        });
        held.map(|(slot, region)| drop(self.hold(region, Some(slot)))).is_some()
    }

    /// Whether some lease has a slot, as every raw one has.
    pub fn has_slot_leases(&self) -> bool {
        self.books().is_ok_and(|books| self.readers[..books.readers].iter().any(Slots::holds_any))
    }
}
