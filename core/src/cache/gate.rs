//! The one gate that every key passes: nothing that a monitor knows is left unapplied.
//!
//! A hit that finds it closed goes to the lock, and taking the lock opens it again.

use super::metadata::CacheMetadata;
use super::{Cache, Error, Guard};
use crate::journal::{Cursor, Event, Next};
use crate::sync::{Acquire, AtomicUsize, Relaxed, Release};
use crate::{Lock, Registrar, Span};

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
        let (goal, mut metadata, mut round) = (journal.end(), self.metadata()?, 0_u32);
        while !self.drain(&mut metadata, goal) {
            Guard::unlocked(&mut metadata, || host.pause(round));
            round = round.saturating_add(1);
        }
        // Release: pairs with `is_gate_open`.
        self.gate.drained.store(head, Release);
        Ok(metadata)
    }

    /// Applies the journal up to `goal`. On `false`, it has stopped at an unfinished event.
    #[inline]
    pub(super) fn drain(&self, metadata: &mut CacheMetadata<'_>, goal: Cursor) -> bool {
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
}
