//! The end of a region: closing it, waiting for its leases, and deregistering it once.
#![allow(unsafe_code, reason = "deregisters keys")]

use scopeguard::{ScopeGuard, guard};

use super::environment::End;
use super::lease::LeaseSource;
use super::metadata::{CacheMetadata, List, NONE, Phase, Record};
use super::region::{CLOSED, ONE_LEASE, PARKED, RETIRED, Region, UNTOUCHED};
use super::slots::{EVERY_SLOT, Slot, TICKET};
use super::{Cache, Error, Guard, Reader};
use crate::sync::{SeqCst, fence};
use crate::{Lock, Registrar};

/// How many pauses to wait for another thread's registration.
pub(super) const MAX_PAUSES: u32 = 10_000;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Sets `flags`, which include `UNTOUCHED`, and notes whether hits may have left marks.
    #[inline]
    pub(super) fn raise(&self, metadata: &mut CacheMetadata<'_>, id: u32, flags: usize) {
        if self.region(id).raise(flags) & UNTOUCHED == 0 {
            metadata.record(id).marked_in = metadata.epoch;
        }
    }

    /// Takes a valid region out of use. Deregistering it is left to `collect_garbage`.
    pub(super) fn retire(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        self.raise(metadata, id, UNTOUCHED | CLOSED | RETIRED);
        // Holders of older marks must see that it is retired too, or be seen to have let go.
        if metadata.record(id).marked_in != 0 {
            metadata.record(id).marked_in = metadata.epoch;
        }
        if metadata.phase(id).is_lasting() {
            self.end_lasting(metadata, id);
        }
        metadata.set_phase(id, Phase::Garbage);
    }

    pub(super) fn begin_lasting(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        metadata.lasting += 1;
        self.budget().add_lasting(self.charge(metadata, id));
    }

    fn end_lasting(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        metadata.lasting -= 1;
        self.budget().remove_lasting(self.charge(metadata, id));
    }

    /// A guess, unless the region is closed and its marks have been made visible.
    pub(super) fn is_leased(&self, metadata: &CacheMetadata<'_>, id: u32) -> bool {
        let was_hit = self.region(id).state() & UNTOUCHED == 0
            || metadata.records[id as usize].marked_in != 0;
        // Slots first: a lease that is cloned is counted before its slot is freed.
        was_hit && self.slots.held(EVERY_SLOT).any(|(_, held)| held == id)
            || self.region(id).state() >= ONE_LEASE
    }

    /// Whether a closed region certainly has no lease.
    #[inline(always)]
    pub(super) fn is_idle(&self, metadata: &mut CacheMetadata<'_>, id: u32) -> bool {
        // Slots first, as in `is_leased`.
        (metadata.record(id).marked_in == 0 || self.is_in_no_slot(metadata, id))
            && self.region(id).state() < ONE_LEASE
    }

    #[inline(never)]
    fn is_in_no_slot(&self, metadata: &mut CacheMetadata<'_>, id: u32) -> bool {
        if metadata.record(id).marked_in == metadata.epoch && !self.read_slots(metadata) {
            return false;
        }
        // No slot has taken it since the last barrier, so only one that had it then may have it now.
        let holders = &mut metadata.record(id).holders;
        if holders[0] != 0 && !self.slots.holds(holders[0], id) {
            let next =
                self.slots.held(*holders).find(|&(slot, held)| held == id && slot <= holders[1]);
            *holders = next.map_or([0; 2], |(slot, _)| [slot, holders[1]]);
        }
        holders[0] == 0
    }

    /// Notes which regions are in slots, and starts a new epoch. That serves every region whose
    /// `UNTOUCHED` has been raised. Returns whether the host's barrier worked.
    #[inline(never)]
    fn read_slots(&self, metadata: &mut CacheMetadata<'_>) -> bool {
        // This side's fence between closing the region and reading the slots; see `hit.rs`.
        fence(SeqCst);
        if self.has_barrier && !self.environment.host.barrier() {
            return false;
        }
        metadata.epoch = metadata.epoch.checked_add(1).unwrap_or(1);
        let note = |&(slot, id): &(u32, u32)| {
            let Record { holders, marked_in, .. } = metadata.record(id);
            let [first, last] = *holders;
            // A mark on a region that was never hit is a failing hit's, or is seen by a later barrier.
            if *marked_in != 0 {
                let is_alone = first == last && !self.slots.holds(first, id);
                *holders = if is_alone { [slot; 2] } else { [first.min(slot), last.max(slot)] };
            }
        };
        self.slots.trim(self.slots.held(EVERY_SLOT).inspect(note).count());
        true
    }

    /// Deregisters what was invalidated and is not leased, as a miss does. Failures go to the host.
    #[doc(hidden)]
    pub fn collect_invalidated(&self) {
        let _ = self.current_metadata().map(|mut metadata| self.collect_garbage(&mut metadata));
    }

    /// Waits for other threads' deregistrations, and returns whether any has ended.
    pub(super) fn await_leaving(&self, metadata: &mut Guard<'_, 's, L>) -> bool {
        let (freed, mut rounds) = (metadata.freed, 0..metadata.patience());
        while let Some(round) = rounds.next().filter(|_| metadata.leaving != 0) {
            Guard::unlocked(metadata, || self.environment.host.pause(round));
        }
        metadata.freed != freed
    }

    /// Deregisters the retired regions that have no lease. Returns how many, and the first failure.
    pub(super) fn collect_garbage(
        &self,
        metadata: &mut Guard<'_, 's, L>,
    ) -> (usize, Result<(), Error>) {
        let (mut collected, mut outcome) = (0, Ok(()));
        // Bounded, since other threads may add more whenever the lock is let go.
        for _ in 0..metadata.len(List::Garbage) {
            let Some(id) = metadata.first(List::Garbage) else { break };
            if self.is_idle(metadata, id) {
                let result = self.deregister(metadata, id, End::Invalidated);
                collected += usize::from(result.is_ok());
                outcome = outcome.and(result);
            } else {
                metadata.set_phase(id, Phase::Held);
            }
        }
        (collected, outcome)
    }

    /// Deregisters a registered region that is closed and idle, letting go of the lock meanwhile.
    pub(super) fn deregister(
        &self,
        metadata: &mut Guard<'_, 's, L>,
        id: u32,
        end: End,
    ) -> Result<(), Error> {
        let region = self.region(id);
        let pages = region.pages();
        metadata.set_phase(id, Phase::Leaving);
        metadata.leaving += pages.len();
        // After a panic nobody knows whether the key has ended, so it cannot be ended again.
        let mut leaving = guard(metadata, |metadata| {
            metadata.leaving -= pages.len();
            metadata.statistics.failed_deregistrations += 1;
            self.forget(metadata, id);
        });
        let result = Guard::unlocked(&mut leaving, || {
            let since = self.now();
            // SAFETY: the region is registered, and only the thread that made it `Leaving` gets here.
            unsafe { self.registrar.deregister(region.key(), pages) }
                .inspect_err(|&cause| self.environment.host.deregistration_failed(pages, cause))?;
            self.environment.observer().inspect(|it| it.deregistered(pages, end, since));
            Ok(())
        });
        let metadata = ScopeGuard::into_inner(leaving);
        metadata.leaving -= pages.len();
        if let Err(cause) = result {
            metadata.statistics.failed_deregistrations += 1;
            metadata.set_phase(id, Phase::Stuck);
            self.begin_lasting(metadata, id);
            return Err(Error::Deregister { pages, cause });
        }
        self.forget(metadata, id);
        Ok(())
    }

    /// Stops counting a region that was registered.
    #[inline(always)]
    fn forget(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        metadata.freed = metadata.freed.wrapping_add(1);
        metadata.statistics.regions -= 1;
        metadata.statistics.bytes -= self.region(id).pages().len();
        self.free(metadata, id);
    }

    /// Returns the id and the charge of a region that the registrar does not hold.
    #[inline(always)]
    pub(super) fn free(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        self.region(id).vacate();
        self.budget().refund(self.charge(metadata, id));
        metadata.charged -= 1;
        metadata.set_phase(id, Phase::Free);
    }

    /// Deregisters every region, for `drop`, when any lease that is left has been forgotten.
    pub(super) fn deregister_everything(&mut self) {
        let Ok(mut metadata) = self.metadata() else { return };
        for id in NONE + 1..metadata.unused {
            let phase = metadata.phase(id);
            if phase.is_valid() || matches!(phase, Phase::Garbage | Phase::Held | Phase::Stuck) {
                if phase.is_lasting() {
                    self.end_lasting(&mut metadata, id);
                }
                // A failure goes to the host, and there is nobody else to tell.
                let _ = self.deregister(&mut metadata, id, End::Unleased);
            }
        }
    }
}

impl<R: Registrar, L: Lock> LeaseSource<R::Key> for Cache<'_, R, L> {
    fn ticket(&self, reader: Reader) -> Option<&Slot> {
        let take = |ring, insists| self.slots.take(ring, insists).inspect(|slot| slot.mark(TICKET));
        let own = self.slots.ring(reader).and_then(|ring| take(ring, false));
        own.or_else(|| self.metadata().ok().and_then(|_locked| take(self.slots.shared, true)))
    }

    fn after_release(&self, region: &Region<R::Key>) {
        (self.environment.around_release)(&|| self.end_or_unpark(region));
    }
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    fn end_or_unpark(&self, region: &Region<R::Key>) {
        let id = self.id_at(core::ptr::from_ref(region).addr()) as u32;
        let Ok(mut metadata) = self.metadata() else { return };
        // The id may have been reused since the lease ended, so everything is checked afresh.
        let is_retired =
            matches!(metadata.phase(id), Phase::Transient | Phase::Garbage | Phase::Held);
        if is_retired && self.is_idle(&mut metadata, id) {
            // A failed hit's passing mark may be what ends an invalidated one.
            let end =
                if metadata.phase(id) == Phase::Garbage { End::Invalidated } else { End::Unleased };
            // A failure is counted and sent to the host.
            let _ = self.deregister(&mut metadata, id, end);
        } else if metadata.phase(id) == Phase::Parked && region.state() < ONE_LEASE {
            region.lower(PARKED);
            metadata.set_phase(id, Phase::Cached);
        }
    }
}
