//! Per-thread slots, in which a hit marks the region that it uses.

use bytemuck::Zeroable;

use crate::sync::{Acquire, AtomicU32, AtomicUsize, Relaxed, Release};

/// With one, the models of weak memory reuse it at once.
const SLOTS: usize = if cfg!(all(test, loom)) { 1 } else { 16 };
const TICKETS: usize = SLOTS.div_ceil(2);

/// Holds the id of a leased region, or `FREE`. Only its reader fills it; anyone may free it.
#[derive(Debug, Zeroable)]
#[repr(C)]
pub(super) struct Slot {
    id: AtomicU32,
    /// Counts the raw leases that have ended. Relaxed: it belongs to whoever holds the slot.
    generation: AtomicU32,
}

impl Slot {
    const FREE: u32 = u32::MAX;

    #[inline]
    fn is_free(&self) -> bool {
        // Acquire: with `mark`, passes the last holder's release on to whoever scans.
        self.id.load(Acquire) == Self::FREE
    }

    #[inline]
    pub(super) fn mark(&self, id: u32) {
        // Release: see `is_free`.
        self.id.store(id, Release);
    }

    #[inline(always)]
    pub(super) fn free(&self) {
        // Release: the holder's use of the key comes before the deregistration.
        self.id.store(Self::FREE, Release);
    }

    pub(super) fn id(&self) -> u32 {
        // Relaxed: the caller marked it.
        self.id.load(Relaxed)
    }

    #[inline]
    pub(super) fn generation(&self) -> u32 {
        self.generation.load(Relaxed)
    }

    /// Ends `generation`, and returns whether it was the current one.
    #[inline]
    pub(super) fn end_generation(&self, generation: u32) -> bool {
        (self.generation() == generation)
            .then(|| self.generation.store(generation.wrapping_add(1), Relaxed))
            .is_some()
    }
}

/// One reader's slots. While zeroed it has no free one, so its first use takes the slow path,
/// which opens it.
#[derive(Zeroable)]
#[repr(C, align(128))]
pub(super) struct Slots {
    slots: [Slot; SLOTS],
    // Only the reader writes these two, so they are relaxed.
    opened: AtomicU32,
    hits: AtomicUsize,
    /// They hold no region. Each lends its generation to a raw lease that is counted in its region.
    tickets: [Slot; TICKETS],
}

impl Slots {
    /// The slots take turns, so that the next is free while the latest leases are in flight.
    #[inline]
    #[cfg_attr(all(test, loom), expect(clippy::modulo_one, reason = "see `SLOTS`"))]
    pub(super) fn next_if_free(&self, hits: usize) -> Option<&Slot> {
        Some(&self.slots[hits % SLOTS]).filter(|slot| slot.is_free())
    }

    #[inline]
    pub(super) fn any_free(&self) -> Option<&Slot> {
        self.slots.iter().find(|slot| slot.is_free())
    }

    pub(super) fn free_ticket(&self) -> Option<&Slot> {
        self.tickets.iter().find(|ticket| ticket.is_free())
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.opened.load(Relaxed) != 0
    }

    pub(super) fn open(&self) {
        self.slots.iter().chain(&self.tickets).for_each(Slot::free);
        self.opened.store(1, Relaxed);
    }

    /// The regions that are marked. A reader that has not opened its slots seems to hold `NONE`.
    pub(super) fn held(&self) -> impl Iterator<Item = u32> {
        // Acquire: pairs with `free`.
        self.slots.iter().map(|slot| slot.id.load(Acquire)).filter(|&id| id != Slot::FREE)
    }

    pub(super) fn holds(&self, id: u32) -> bool {
        self.held().any(|held| held == id)
    }

    #[inline]
    pub(super) fn hits(&self) -> usize {
        self.hits.load(Relaxed)
    }

    /// Counts one more hit. `hits` is the count so far.
    #[inline]
    pub(super) fn count_hit(&self, hits: usize) {
        self.hits.store(hits.wrapping_add(1), Relaxed);
    }
}
