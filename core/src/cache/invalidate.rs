//! Taking regions out of use, on the caller's word or a monitor's.

use super::books::{Books, List, Phase};
use super::region::ONE_LEASE;
use super::retire::PATIENCE;
use super::{Cache, Error, Guard};
use crate::journal::{Event, Next, is_before};
use crate::sync::Release;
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

    /// Deregisters what was invalidated and is not leased, and tries again where that failed
    /// before. Returns how many regions went.
    pub fn collect(&self) -> Result<usize, Error> {
        self.collect_within(&mut self.current_books()?, Span::ALL)
    }

    /// Deregisters every region that touches `span`. After `Ok`, none of their keys works.
    pub fn revoke(&self, span: Span) -> Result<(), Error> {
        let mut books = self.current_books()?;
        self.apply(&mut books, Event::Released(span));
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

    /// Revokes everything.
    pub fn flush(&self) -> Result<(), Error> {
        self.revoke(Span::ALL)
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

    /// Takes the lock, with every event that was recorded before the call applied.
    #[inline(always)]
    pub(super) fn current_books(&self) -> Result<Guard<'_, 's, L>, Error> {
        let mut books = self.books()?;
        if !self.is_drained() {
            self.drain(&mut books);
        }
        Ok(books)
    }

    fn drain(&self, books: &mut Guard<'_, 's, L>) {
        let journal = self.environment.journal;
        let (head, mut round) = (journal.head(), 0_u32);
        while is_before(books.cursor.ticket, head) {
            match journal.next(&mut books.cursor) {
                Next::Event(Some(event)) => self.apply(books, event),
                Next::Event(None) => {}
                Next::NotYet => {
                    Guard::unlocked(books, || self.environment.host.pause(round));
                    round = round.saturating_add(1);
                }
                Next::Overflow => {
                    books.statistics.overflows += 1;
                    self.apply(books, Event::Suspected(Span::ALL));
                    self.apply(books, Event::Forked);
                }
            }
        }
        // Release: a hit that sees this sees the regions closed.
        self.drained.store(books.cursor.ticket, Release);
    }

    fn apply(&self, books: &mut Books<'_>, event: Event) {
        let (mut rest, spares_vouched) = match event {
            Event::Released(span) | Event::Mapped(span) => (span, false),
            Event::Suspected(span) => (span, true),
            Event::Forked if self.config.fork_invalidates => (Span::ALL, false),
            Event::Forked => return,
        };
        loop {
            let is_affected =
                |&(id, _): &(u32, Span)| !(spares_vouched && books.phase(id).is_vouched());
            let Some((id, span)) = books.tree.overlapping(rest).find(is_affected) else { return };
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
