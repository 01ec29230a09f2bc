//! Making room within the limits, at the cost of the region that has gone unused for longest.

use scopeguard::{ScopeGuard, guard};

use super::environment::End;
use super::metadata::{Backing, CacheMetadata, List, Phase};
use super::region::{CLOSED, ONE_LEASE, PARKED, UNTOUCHED, rights_flags};
use super::register::{Miss, Plan};
use super::retire::MAX_PAUSES;
use super::{Cache, Error, Guard, Limit};
use crate::{DeviceError, Lock, Registrar, Span};

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Deregisters one region that nobody uses, and returns whether there was one. It is how a
    /// [`Host`](super::Host) relieves one cache at the expense of another.
    pub fn evict(&self) -> Result<bool, Error> {
        self.evict_for(Limit::Device)
    }

    /// Does [`evict`](Self::evict) with a region whose end helps against `limit`.
    #[doc(hidden)]
    pub fn evict_for(&self, limit: Limit) -> Result<bool, Error> {
        Ok(self.evict_one(&mut self.current_metadata()?, limit, Backing::Pinned))
    }

    pub(super) fn has_room(&self, metadata: &CacheMetadata<'_>, pages: Span) -> bool {
        metadata.charged < self.config.max_regions && pages.len() <= self.budget().available()
    }

    /// Gets an id for `plan` and charges it against the limits, evicting as needed.
    #[inline(always)]
    pub(super) fn reserve(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        miss: &Miss,
        plan: Plan,
    ) -> Result<u32, Error> {
        let backing = miss.backing;
        if miss.pin.is_cached() && backing == Backing::Pinned {
            let len = metadata.evictable();
            if let Some(hash) = metadata.loops.note_miss(plan.pages, len) {
                let hits = self.hits(metadata);
                metadata.loops.judge(hash, len, hits);
            }
        }
        // Nothing is evicted for a buffer that has a hole.
        let mut is_checked = backing == Backing::Device || metadata.vouches_for(miss.pages);
        let (mut round, mut absorbed_from) = (0, plan.pages.start());
        // After a failure, or if the registrar panics, the id is free again.
        let mut reserved = guard((metadata, None), |(metadata, id)| {
            id.inspect(|&id| metadata.set_phase(id, Phase::Free));
        });
        Err(loop {
            let (metadata, id) = &mut *reserved;
            if id.is_none() {
                *id = metadata.reserve(plan.pages, &miss.pin, backing);
                let rights = rights_flags(plan.access, self.config.widen_rights);
                id.inspect(|&id| self.region(id).reserve(plan.pages, rights));
            }
            let limit = match *id {
                Some(id) if metadata.charged < self.config.max_regions => {
                    if self.budget().try_charge(backing.charge(plan.pages)) {
                        metadata.charged += 1;
                        ScopeGuard::into_inner(reserved);
                        return Ok(id);
                    }
                    Limit::Bytes(self.budget().limit())
                }
                // Only a pending region keeps a merge valid while the lock is let go.
                None if plan != miss.plain() => break Error::NotCached,
                _ => Limit::Regions(self.config.max_regions),
            };

            if !core::mem::replace(&mut is_checked, true) {
                match Guard::unlocked(metadata, || self.registrar.check(miss.pages)) {
                    Ok(()) => continue,
                    Err(cause) => break Error::Register { pages: miss.pages, cause },
                }
            }
            // First goes what `plan` would replace anyway.
            if miss.has_neighbours && self.absorb_next(metadata, plan, &mut absorbed_from, true) {
                continue;
            }
            if !self.make_room(metadata, limit, backing, &mut round) {
                break self.exhausted(metadata, plan, backing, limit);
            }
        })
    }

    /// Registers `plan`. If that is just what was asked for, it evicts for as long as the registrar is
    /// out of resources.
    ///
    /// The limits are an estimate, and the registrar has the last word. `freed` is what the metadata
    /// said last.
    #[inline(always)]
    pub(super) fn register_evicting(
        &self,
        miss: &Miss,
        plan: Plan,
        mut freed: usize,
    ) -> Result<R::Key, Error> {
        let (backing, mut batch, mut round, mut was_alone) = (miss.backing, 1_usize, 0, false);
        let refused = |cause| match miss.target {
            Some(target) if cause == DeviceError::BadAddress => Error::DeviceMemory {
                address: target.inside,
                reason: "the card takes it neither as a dma-buf nor by its address",
                remedy: "use drivers that support dma-buf, or load the GPU's peer memory module",
            },
            _ => Error::Register { pages: plan.pages, cause },
        };
        loop {
            match self.call_registrar(miss, plan) {
                Err(DeviceError::OutOfResources) if plan == miss.plain() => {}
                result => return result.map_err(refused),
            }
            if backing != Backing::Device {
                self.registrar.check(plan.pages).map_err(refused)?;
            }
            let mut metadata = self.current_metadata()?;
            // Another thread may have made room since the registrar was asked.
            if metadata.freed == freed
                && !self.make_room(&mut metadata, Limit::Device, backing, &mut round)
            {
                let error = self.exhausted(&metadata, plan, backing, Limit::Device);
                // Another cache's last lease may have ended since then, so that takes two refusals.
                if error.is_retryable() || core::mem::replace(&mut was_alone, true) {
                    return Err(error);
                }
            }
            // Doubling bounds the failed calls when one large region must displace many small.
            (1..batch)
                .take_while(|_| self.evict_one(&mut metadata, Limit::Device, backing))
                .count();
            (batch, freed) = (batch.saturating_mul(2), metadata.freed);
        }
    }

    /// Returns whether it is worth trying again.
    fn make_room(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        limit: Limit,
        backing: Backing,
        round: &mut u32,
    ) -> bool {
        if self.evict_one(metadata, limit, backing) {
            return true;
        }
        let host = self.environment.host;
        if metadata.leaving != 0 && *round < MAX_PAUSES {
            Guard::unlocked(metadata, || host.pause(*round));
            *round += 1;
            return true;
        }
        // Room may also have come about while the lock was let go.
        let freed = metadata.freed;
        Guard::unlocked(metadata, || host.relieve(limit)) || metadata.freed != freed
    }

    /// The error for a `plan` that does not fit, which says whether releasing leases could help.
    #[cold]
    fn exhausted(
        &self,
        metadata: &CacheMetadata<'_>,
        plan: Plan,
        backing: Backing,
        limit: Limit,
    ) -> Error {
        let (bytes, lasting_bytes) = (plan.pages.len(), self.budget().lasting());
        let charge = backing.charge(plan.pages);
        let own = if limit == Limit::Device { charge } else { 0 };
        let pinned_bytes = self.budget().used().saturating_sub(own);
        let (most_bytes, most_regions) = (self.budget().limit(), self.config.max_regions);
        let limit = if charge > most_bytes.saturating_sub(lasting_bytes) {
            Limit::Bytes(most_bytes)
        } else if metadata.lasting >= most_regions {
            Limit::Regions(most_regions)
        } else if limit == Limit::Device
            && pinned_bytes <= lasting_bytes
            && metadata.charged <= metadata.lasting + 1
        {
            limit
        } else {
            let regions = metadata.statistics.regions;
            return Error::Exhausted { bytes, limit, regions, pinned_bytes };
        };
        Error::NoRoom { bytes, limit, lasting_bytes }
    }

    /// Makes room for a region with `backing`, which has met `limit`.
    fn evict_one(&self, metadata: &mut Guard<'_, 's, L>, limit: Limit, backing: Backing) -> bool {
        if metadata.len(List::Garbage) != 0 && self.collect_garbage(metadata).0 != 0 {
            return true;
        }
        let unpinned =
            |metadata: &mut CacheMetadata<'_>| self.turn_clock(metadata, List::UnpinnedClock);
        let is_unpinned_first = match limit {
            Limit::Regions(_) => metadata.len(List::UnpinnedClock) > metadata.evictable(),
            Limit::Device => backing != Backing::Pinned,
            _ => false,
        };
        let victim = is_unpinned_first.then(|| unpinned(metadata)).flatten();
        let victim = victim.or_else(|| self.pinned_victim(metadata));
        let is_bytes = matches!(limit, Limit::Bytes(_));
        let Some(id) = victim.or_else(|| (!is_bytes).then(|| unpinned(metadata))?) else {
            return false;
        };
        metadata.statistics.evictions += 1;
        // A failure is counted and sent to the host, and the caller tries the next region.
        let _ = self.deregister(metadata, id, End::Evicted(limit));
        true
    }

    /// Closes and returns an idle region that pins memory.
    #[inline(always)]
    fn pinned_victim(&self, metadata: &mut CacheMetadata<'_>) -> Option<u32> {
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
    fn turn_clock(&self, metadata: &mut CacheMetadata<'_>, clock: List) -> Option<u32> {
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
