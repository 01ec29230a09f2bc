//! What the monitors know of a process's memory: where it came from, and what is watched.
//!
//! Memory is of *known origin* if the hooks saw it being mapped. Such memory needs no system call
//! on a hit, since the hooks will see it go, or else see its address being mapped again.
//!
//! Hooks run inside `malloc` and signal handlers, so they cannot count on getting the lock. One
//! that does not get it notes its range in a small journal, and the next holder marks that range
//! as one to ask the kernel about. So no hook has to wait, and nothing depends on how long it has.

mod ranges;
mod record;

pub use record::{Kind, Record, System};

use core::ops::DerefMut;

use crate::base::lock::{Mutex, MutexGuard};
use crate::journal::{Cursor, Entry, Event, Journal, Next};
use crate::{Lock, Span, Storage};

/// Enough for what other threads do while a collector has stopped the lock's holder.
type Missed = Journal<[Entry; 4096]>;

/// A [`Record`] that threads share. It only ever tries its lock.
pub struct AddressSpace<'s, S, L: Lock> {
    /// With how much of `missed` it has taken in.
    record: Mutex<L, (Record<'s, S>, Cursor)>,
    missed: &'s Journal,
    /// The caches'.
    journal: &'s Journal,
}

impl<'s, S: System, L: Lock> AddressSpace<'s, S, L> {
    /// The size of the [`Storage`] for `capacity` separate ranges of each sort.
    pub const fn storage_bytes(capacity: usize) -> usize {
        Record::<S>::storage_bytes(capacity).saturating_add(Storage::bytes_for::<Missed>(1))
    }

    /// A record that knows nothing, unless `storage` is too small.
    pub fn new(
        system: S,
        journal: &'s Journal,
        capacity: usize,
        mut storage: Storage<'s>,
    ) -> Option<Self> {
        let record = Record::new(system, capacity, &mut storage)?;
        let record = Mutex::new((record, Cursor::default()));
        Some(Self { record, missed: storage.take::<Missed>(1)?.first()?, journal })
    }

    /// The record, with every change that was complete before this call in it.
    #[inline]
    pub fn lock(&self) -> Option<impl DerefMut<Target = Record<'s, S>>> {
        let (mut guard, missed) = (self.record.try_lock()?, self.missed);
        let ((record, cursor), goal) = (&mut *guard, missed.end());
        while missed.is_short_of(*cursor, goal) {
            match missed.next(cursor) {
                Next::Event(Some(Event::Suspected(span))) => record.lose_track(span),
                // Its writer may be the code that the caller has interrupted.
                Next::NotYet => return None,
                _ => record.lose_track(Span::ALL),
            }
        }
        Some(MutexGuard::map(guard, |(record, _)| record))
    }

    /// Runs `change` on the record. If that cannot be had, the caches get `event` instead, and
    /// the kind of its pages is forgotten.
    #[inline]
    pub fn change<T>(
        &self,
        event: Event,
        change: impl FnOnce(&mut Record<'s, S>) -> T,
    ) -> Option<T> {
        let outcome = self.lock().map(|mut record| change(&mut record));
        if outcome.is_none() {
            self.miss(event);
        }
        outcome
    }

    /// Reports `event` without the lock, and has the kind of its pages forgotten.
    #[cold]
    pub fn miss(&self, event: Event) {
        let (Event::Released(span) | Event::Mapped(span) | Event::Suspected(span)) = event else {
            return;
        };
        // First, so that a region that comes too late for the event finds its pages in doubt.
        self.missed.record(Event::Suspected(span));
        self.journal.record(event);
    }
}

impl<S, L: Lock> core::fmt::Debug for AddressSpace<'_, S, L> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("AddressSpace").finish_non_exhaustive()
    }
}
