//! The lock, which passes from a dead holder to whoever waits for it.

use core::cell::Cell;

use super::metadata::HeapMetadata;
use super::owners::Freeing;
use super::{Attachment, Error, Heap, SLOTS};
use crate::sync::{AcqRel, Acquire, AtomicU32, Relaxed, Release};

/// A token is one more than a slot, and above that the number of its attachment, so that a slot's
/// next process is not taken for its last.
pub(super) const SLOT_BITS: u32 = SLOTS.ilog2() + 1;
pub(super) const ATTACHED: u32 = 1;
const SPINS: u32 = 200;
/// Asking whether the holder is alive is slow, so a waiter does it once in this many rounds.
const ROUNDS_PER_QUESTION: u32 = 16;

fn token(slot: u32, state: u32) -> u32 {
    state >> 1 << SLOT_BITS | (slot + 1)
}

/// Whether the last attachment in a slot has not left. It may have died.
pub(super) fn is_attached(state: &AtomicU32) -> bool {
    // Relaxed: the system, which is asked next, knows whether it lives.
    state.load(Relaxed) & ATTACHED != 0
}

/// Starts a new attachment in `slot`. Returns its token, and whether the last one died.
pub(super) fn enter(slot: u32, state: &AtomicU32) -> (u32, bool) {
    // Relaxed: the system orders one holder after another, and others only clear a dead one's bit. Release: the
    // slot is seen to be held.
    let old = state.load(Relaxed);
    let new = old.wrapping_add(2) | ATTACHED;
    state.store(new, Release);
    (token(slot, new), old & ATTACHED != 0)
}

pub(super) fn leave(state: &AtomicU32) {
    // Release: its use of its blocks comes before anybody frees them.
    state.fetch_and(!ATTACHED, Release);
}

impl<A: Attachment> Heap<'_, A> {
    pub(super) fn metadata(&self) -> HeapMetadata<'_> {
        let observer = self.attachment.observes_stores().then_some(&self.attachment as _);
        HeapMetadata {
            header: self.header,
            words: self.words,
            layout: &self.layout,
            observer,
            is_corrupt: Cell::new(false),
        }
    }

    /// Runs `work` under the lock, after repairing what a dead holder left.
    #[inline]
    pub(super) fn locked<T>(
        &self,
        work: impl FnOnce(&HeapMetadata<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if !self.attachment.has_slot() {
            return Err(Error::Limit(
                "the program has closed this shared pool's file descriptor; open the pool again",
            ));
        }
        let metadata = self.metadata();
        let repaired = match self.exchange(0) {
            true => Ok(()),
            false if self.wait_for_lock()? => {
                metadata.roll_back().and_then(|()| self.sweep(&metadata, Freeing::None)).map(drop)
            }
            false => Ok(()),
        };
        let result = repaired.and_then(|()| work(&metadata));
        let result = if metadata.is_corrupt.get() { metadata.commit().and(result) } else { result };
        self.attachment.before_store();
        // Release: publishes the holder's work.
        self.header.lock.store(0, Release);
        result
    }

    fn exchange(&self, holder: u32) -> bool {
        self.attachment.before_store();
        // AcqRel: sees the last holder's work, and shows waiters the state of this slot.
        self.header.lock.compare_exchange(holder, self.token, AcqRel, Relaxed).is_ok()
    }

    /// Returns whether it took the lock from a dead process.
    #[cold]
    fn wait_for_lock(&self) -> Result<bool, Error> {
        for _ in 0..SPINS {
            // Relaxed: only a hint that trying is worthwhile.
            if self.header.lock.load(Relaxed) == 0 && self.exchange(0) {
                return Ok(false);
            }
            core::hint::spin_loop();
        }
        let (mut round, mut last, mut has_time) = (0_u32, 0, true);
        loop {
            // Acquire: pairs with `exchange`.
            let holder = self.header.lock.load(Acquire);
            let slot = (holder % (1 << SLOT_BITS)).wrapping_sub(1);
            let is_time = !has_time || round % ROUNDS_PER_QUESTION == ROUNDS_PER_QUESTION - 1;
            if (holder == 0 || is_time && self.is_dead(slot, holder)) && self.exchange(holder) {
                return Ok(holder != 0);
            }
            last = if holder == 0 { last } else { slot };
            if !has_time {
                return Err(Error::TimedOut { slot: last });
            }
            (has_time, round) = (self.attachment.wait(round), round.wrapping_add(1));
        }
    }

    fn is_dead(&self, slot: u32, holder: u32) -> bool {
        // Relaxed: the holder stored it before it took the lock.
        let is_current = |state: &AtomicU32| token(slot, state.load(Relaxed)) == holder;
        let is_alive = self.header.slots.get(slot as usize).is_some_and(is_current)
            && self.attachment.is_held(slot);
        holder != self.token && !is_alive
    }
}
