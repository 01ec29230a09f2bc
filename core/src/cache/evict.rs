//! Making room within the limits. `victim.rs` picks what to evict.

use scopeguard::{ScopeGuard, guard};

use super::merge::Plan;
use super::metadata::{Backing, CacheMetadata, List, Phase};
use super::miss::{Keep, Miss, refused};
use super::observer::End;
use super::region::rights_flags;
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
    pub(super) fn evict_for(&self, limit: Limit) -> Result<bool, Error> {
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
        miss: Miss,
        plan: Plan,
        backing: Backing,
    ) -> Result<u32, Error> {
        let phase = match miss.keep {
            Keep::Never => Phase::SingleUse,
            Keep::IfWatched { .. } => Phase::Pending,
            Keep::Forever => Phase::PendingVouched,
            Keep::ForOwner { .. } => Phase::PendingOwned,
        };
        if phase == Phase::Pending && backing == Backing::Pinned {
            let len = metadata.evictable();
            if let Some(hash) = metadata.loops.note_miss(plan.pages, len) {
                let hits = self.hits(metadata);
                metadata.loops.judge(hash, len, hits);
            }
        }
        let is_merged = plan != miss.plain();
        let (mut is_checked, mut round) = (false, 0);
        let mut absorbed_from = plan.pages.start();
        // After a failure, or if the registrar panics, the id is free again.
        let mut reserved = guard((metadata, None), |(metadata, id)| {
            id.inspect(|&id| metadata.set_phase(id, Phase::Free));
        });
        Err(loop {
            let (metadata, id) = &mut *reserved;
            if id.is_none() {
                *id = metadata.reserve(plan.pages, phase, backing);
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
                None if is_merged => break self.exhausted(metadata, plan, backing, Limit::Device),
                _ => Limit::Regions(self.config.max_regions),
            };

            if backing != Backing::Device && !core::mem::replace(&mut is_checked, true) {
                match Guard::unlocked(metadata, || self.registrar.check(miss.pages)) {
                    Ok(()) => continue,
                    Err(cause) => break refused(miss.pages, cause),
                }
            }
            if miss.keep == (Keep::IfWatched { has_neighbours: true })
                && self.evict_absorbed(metadata, plan, &mut absorbed_from)
            {
                continue;
            }
            if !self.make_room(metadata, limit, backing, &mut round) {
                break self.exhausted(metadata, plan, backing, limit);
            }
        })
    }

    /// Calls `register` for `plan`, and evicts for as long as that is out of resources.
    ///
    /// The limits are an estimate, and the registrar has the last word. `freed` is what the metadata
    /// said last.
    #[inline(always)]
    pub(super) fn retry(
        &self,
        plan: Plan,
        backing: Backing,
        mut freed: usize,
        register: impl Fn() -> Result<R::Key, DeviceError>,
    ) -> Result<R::Key, Error> {
        let (mut batch, mut round, mut was_alone) = (1_usize, 0, false);
        loop {
            match register() {
                Err(DeviceError::OutOfResources) => {}
                result => return result.map_err(|cause| refused(plan.pages, cause)),
            }
            if backing != Backing::Device {
                self.registrar.check(plan.pages).map_err(|cause| refused(plan.pages, cause))?;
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

    /// Gives up a region that `plan` would replace anyway.
    fn evict_absorbed(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        plan: Plan,
        from: &mut usize,
    ) -> bool {
        let is_idle = |id| !self.is_leased(metadata, id);
        let Some((id, span)) = self.next_absorbed(metadata, plan, *from, is_idle) else {
            return false;
        };
        *from = span.start();
        metadata.statistics.merges += 1;
        self.retire(metadata, id);
        true
    }
}
