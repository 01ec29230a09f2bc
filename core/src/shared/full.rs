//! Refusing an allocation cheaply when the heap is full.
//!
//! Before a refusal, a sweep has to free the spare blocks, and it visits every block. So after one,
//! no process makes a spare for a number of calls in proportion to the blocks. Until then the free
//! lists tell the whole truth, and no refusal needs another sweep, unless an owner has gone.

use super::layout::TAKEN_AT;
use super::metadata::HeapMetadata;
use super::owners::Freeing;
use super::{Attachment, Error, Heap};
use crate::sync::{Acquire, Relaxed, SeqCst, fence};

/// The calls without spares that follow a sweep: this many, and four for each block.
const FEWEST_CALLS: u32 = 256;

impl<A: Attachment> Heap<'_, A> {
    #[inline]
    pub(super) fn forbids_spares(&self) -> bool {
        // Acquire: `is_surely_full` reads the lock after this.
        self.header.without_spares.load(Acquire) != 0
    }

    /// Counts a call that makes no spare, if they are forbidden. Returns whether they were.
    #[inline]
    pub(super) fn count_call(&self) -> bool {
        self.forbids_spares() && {
            self.attachment.before_store();
            // Relaxed: it carries on the release that began the count.
            let left = &self.header.without_spares;
            left.fetch_update(Relaxed, Relaxed, |calls| calls.checked_sub(1)).is_ok()
        }
    }

    /// Whether `len` granules certainly cannot be had. It takes no lock, so that processes which
    /// retry do not hold up those which free.
    #[inline]
    pub(super) fn is_surely_full(&self, len: u32) -> bool {
        let taken = || self.words.get(TAKEN_AT as usize).map_or(0, |it| it.load(Relaxed));
        // Acquire: with the lock free, the sweep is over and its total is seen.
        self.forbids_spares()
            && self.header.lock.load(Acquire) == 0
            && self.layout.granules.saturating_sub(taken()) < len
            && !self.is_sweep_due()
            && self.count_call()
    }

    /// Whether a sweep would find abandoned blocks to count, or to free.
    pub(super) fn is_sweep_due(&self) -> bool {
        // Relaxed: the sweep itself looks again.
        self.header.is_sweep_due.load(Relaxed) != 0
            || self.layout.frees_abandoned && self.abandoned_bytes() != 0
    }

    /// Frees every spare block, and the abandoned ones if the pool was made so, unless there is known to be none.
    #[cold]
    pub(super) fn sweep_for_room(&self, metadata: &HeapMetadata<'_>) -> Result<(), Error> {
        if self.forbids_spares() && !self.is_sweep_due() {
            return Ok(());
        }
        // The first count is only to last until the blocks have been counted.
        metadata.store(&self.header.without_spares, 1 << 16);
        // A free stores its mark and then reads the count, so the sweep sees the one or the free
        // the other. The free has no fence, and a spare that both miss is found when the count ends.
        fence(SeqCst);
        let freeing = if self.layout.frees_abandoned { Freeing::All } else { Freeing::None };
        let calls =
            self.sweep(metadata, freeing)?.blocks.saturating_mul(4).saturating_add(FEWEST_CALLS);
        if self.forbids_spares() {
            metadata.store(&self.header.without_spares, calls);
        }
        Ok(())
    }
}
