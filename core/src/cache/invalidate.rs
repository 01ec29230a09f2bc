//! Taking regions out of use, on the caller's word or a monitor's.

use super::metadata::{Authority, CacheMetadata, List, Phase};
use super::region::ONE_LEASE;
use super::retire::MAX_PAUSES;
use super::{Cache, Error, Guard};
use crate::journal::Event;
use crate::{Lock, Registrar, Span};

/// How many pauses to give a mark to prove itself the passing one of a failed hit.
const FAILED_HIT_PAUSES: u32 = 32;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Reports that `span` is about to be released, so that no region touching it is used again.
    ///
    /// Leases keep their keys, and a registration in flight is not cached. It only marks: the
    /// next miss, a last release or [`collect`](Self::collect) deregisters. So an allocator or a
    /// registrar may call it.
    pub fn invalidate(&self, span: Span) {
        if let Ok(mut metadata) = self.metadata() {
            self.rule_out(&mut metadata, span, Authority::Caller);
        }
    }

    /// Applies `event` now, which spares the journal and the hits on other regions. It never
    /// waits: on `false`, record the event in the journal.
    #[cfg(feature = "unstable")]
    pub(crate) fn try_apply(&self, event: Event) -> bool {
        let Some(mut metadata) = self.written.metadata.try_lock() else { return false };
        // So that an idle cache does not overflow with what a busy one has sent to the journal.
        self.drain(&mut metadata, self.environment.journal.end());
        self.apply(&mut metadata, event);
        true
    }

    #[cfg(feature = "unstable")]
    pub(super) fn try_has_regions(&self, span: Span) -> Option<bool> {
        let metadata = self.written.metadata.try_lock()?;
        let is_monitored = |(id, _)| metadata.yields_to(id) <= Authority::Report;
        Some(metadata.tree.overlapping(span).any(is_monitored))
    }

    /// Deregisters what was invalidated and is not leased, and tries again where that failed
    /// before. It also finds the regions of freed device memory. Returns how many regions went.
    pub fn collect(&self) -> Result<usize, Error> {
        self.review_all()?;
        self.collect_within(&mut self.current_metadata()?, Span::ALL)
    }

    /// Deregisters every region that touches `span`. After `Ok`, none of their keys works.
    pub fn revoke(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::Caller)?;
        let metadata = self.metadata()?;
        let is_owned =
            metadata.tree.overlapping(span).any(|(id, _)| metadata.phase(id) == Phase::Owned);
        if is_owned { Err(Error::Owned) } else { Ok(()) }
    }

    /// Deregisters every region that touches `span`, even those that [`pin_owned`](Self::pin_owned)
    /// made.
    ///
    /// Only their owner may call it. Until it returns `Ok`, keep the memory.
    pub fn revoke_owned(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::Owner)
    }

    fn revoke_as(&self, span: Span, authority: Authority) -> Result<(), Error> {
        let mut metadata = self.current_metadata()?;
        self.rule_out(&mut metadata, span, authority);
        let mut round = 0;
        loop {
            self.collect_within(&mut metadata, span)?;
            let (mut regions, mut max_pauses) = (0, MAX_PAUSES);
            for id in metadata.iter(List::Garbage).chain(metadata.iter(List::Detached)) {
                let region = self.region(id);
                if region.pages().overlaps(span) {
                    regions += 1;
                    max_pauses = max_pauses.min(match metadata.phase(id) {
                        Phase::Held if region.state() < ONE_LEASE => FAILED_HIT_PAUSES,
                        Phase::Held | Phase::SingleUse => 0,
                        _ => MAX_PAUSES,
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

    /// Revokes everything but owned regions.
    pub fn flush(&self) -> Result<(), Error> {
        self.revoke_as(Span::ALL, Authority::Caller)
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

    pub(super) fn apply(&self, metadata: &mut CacheMetadata<'_>, event: Event) {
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
        loop {
            let yields = |&(id, _): &(u32, Span)| metadata.yields_to(id) <= authority;
            let Some((id, span)) = metadata.tree.overlapping(rest).find(yields) else { return };
            // Spared regions before this one need not be walked past again.
            rest = Span::stored(rest.start().max(span.start()), rest.end());
            if metadata.phase(id).is_valid() {
                metadata.statistics.invalidations += 1;
                self.retire(metadata, id);
            } else {
                metadata.set_phase(id, Phase::SingleUse);
            }
        }
    }
}
