//! Taking regions out of use, on the caller's word or a monitor's.

use super::books::{Authority, Books, List, Phase};
use super::region::ONE_LEASE;
use super::retire::PATIENCE;
use super::{Cache, Error, Guard};
use crate::journal::Event;
use crate::{Lock, Registrar, Span};

/// How many pauses to give a mark to prove itself the passing one of a failed hit.
const GRACE: u32 = 32;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Reports that `span` is about to be released, so that no region touching it is used again.
    ///
    /// Leases keep their keys, and a registration in flight is not cached. It only marks: the
    /// next miss, a last release or [`collect`](Self::collect) deregisters. So an allocator or a
    /// registrar may call it.
    pub fn invalidate(&self, span: Span) {
        if let Ok(mut books) = self.books() {
            self.apply(&mut books, Event::Released(span));
        }
    }

    /// Applies `event` now, which spares the journal and the hits on other regions. It never
    /// waits: on `false`, record the event in the journal.
    #[doc(hidden)]
    pub fn try_apply(&self, event: Event) -> bool {
        let Some(mut books) = self.written.books.try_lock() else { return false };
        // So that an idle cache does not overflow with what a busy one has sent to the journal.
        self.drain(&mut books, self.environment.journal.end());
        self.apply(&mut books, event);
        true
    }

    /// Whether a region that relies on a monitor touches `span`. `None` if the cache is busy.
    #[doc(hidden)]
    pub fn try_has_regions(&self, span: Span) -> Option<bool> {
        let books = self.written.books.try_lock()?;
        let is_monitored = |(id, _)| books.phase(id).yields_to() != Authority::Owner;
        Some(books.tree.overlapping(span).any(is_monitored))
    }

    /// Deregisters what was invalidated and is not leased, and tries again where that failed
    /// before. Returns how many regions went.
    pub fn collect(&self) -> Result<usize, Error> {
        self.collect_within(&mut self.current_books()?, Span::ALL)
    }

    /// Deregisters every region that touches `span`. After `Ok`, none of their keys works.
    pub fn revoke(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::Report)?;
        let books = self.books()?;
        let is_owned = books.tree.overlapping(span).any(|(id, _)| books.phase(id) == Phase::Owned);
        if is_owned { Err(Error::Owned) } else { Ok(()) }
    }

    /// The same, for the owner of memory that [`pin_owned`](Self::pin_owned) registered. Until it
    /// returns `Ok`, keep the memory.
    pub fn revoke_owned(&self, span: Span) -> Result<(), Error> {
        self.revoke_as(span, Authority::Owner)
    }

    fn revoke_as(&self, span: Span, authority: Authority) -> Result<(), Error> {
        let mut books = self.current_books()?;
        self.rule_out(&mut books, span, authority);
        let mut round = 0;
        loop {
            self.collect_within(&mut books, span)?;
            let (mut regions, mut patience) = (0, PATIENCE);
            for id in books.iter(List::Garbage).chain(books.iter(List::Retired)) {
                let region = self.region(id);
                if region.pages().overlaps(span) {
                    regions += 1;
                    patience = patience.min(match books.phase(id) {
                        Phase::Held if region.state() < ONE_LEASE => GRACE,
                        Phase::Held | Phase::Spoiled => 0,
                        _ => PATIENCE,
                    });
                }
            }
            if regions == 0 {
                return Ok(());
            }
            if round >= patience {
                return Err(Error::Leased { regions });
            }
            Guard::unlocked(&mut books, || self.environment.host.pause(round));
            round += 1;
        }
    }

    /// Revokes everything but owned regions.
    pub fn flush(&self) -> Result<(), Error> {
        self.revoke_as(Span::ALL, Authority::Report)
    }

    /// Collects all garbage. Retries and failures count only where they touch `span`.
    fn collect_within(&self, books: &mut Guard<'_, 's, L>, span: Span) -> Result<usize, Error> {
        let is_stuck = |books: &Books<'_>, id| {
            books.phase(id) == Phase::Stuck && self.region(id).pages().overlaps(span)
        };
        // Moving each region to the back visits them all once.
        for _ in 0..books.len(List::Retired) {
            let Some(id) = books.first(List::Retired) else { break };
            let phase = books.phase(id);
            if is_stuck(books, id) {
                self.doom(books, id);
            } else if phase == Phase::Held && self.region(id).state() < ONE_LEASE {
                // It may be held for no better reason than a barrier that failed.
                books.set_phase(id, Phase::Garbage);
            } else {
                books.set_phase(id, phase);
            }
        }
        let (collected, outcome) = self.collect_garbage(books);
        match outcome {
            Err(error) if books.iter(List::Retired).any(|id| is_stuck(books, id)) => Err(error),
            _ => Ok(collected),
        }
    }

    pub(super) fn apply(&self, books: &mut Books<'_>, event: Event) {
        match event {
            Event::Released(span) | Event::Mapped(span) => {
                self.rule_out(books, span, Authority::Report)
            }
            Event::Suspected(span) => self.rule_out(books, span, Authority::Suspicion),
            Event::Forked if self.config.fork_invalidates => {
                self.rule_out(books, Span::ALL, Authority::Report)
            }
            Event::Forked => {}
        }
    }

    fn rule_out(&self, books: &mut Books<'_>, mut rest: Span, authority: Authority) {
        loop {
            let yields = |&(id, _): &(u32, Span)| books.phase(id).yields_to() <= authority;
            let Some((id, span)) = books.tree.overlapping(rest).find(yields) else { return };
            // Spared regions before this one need not be walked past again.
            rest = Span::stored(rest.start().max(span.start()), rest.end());
            if books.phase(id).is_valid() {
                books.statistics.invalidations += 1;
                self.doom(books, id);
            } else {
                books.set_phase(id, Phase::Spoiled);
            }
        }
    }
}
