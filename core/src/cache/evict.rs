//! Making room within the limits, at the cost of the region that has gone unused for longest.

use scopeguard::{ScopeGuard, guard};

use super::environment::End;
use super::metadata::{Backing, CacheMetadata, List, Phase};
use super::region::{CLOSED, ONE_LEASE, PARKED, UNTOUCHED, rights_flags};
use super::register::Miss;
use super::{Cache, Error, Guard, Limit};
use crate::{DeviceError, Lock, Registrar, Span};

/// How far the making of room for one miss has got.
#[derive(Default)]
struct Progress {
    is_checked: bool,
    absorbed_to: usize,
    /// Whether it has given up keeping to the limit, and keeps only to the ceiling.
    overdraws: bool,
    round: u32,
}

/// A registrar that does not say why it refuses costs at least this many regions, and twice the bytes
/// that were asked for. If that does not help, it was not full.
const FEWEST_ON_SUSPICION: usize = 7;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Deregisters one region that nobody uses, and returns whether there was one. It is how a
    /// [`Host`](super::Host) relieves one cache at the expense of another.
    pub fn evict(&self) -> Result<bool, Error> {
        self.evict_for(Limit::Device)
    }

    /// Does [`evict`](Self::evict) with a region whose end helps against `limit`.
    #[doc(hidden)]
    pub fn evict_for(&self, limit: Limit) -> Result<bool, Error> {
        let mut metadata = self.current_metadata()?;
        Ok(self.evict_one(&mut metadata, limit, Backing::Pinned)
            || self.await_leaving(&mut metadata))
    }

    pub(super) fn has_room(&self, metadata: &CacheMetadata<'_>, pages: Span) -> bool {
        metadata.charged < self.config.max_regions && pages.len() <= self.budget().available()
    }

    /// Gets an id for `miss` and charges it against the limits, evicting as needed.
    #[inline(always)]
    pub(super) fn reserve(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        miss: &Miss,
    ) -> Result<u32, Error> {
        if miss.pin.is_cached() && miss.backing == Backing::Pinned {
            let len = metadata.evictable();
            if let Some(hash) = metadata.loops.note_miss(miss.plan.pages, len) {
                let hits = self.hits(metadata);
                metadata.loops.judge(hash, len, hits);
            }
        }
        let mut progress = Progress::default();
        let id = loop {
            if let Some(id) = metadata.reserve(miss.plan.pages, &miss.pin, miss.backing) {
                break id;
            }
            // Only a pending region keeps a merge valid while the lock is let go.
            (!miss.is_wide()).then_some(()).ok_or(Error::NotCached)?;
            self.make_room_for(
                metadata,
                miss,
                Limit::Regions(self.config.max_regions),
                &mut progress,
            )?;
        };
        self.region(id)
            .reserve(miss.plan.pages, rights_flags(miss.plan.access, self.config.widen_rights));
        // After a failure, or if the registrar panics, the id is free again.
        let mut metadata = guard(metadata, |metadata| metadata.set_phase(id, Phase::Free));
        let (budget, charge) = (self.budget(), miss.backing.charge(miss.plan.pages));
        metadata.unreviewed = metadata.unreviewed.saturating_add(charge);
        if metadata.unreviewed > budget.stride() {
            metadata.unreviewed = 0;
            Guard::unlocked(&mut metadata, || self.environment.host.review_budget(miss.plan.pages));
            if charge > budget.ceiling() {
                return Err(Error::TooLarge {
                    bytes: charge,
                    limit: Limit::Bytes(budget.ceiling()),
                });
            }
        }
        loop {
            let most = if progress.overdraws { budget.ceiling() } else { budget.limit() };
            let limit = if metadata.charged >= self.config.max_regions {
                Limit::Regions(self.config.max_regions)
            } else if budget.try_charge(charge, most) {
                ScopeGuard::into_inner(metadata).charged += 1;
                return Ok(id);
            } else {
                Limit::Bytes(most)
            };
            self.make_room_for(&mut metadata, miss, limit, &mut progress)?;
        }
    }

    /// Takes one step towards room for `miss`, which has met `limit`.
    #[inline(never)]
    fn make_room_for(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        miss: &Miss,
        limit: Limit,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        let Miss { pages, backing, .. } = *miss;
        // Nothing is evicted for a buffer that has a hole.
        if !metadata.vouches_for(pages) && backing != Backing::Device && !progress.is_checked {
            progress.is_checked = true;
            let checked = Guard::unlocked(metadata, || self.registrar.check(pages));
            return checked.map_err(|cause| Error::Register { pages, cause });
        }
        // First goes what the new region would replace anyway.
        let has_made_some = miss.has_neighbours
            && self.absorb_next(metadata, miss.plan, &mut progress.absorbed_to, true)
            || self.evict_one(metadata, limit, backing)
            || self.await_room(metadata, limit, &mut progress.round)
            || matches!(limit, Limit::Bytes(most) if most < self.budget().ceiling())
                && !miss.is_wide()
                && !core::mem::replace(&mut progress.overdraws, true);
        if has_made_some { Ok(()) } else { Err(self.exhausted(metadata, miss, limit)) }
    }

    /// After the registrar has refused `miss` for `cause`, evicts and asks again for as long as it is
    /// or may be out of resources.
    ///
    /// The limits are an estimate, and the registrar has the last word. `freed` is what the metadata
    /// said last.
    #[cold]
    pub(super) fn retry(
        &self,
        miss: &Miss,
        mut cause: DeviceError,
        mut freed: usize,
    ) -> Result<R::Key, Error> {
        let (pages, mut batch, mut round, mut was_alone) = (miss.plan.pages, 1_usize, 0, false);
        let (host, on_host) =
            (self.environment.host, Some(pages).filter(|_| miss.backing != Backing::Device));
        // What has been evicted on suspicion.
        let (mut regions, mut bytes) = (0_usize, 0_usize);
        while !miss.is_wide() {
            let is_full = cause == DeviceError::OutOfResources;
            let is_spent =
                regions >= FEWEST_ON_SUSPICION && bytes / 2 >= pages.len() || batch >> 24 != 0;
            if !is_full && (is_spent || !host.may_mean_full(cause, on_host, miss.plan.access)) {
                break;
            }
            if on_host.is_some() {
                self.registrar.check(pages).map_err(|cause| Error::Register { pages, cause })?;
            }
            let mut metadata = self.current_metadata()?;
            let before = metadata.statistics.bytes;
            let evict = |metadata: &mut _| self.evict_one(metadata, Limit::Device, miss.backing);
            // Another thread may have made room since the registrar was asked.
            if metadata.freed == freed && !evict(&mut metadata) {
                if !is_full && !self.await_leaving(&mut metadata) {
                    break;
                }
                if is_full && !self.await_room(&mut metadata, Limit::Device, &mut round) {
                    let error = self.exhausted(&metadata, miss, Limit::Device);
                    // Another cache's last lease may have ended since then, so that takes two refusals.
                    if error.is_retryable() || core::mem::replace(&mut was_alone, true) {
                        return Err(error);
                    }
                }
            }
            // Doubling bounds the failed calls when one large region must displace many small.
            regions += 1 + (1..batch).take_while(|_| evict(&mut metadata)).count();
            bytes = bytes.saturating_add(before.saturating_sub(metadata.statistics.bytes));
            (batch, freed) = (batch.saturating_mul(2), metadata.freed);
            drop(metadata);
            cause = match self.call_registrar(miss) {
                Ok(key) => return Ok(key),
                Err(cause) => cause,
            };
        }
        Err(match miss.target() {
            Some(target) if cause == DeviceError::BadAddress => Error::DeviceMemory {
                address: target.inside,
                reason: "the card takes it neither as a dma-buf nor by its address",
                remedy: "use drivers that support dma-buf, or load the GPU's peer memory module",
            },
            _ => Error::Register { pages, cause },
        })
    }

    /// For when nothing here can be evicted. Returns whether it is worth trying again.
    #[cold]
    fn await_room(&self, metadata: &mut Guard<'_, 's, L>, limit: Limit, round: &mut u32) -> bool {
        let host = self.environment.host;
        if metadata.leaving != 0 && *round < metadata.patience() {
            Guard::unlocked(metadata, || host.pause(*round));
            *round += 1;
            return true;
        }
        // Room may also have come about while the lock was let go.
        let freed = metadata.freed;
        Guard::unlocked(metadata, || host.relieve(limit)) || metadata.freed != freed
    }

    /// The error for a `miss` that does not fit, which says whether releasing leases could help.
    #[cold]
    fn exhausted(&self, metadata: &CacheMetadata<'_>, miss: &Miss, limit: Limit) -> Error {
        let (bytes, lasting_bytes) = (miss.plan.pages.len(), self.budget().lasting());
        let charge = miss.backing.charge(miss.plan.pages);
        let own = if limit == Limit::Device { charge } else { 0 };
        let pinned_bytes = self.budget().used().saturating_sub(own);
        let (most_bytes, most_regions) = (self.budget().ceiling(), self.config.max_regions);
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
        let unpinned = |metadata: &mut CacheMetadata<'_>| self.sweep(metadata, List::UnpinnedClock);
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
        let id = self.sweep(metadata, List::Surplus);
        id.or_else(|| self.sweep(metadata, List::Clock)).inspect(|_| metadata.loops.add_vacancy())
    }

    /// Closes and returns the region on `clock` that has gone unused for longest, or nearly so.
    #[inline(always)]
    fn turn_clock(&self, metadata: &mut CacheMetadata<'_>, clock: List) -> Option<u32> {
        // Mostly that is the first.
        let first = metadata.first(clock)?;
        let is_unused = self.region(first).state() & (UNTOUCHED | !(ONE_LEASE - 1)) == UNTOUCHED;
        if is_unused && self.close_if_idle(metadata, first) {
            Some(first)
        } else {
            self.sweep(metadata, clock)
        }
    }

    #[inline(never)]
    fn sweep(&self, metadata: &mut CacheMetadata<'_>, clock: List) -> Option<u32> {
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
