//! Which region to evict: the one that has gone unused for longest, except in a loop.

use super::Cache;
use super::metadata::{CacheMetadata, List, Phase};
use super::region::{CLOSED, ONE_LEASE, PARKED, UNTOUCHED};
use crate::{Lock, Registrar};

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// Closes and returns an idle region that pins memory.
    #[inline(always)]
    pub(super) fn pinned_victim(&self, metadata: &mut CacheMetadata<'_>) -> Option<u32> {
        let id = if metadata.loops.is_looping() {
            self.victim_in_loop(metadata)
        } else {
            while let Some(id) = metadata.first(List::Surplus) {
                metadata.settle(id);
            }
            self.turn_clock(metadata, List::Clock)
        }?;
        let len = metadata.evictable();
        if let Some(hash) = metadata.loops.note_eviction(self.region(id).pages(), len) {
            let hits = self.hits(metadata);
            metadata.loops.remember(hash, hits);
        }
        Some(id)
    }

    /// A region that the loop no longer uses, or else one of those that take turns.
    #[inline(never)]
    fn victim_in_loop(&self, metadata: &mut CacheMetadata<'_>) -> Option<u32> {
        let len = metadata.len(List::Clock);
        let (steps, has_swept) = metadata.loops.pace(len);
        for _ in 0..steps.min(len) {
            let id = metadata.first(List::Clock)?;
            let is_unused = has_swept && self.region(id).state() & UNTOUCHED != 0;
            if is_unused && self.close_if_idle(metadata, id) {
                return Some(id);
            }
            self.raise(metadata, id, UNTOUCHED);
            metadata.set_phase(id, Phase::Cached);
        }
        let id = self.turn_clock(metadata, List::Surplus);
        id.or_else(|| self.turn_clock(metadata, List::Clock))
            .inspect(|_| metadata.loops.add_vacancy())
    }

    /// Closes and returns the region on `clock` that has gone unused for longest, or nearly so.
    pub(super) fn turn_clock(&self, metadata: &mut CacheMetadata<'_>, clock: List) -> Option<u32> {
        let len = metadata.len(clock);
        // On the second turn a hit no longer saves a region, or busy ones would never yield.
        for step in 0..2 * len {
            let id = metadata.first(clock)?;
            let region = self.region(id);
            let state = region.state();
            if state >= ONE_LEASE {
                if region.raise(PARKED) >= ONE_LEASE {
                    metadata.set_phase(id, Phase::Parked);
                    continue;
                }
                region.lower(PARKED);
            }
            if state & UNTOUCHED == 0 && step < len {
                self.raise(metadata, id, UNTOUCHED);
            } else if self.close_if_idle(metadata, id) {
                return Some(id);
            }
            metadata.set_phase(id, Phase::Cached);
        }
        None
    }

    #[inline(always)]
    fn close_if_idle(&self, metadata: &mut CacheMetadata<'_>, id: u32) -> bool {
        self.raise(metadata, id, UNTOUCHED | CLOSED);
        let is_idle = self.is_idle(metadata, id);
        if !is_idle {
            self.region(id).lower(CLOSED);
        }
        is_idle
    }
}
