//! Taking regions out of use, on the caller's word or a monitor's.
//!
//! Every key passes one gate, which is open while nothing that a monitor knows is left unapplied. A
//! hit that finds it closed goes to the lock, and taking the lock opens it again.

use super::environment::HAS_CHECKS;
use super::metadata::{Authority, CacheMetadata, List, Phase};
use super::region::{CHECKED, CLOSED, ONE_LEASE, UNTOUCHED};
use super::{Cache, Error, Guard, Lease};
use crate::journal::{Cursor, Event, Next};
use crate::sync::{Acquire, AtomicUsize, Relaxed, Release};
use crate::{Lock, Registrar, Span};

/// How many pauses to give a mark to prove itself the passing one of a failed hit.
const FAILED_HIT_PAUSES: u32 = 32;

/// What the cache has caught up with.
#[repr(C)]
pub(super) struct Gate {
    /// The journal's head when it was last drained.
    pub(super) drained: AtomicUsize,
    /// What the canary read as when the monitor was last reviewed.
    pub(super) reviewed: AtomicUsize,
}

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Whether the monitor is unchanged, and every event in the journal has been applied.
    #[inline(always)]
    pub(super) fn is_gate_open(&self) -> bool {
        // Acquire: the regions that the drain closed are seen closed.
        self.is_reviewed() && self.gate.drained.load(Acquire) == self.environment.journal.head()
    }

    #[inline(always)]
    fn is_reviewed(&self) -> bool {
        // Acquire: the events of the review are seen. Relaxed: the canary guards no memory.
        self.gate.reviewed.load(Acquire) == self.canary.load(Relaxed)
    }

    /// Takes the lock, with every event that was recorded before the call applied.
    #[inline(always)]
    pub(super) fn current_metadata(&self) -> Result<Guard<'_, 's, L>, Error> {
        if self.is_gate_open() { self.metadata() } else { self.open_gate() }
    }

    #[inline(never)]
    fn open_gate(&self) -> Result<Guard<'_, 's, L>, Error> {
        let (journal, host) = (self.environment.journal, self.environment.host);
        if host.is_inherited() {
            return Err(Error::Inherited);
        }
        if !self.is_reviewed() {
            // Relaxed: a change after this load leaves the gate closed.
            let seen = self.canary.load(Relaxed);
            self.environment.monitor.review();
            // Release: pairs with `is_reviewed`.
            self.gate.reviewed.store(seen, Release);
        }
        let head = journal.settled_head(|round| host.pause(round));
        // Between the two: a doubt that this misses moves the head, and one that is over has its events in.
        let is_settled = self.is_settled();
        let (goal, mut metadata, mut round) = (journal.end(), self.metadata()?, 0_u32);
        while !self.drain(&mut metadata, goal) {
            Guard::unlocked(&mut metadata, || host.pause(round));
            round = round.saturating_add(1);
        }
        if is_settled && (metadata.len(List::Garbage) == 0 || host.has_collector()) {
            // Release: pairs with `is_gate_open`.
            self.gate.drained.store(head, Release);
        }
        Ok(metadata)
    }

    fn is_settled(&self) -> bool {
        self.environment.classifier().is_none_or(|classifier| classifier.is_settled())
    }

    /// Does what a closed gate asks of a pin. Returns whether the regions that rely on the monitor must
    /// not be used, even once it has been reviewed.
    #[cold]
    pub(super) fn tend_gate(&self) -> bool {
        let host = self.environment.host;
        if !host.has_collector() {
            self.collect_invalidated();
            host.before_registering();
        }
        !host.is_inherited() && !self.is_settled() && {
            self.environment.monitor.review();
            !self.is_settled()
        }
    }

    /// Applies the journal up to `goal`. On `false`, it has stopped at an unfinished event.
    #[inline]
    fn drain(&self, metadata: &mut CacheMetadata<'_>, goal: Cursor) -> bool {
        let journal = self.environment.journal;
        while journal.is_short_of(metadata.cursor, goal) {
            match journal.next(&mut metadata.cursor) {
                Next::Event(Some(event)) => self.apply(metadata, event),
                Next::Event(None) => {}
                Next::NotYet => return false,
                Next::Overflow => {
                    metadata.statistics.overflows += 1;
                    self.apply(metadata, Event::Suspected(Span::ALL));
                    self.apply(metadata, Event::Forked);
                }
            }
        }
        true
    }

    /// Reports that `span` is about to be released, so that no region touching it is used again.
    ///
    /// It only marks, so an allocator or a registrar may call it. The keys work until the next miss,
    /// a last release or [`collect`](Self::collect) deregisters them. If the registrar does not hold on
    /// to pages by itself, keep their frames until [`reclaim`](Self::reclaim) allows otherwise.
    pub fn invalidate(&self, span: Span) {
        if let Ok(mut metadata) = self.metadata() {
            self.rule_out(&mut metadata, span, Authority::Caller);
        }
    }

    /// Deregisters what it can, and returns whether no key reaches the frames that were behind `span`
    /// when it was [invalidated](Self::invalidate). On `false`, a lease or a registration is in
    /// flight, or the registrar has refused: keep the frames, and ask again later.
    ///
    /// The addresses may be used again meanwhile. Valid regions there are neither counted nor ended.
    pub fn reclaim(&self, span: Span) -> bool {
        let Ok(mut metadata) = self.current_metadata() else { return false };
        // A region that fails to go is counted below.
        let _ = self.collect_within(&mut metadata, span);
        let mut invalid = metadata.iter(List::Garbage).chain(metadata.iter(List::Detached));
        !invalid.any(|id| self.region(id).pages().overlaps(span)) && !is_owned(&metadata, span)
    }

    /// Invalidates the idle regions of private memory, which a fork would copy. `false` if the cache is busy.
    #[doc(hidden)]
    pub fn try_shed(&self) -> bool {
        let Some(mut metadata) = self.written.metadata.try_lock() else { return false };
        for clock in [List::Clock, List::Surplus] {
            for _ in 0..metadata.len(clock) {
                let Some(id) = metadata.first(clock) else { break };
                match self.region(id).state() & CHECKED == 0 && !self.is_leased(&metadata, id) {
                    true => self.invalidate_region(&mut metadata, id),
                    false => metadata.set_phase(id, Phase::Cached),
                }
            }
        }
        true
    }

    /// Shows `visit` the pages of each valid region that counts against the budget, under the lock.
    #[doc(hidden)]
    pub fn for_each_pinned(&self, visit: impl FnMut(Span)) {
        let Ok(metadata) = self.metadata() else { return };
        let all = metadata.tree.overlapping(Span::ALL);
        all.filter(|&(id, _)| self.charge(&metadata, id) != 0).map(|it| it.1).for_each(visit);
    }

    /// Whether pages of `span` may have been taken from under an owned region.
    #[doc(hidden)]
    pub fn has_detached(&self, span: Span) -> bool {
        self.current_metadata().is_ok_and(|metadata| {
            metadata.detached_hull.is_some_and(|hull| hull.overlaps(span))
                && metadata.tree.overlapping(span).any(|(id, _)| self.is_detached(&metadata, id))
        })
    }

    pub(super) fn is_detached(&self, metadata: &CacheMetadata<'_>, id: u32) -> bool {
        metadata.phase(id) == Phase::Lasting && self.region(id).state() & CLOSED != 0
    }

    /// Applies `event` now, which spares the journal and the hits on other regions. It never
    /// waits: on `false`, record the event in the journal.
    #[doc(hidden)]
    pub fn try_apply(&self, event: Event) -> bool {
        let Some(mut metadata) = self.written.metadata.try_lock() else { return false };
        // So that an idle cache does not overflow with what a busy one has sent to the journal.
        self.drain(&mut metadata, self.environment.journal.end());
        self.apply(&mut metadata, event);
        true
    }

    /// Whether a region that relies on a monitor touches `span`. If none does, the monitor may stop
    /// watching it. `None` if the cache is busy.
    #[doc(hidden)]
    pub fn try_has_regions(&self, span: Span) -> Option<bool> {
        let mut metadata = self.written.metadata.try_lock()?;
        metadata.doubt(span);
        let is_monitored = |(id, _)| metadata.records[id as usize].yields_to <= Authority::Report;
        Some(metadata.tree.overlapping(span).any(is_monitored))
    }

    /// Deregisters what was invalidated and is not leased, and tries again where that failed
    /// before. It also finds the regions of freed device memory. Returns how many regions went.
    pub fn collect(&self) -> Result<usize, Error> {
        let (hull, mut from) = (self.metadata()?.checked_hull.filter(|_| HAS_CHECKS), Some(0));
        while let Some((hull, start)) = hull.zip(from) {
            from = self.review(hull, start, |_| true)?;
        }
        let mut metadata = self.current_metadata()?;
        self.await_leaving(&mut metadata);
        self.collect_within(&mut metadata, Span::ALL)
    }

    /// Deregisters every region that touches `span`. After `Ok`, none of their keys works.
    pub fn revoke(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::Caller)?;
        if is_owned(&*self.metadata()?, span) { Err(Error::Owned) } else { Ok(()) }
    }

    /// Deregisters every region that touches `span`, even those that [`pin_owned`](Self::pin_owned)
    /// made.
    ///
    /// Only their owner may call it. Until it returns `Ok`, keep the memory.
    pub fn revoke_owned(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::PrivateOwner)
    }

    fn revoke_as(&self, span: Span, authority: Authority) -> Result<(), Error> {
        let mut metadata = self.current_metadata()?;
        self.rule_out(&mut metadata, span, authority);
        let mut round = 0;
        loop {
            self.collect_within(&mut metadata, span)?;
            let (mut regions, mut max_pauses) = (0, u32::MAX);
            for id in metadata.iter(List::Garbage).chain(metadata.iter(List::Detached)) {
                let region = self.region(id);
                if region.pages().overlaps(span) {
                    regions += 1;
                    max_pauses = max_pauses.min(match metadata.phase(id) {
                        Phase::Held if region.state() < ONE_LEASE => FAILED_HIT_PAUSES,
                        Phase::Held | Phase::SingleUse => 0,
                        _ => metadata.patience(),
                    });
                }
            }
            if regions == 0 {
                return Ok(());
            }
            if round >= max_pauses {
                return Err(Error::Leased { regions });
            }
            Guard::unlocked(&mut metadata, || self.environment.host.pause(round));
            round += 1;
        }
    }

    /// Releases `lease`, and ends its region and no other. That is deregistered with its last lease.
    #[doc(hidden)]
    pub fn end(&self, lease: Lease<'_, R::Key>) {
        let id = self.id_at(core::ptr::from_ref(lease.hold.region).addr());
        if let Ok(mut metadata) = self.metadata()
            && metadata.records.get(id).is_some_and(|it| it.phase.is_valid())
        {
            self.retire(&mut metadata, id as u32);
        }
        drop(lease);
    }

    /// Revokes everything but owned regions.
    pub fn flush(&self) -> Result<(), Error> {
        self.revoke_as(Span::ALL, Authority::Flush)
    }

    /// Collects all garbage. Retries and failures count only where they touch `span`.
    fn collect_within(&self, metadata: &mut Guard<'_, 's, L>, span: Span) -> Result<usize, Error> {
        let is_stuck = |metadata: &CacheMetadata<'_>, id| {
            metadata.phase(id) == Phase::Stuck && self.region(id).pages().overlaps(span)
        };
        // Moving each region to the back visits them all once.
        for _ in 0..metadata.len(List::Detached) {
            let Some(id) = metadata.first(List::Detached) else { break };
            let phase = metadata.phase(id);
            if is_stuck(metadata, id) {
                self.retire(metadata, id);
            } else if phase == Phase::Held && self.region(id).state() < ONE_LEASE {
                // It may be held for no better reason than a barrier that failed.
                metadata.set_phase(id, Phase::Garbage);
            } else {
                metadata.set_phase(id, phase);
            }
        }
        let (collected, outcome) = self.collect_garbage(metadata);
        match outcome {
            Err(error) if metadata.iter(List::Detached).any(|id| is_stuck(metadata, id)) => {
                Err(error)
            }
            _ => Ok(collected),
        }
    }

    fn apply(&self, metadata: &mut CacheMetadata<'_>, event: Event) {
        match event {
            Event::Released(span) | Event::Mapped(span) => {
                self.rule_out(metadata, span, Authority::Report)
            }
            Event::Suspected(span) => self.rule_out(metadata, span, Authority::Suspicion),
            Event::Forked if self.config.fork_invalidates => {
                self.rule_out(metadata, Span::ALL, Authority::Report)
            }
            Event::Forked => {}
        }
    }

    fn rule_out(&self, metadata: &mut CacheMetadata<'_>, mut rest: Span, authority: Authority) {
        metadata.doubt(rest);
        // The report of all addresses is a fork's, which owners guard against.
        let released = Some(rest).filter(|_| authority == Authority::Report && rest != Span::ALL);
        loop {
            let yields = |id: u32| metadata.records[id as usize].yields_to <= authority;
            let detaches = |id: u32| {
                metadata.records[id as usize].yields_to == Authority::PrivateOwner
                    && metadata.phase(id) == Phase::Lasting
                    && released.is_some_and(|span| {
                        !self.is_detached(metadata, id)
                            || !metadata.detached_hull.is_some_and(|it| it.covers(span))
                    })
            };
            let found = metadata.tree.overlapping(rest).find(|&(id, _)| yields(id) || detaches(id));
            let Some((id, span)) = found else { return };
            match yields(id) {
                true => self.invalidate_region(metadata, id),
                // Its other blocks keep their keys.
                false => {
                    self.raise(metadata, id, UNTOUCHED | CLOSED);
                    metadata.detached_hull =
                        released.map(|it| it.hull(metadata.detached_hull.unwrap_or(it)));
                }
            }
            // Spared regions before this one need not be walked past again.
            rest = Span::stored(rest.start().max(span.start()), rest.end());
        }
    }

    /// Retires a valid region, or leaves one that is being registered to its first lease.
    pub(super) fn invalidate_region(&self, metadata: &mut CacheMetadata<'_>, id: u32) {
        if metadata.phase(id).is_valid() {
            metadata.statistics.invalidations += 1;
            let earlier = if metadata.len(List::Garbage) == 0 { 0 } else { metadata.garbage_bytes };
            metadata.garbage_bytes = earlier.saturating_add(self.region(id).pages().len());
            self.retire(metadata, id);
            match self.environment.host.has_collector() {
                true => self.environment.host.note_garbage(metadata.garbage_bytes),
                // That closes the gate. Relaxed: the lock orders it against the opening.
                false => _ = self.gate.drained.fetch_sub(1, Relaxed),
            }
        } else if metadata.phase(id) == Phase::Pending {
            metadata.set_phase(id, Phase::SingleUse);
        }
    }
}

fn is_owned(metadata: &CacheMetadata<'_>, span: Span) -> bool {
    let mut regions = metadata.tree.overlapping(span);
    regions.any(|(id, _)| metadata.records[id as usize].yields_to >= Authority::Owner)
}
