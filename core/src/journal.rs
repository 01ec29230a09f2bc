//! How a monitor tells any number of caches that pages were released, without waiting for them.

use crate::Span;
use crate::sync::{AcqRel, Acquire, AtomicUsize, Relaxed, Release, fence};

/// What happened to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// These pages are being released or replaced.
    Released(Span),
    /// Private, anonymous pages were just put here, so any earlier ones are gone.
    Mapped(Span),
    /// These pages may have been released. Regions that the caller vouches for are spared.
    Suspected(Span),
    /// The process forked. See [`Config::fork_invalidates`](crate::cache::Config).
    Forked,
}

/// Room for one [`Event`].
#[derive(Debug, Default)]
pub struct Entry {
    /// `2t + 1` while ticket `t` is being written, and `2t + 2` once it has been.
    stamp: AtomicUsize,
    kind: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
}

/// A ring of the latest events, which every attached cache reads before its next hit.
///
/// Recording takes no lock, allocates nothing and never waits, so it is safe inside an allocator
/// or an interrupt handler. A cache that falls more than a ring behind drops every region that its
/// caller does not vouch for. A zeroed journal is an empty one.
///
/// ```
/// use pindown_core::Span;
/// use pindown_core::journal::{Entry, Event, Journal};
///
/// static RING: Journal<[Entry; 64]> = Journal::new();
/// let journal: &Journal = &RING;
/// journal.record(Event::Released(Span::new(0x4000, 4096).unwrap()));
/// ```
#[derive(Debug)]
pub struct Journal<E: ?Sized = [Entry]> {
    /// The next ticket.
    head: AtomicUsize,
    /// How many writers found their entry busy and gave up.
    losses: AtomicUsize,
    /// Writers that may hold a ticket whose event is yet to happen.
    fetching: AtomicUsize,
    entries: E,
}

impl<const N: usize> Journal<[Entry; N]> {
    /// An empty journal of `N` entries.
    #[expect(clippy::new_without_default, reason = "a journal is made for a `static`")]
    pub const fn new() -> Self {
        const fn zero() -> AtomicUsize {
            AtomicUsize::new(0)
        }
        let entries =
            [const { Entry { stamp: zero(), kind: zero(), start: zero(), end: zero() } }; N];
        Self { head: zero(), losses: zero(), fetching: zero(), entries }
    }
}

/// How far one cache has read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    pub(crate) ticket: usize,
    losses: usize,
}

pub(crate) enum Next {
    Event(Option<Event>),
    /// The writer has not finished.
    NotYet,
    /// Events were lost. The cursor has skipped them all.
    Overflow,
}

/// Writes its event when it is dropped, so that no cache waits for a fetch that has panicked.
struct Fetching<'j> {
    journal: &'j Journal,
    ticket: usize,
    event: Option<Event>,
}

impl Drop for Fetching<'_> {
    fn drop(&mut self) {
        self.journal.write(self.ticket, self.event);
        // Release: the event comes before the count drops.
        self.journal.fetching.fetch_sub(1, Release);
    }
}

impl Journal {
    /// Adds `event`. Every pin that begins afterwards applies it first.
    pub fn record(&self, event: Event) {
        self.write(self.take_ticket(), Some(event));
    }

    /// Adds the event that `fetch` returns. Pins wait from before `fetch` is called until it
    /// returns, for a monitor whose very reading of an event lets the releasing thread go on.
    pub fn record_with(&self, fetch: impl FnOnce() -> Option<Event>) {
        // Relaxed: taking the ticket publishes it.
        self.fetching.fetch_add(1, Relaxed);
        let event = Some(Event::Suspected(Span::ALL));
        let mut fetching = Fetching { journal: self, ticket: self.take_ticket(), event };
        fetching.event = fetch();
    }

    fn take_ticket(&self) -> usize {
        // AcqRel: the ticket is visible before anything that the caller does next.
        self.head.fetch_add(1, AcqRel)
    }

    fn write(&self, ticket: usize, event: Option<Event>) {
        let (kind, span) = match event {
            None => (0, Span::ALL),
            Some(Event::Released(span)) => (1, span),
            Some(Event::Suspected(span)) => (2, span),
            Some(Event::Forked) => (3, Span::ALL),
            Some(Event::Mapped(span)) => (4, span),
        };
        let writing = ticket.wrapping_mul(2) | 1;
        let claim = |old: usize| (old & 1 == 0 && is_before(old, writing)).then_some(writing);
        // Acquire: the previous writer's fields are not written after ours.
        match self.entry(ticket).filter(|e| e.stamp.fetch_update(Acquire, Relaxed, claim).is_ok()) {
            Some(entry) => {
                // A sequence lock: whoever reads one of these relaxed stores also sees the odd
                // stamp, and whoever sees the even one sees them all.
                fence(Release);
                entry.kind.store(kind, Relaxed);
                entry.start.store(span.start(), Relaxed);
                entry.end.store(span.end(), Relaxed);
                entry.stamp.store(writing.wrapping_add(1), Release);
            }
            // Release: whoever sees the loss sees a head past its ticket.
            None => _ = self.losses.fetch_add(1, Release),
        }
    }

    /// The last event, unless it is still being written.
    #[doc(hidden)]
    pub fn latest(&self) -> Option<Event> {
        let mut cursor = self.end();
        cursor.ticket = cursor.ticket.wrapping_sub(1);
        match self.next(&mut cursor) {
            Next::Event(event) => event,
            Next::NotYet | Next::Overflow => None,
        }
    }

    #[inline]
    pub(crate) fn head(&self) -> usize {
        // Relaxed: a release that concerns the caller happened before its call, and so did the
        // ticket. The entries have their own ordering.
        self.head.load(Relaxed)
    }

    /// A cursor after everything so far, unless that would skip an event that is yet to happen.
    pub(crate) fn skip_all(&self) -> Option<Cursor> {
        let end = self.end();
        // Acquire, twice: the count is at least as new as the head, and the fetches are over.
        fence(Acquire);
        (self.fetching.load(Acquire) == 0).then_some(end)
    }

    fn end(&self) -> Cursor {
        // Acquire, and before the head: each loss that is counted lies behind the cursor.
        let losses = self.losses.load(Acquire);
        Cursor { ticket: self.head(), losses }
    }

    /// Reads the event at `cursor`, which is behind the head.
    pub(crate) fn next(&self, cursor: &mut Cursor) -> Next {
        let end = self.end();
        let intact = end.losses == cursor.losses
            && end.ticket.wrapping_sub(cursor.ticket) <= self.entries.len();
        if let Some(entry) = self.entry(cursor.ticket).filter(|_| intact) {
            let written = cursor.ticket.wrapping_add(1).wrapping_mul(2);
            // The reading side of the sequence lock in `record_with`.
            let stamp = entry.stamp.load(Acquire);
            let kind = entry.kind.load(Relaxed);
            let span = Span::between(entry.start.load(Relaxed), entry.end.load(Relaxed));
            fence(Acquire);
            if is_before(stamp, written) {
                return Next::NotYet;
            }
            if stamp == written && entry.stamp.load(Relaxed) == written {
                cursor.ticket = cursor.ticket.wrapping_add(1);
                return Next::Event(match kind {
                    1 => span.map(Event::Released),
                    2 => span.map(Event::Suspected),
                    3 => Some(Event::Forked),
                    4 => span.map(Event::Mapped),
                    _ => None,
                });
            }
        }
        let Some(end) = self.skip_all() else { return Next::NotYet };
        *cursor = end;
        Next::Overflow
    }

    fn entry(&self, ticket: usize) -> Option<&Entry> {
        self.entries.get(ticket.checked_rem(self.entries.len())?)
    }
}

/// Compares counters that wrap.
pub(crate) fn is_before(a: usize, b: usize) -> bool {
    (a.wrapping_sub(b) as isize) < 0
}

#[cfg(all(test, not(loom)))]
#[expect(clippy::unwrap_used, reason = "a test")]
mod tests {
    use super::{Entry, Journal, Relaxed};
    use crate::cache::{Cache, Config, Environment, Reader};
    use crate::{Access, PageSize, Storage, sim};

    #[test]
    fn a_cache_that_is_behind_by_half_of_all_tickets_is_emptied() {
        let journal = Journal::<[Entry; 4]>::new();
        let device = sim::Device::<4, 4>::new(0x1000, PageSize::KIB_4);
        let (mut environment, mut bytes) =
            (Environment::BARE, [const { core::mem::MaybeUninit::uninit() }; 8192]);
        environment.journal = &journal;
        let config = Config::new(PageSize::KIB_4, 4, 1 << 20);
        let cache: Cache<_> =
            Cache::new(&device, config, environment, Storage::new(&mut bytes)).unwrap();
        let key = || cache.pin(Reader::SHARED, 0x1000, 1, Access::empty()).unwrap().key();
        let old = key();
        journal.head.fetch_add(usize::MAX / 2 + 10, Relaxed);
        assert_ne!(key(), old);
    }
}
