//! How a monitor tells any number of caches that pages were released, without waiting for them.

use bytemuck::Zeroable;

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
#[derive(Debug, Default, Zeroable)]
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
#[derive(Debug, Zeroable)]
#[zeroable(bound = "")]
pub struct Journal<E = [Entry]>
where
    E: ?Sized,
{
    /// It moves whenever a cache has to look: after an event is written, and before a fetch.
    head: AtomicUsize,
    /// The next ticket.
    tickets: AtomicUsize,
    /// How many writers found their entry busy and gave up.
    losses: AtomicUsize,
    /// Calls of `record_with` that have not returned.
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
        Self { head: zero(), tickets: zero(), losses: zero(), fetching: zero(), entries }
    }
}

/// How far one cache has read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    ticket: usize,
    losses: usize,
}

pub(crate) enum Next {
    Event(Option<Event>),
    /// The writer has not finished.
    NotYet,
    /// Events were lost. The cursor has skipped them all.
    Overflow,
}

/// Records its event when it is dropped, so that no cache waits for a fetch that has panicked.
struct Fetching<'j> {
    journal: &'j Journal,
    event: Option<Event>,
}

impl Drop for Fetching<'_> {
    fn drop(&mut self) {
        self.event.inspect(|&event| self.journal.record(event));
        // Release: all that the fetch did comes before the count drops.
        self.journal.fetching.fetch_sub(1, Release);
    }
}

impl Journal {
    /// Adds `event`. Every pin that begins afterwards applies it first.
    pub fn record(&self, event: Event) {
        // Relaxed: moving the head publishes the ticket.
        self.write(self.tickets.fetch_add(1, Relaxed), event);
        self.move_head();
    }

    /// Adds the event that `fetch` returns, if any. Pins wait from before `fetch` is called until
    /// it returns, for a monitor whose very reading of an event lets the releasing thread go on.
    pub fn record_with(&self, fetch: impl FnOnce() -> Option<Event>) {
        // Relaxed: moving the head publishes it.
        self.fetching.fetch_add(1, Relaxed);
        self.move_head();
        let mut fetching = Fetching { journal: self, event: Some(Event::Suspected(Span::ALL)) };
        fetching.event = fetch();
    }

    fn move_head(&self) {
        // AcqRel: it follows what the caller did before, and precedes what it does next.
        self.head.fetch_add(1, AcqRel);
    }

    fn write(&self, ticket: usize, event: Event) {
        let (kind, span) = match event {
            Event::Released(span) => (1, span),
            Event::Suspected(span) => (2, span),
            Event::Forked => (3, Span::ALL),
            Event::Mapped(span) => (4, span),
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
            // Release: whoever sees the loss sees the tickets past its own.
            None => _ = self.losses.fetch_add(1, Release),
        }
    }

    #[inline]
    pub(crate) fn head(&self) -> usize {
        // Relaxed: a release that concerns the caller happened before its call, and so did the
        // move. The entries have their own ordering.
        self.head.load(Relaxed)
    }

    #[cfg(not(loom))]
    pub(crate) fn head_word(&self) -> &AtomicUsize {
        &self.head
    }

    /// The head, once every fetch that had moved it is over. Its events all lie before a later `end`.
    pub(crate) fn settled_head(&self, pause: impl Fn(u32)) -> usize {
        // Acquire: the count and the tickets are at least as new as the head.
        let (head, mut round) = (self.head.load(Acquire), 0_u32);
        // Acquire: pairs with the end of each fetch.
        while self.fetching.load(Acquire) != 0 {
            pause(round);
            round = round.saturating_add(1);
        }
        head
    }

    /// A cursor after everything so far.
    #[inline]
    pub(crate) fn end(&self) -> Cursor {
        // Acquire, and before the tickets: each loss that is counted lies behind the cursor.
        let losses = self.losses.load(Acquire);
        Cursor { ticket: self.tickets.load(Relaxed), losses }
    }

    /// Whether `cursor` has yet to reach `goal`, which was the end at some time.
    #[inline]
    pub(crate) fn is_short_of(&self, cursor: Cursor, goal: Cursor) -> bool {
        // A cursor that seems to be ahead of the journal is behind by over half of all tickets.
        cursor.ticket != goal.ticket
            && (is_before(cursor.ticket, goal.ticket)
                || is_before(self.end().ticket, cursor.ticket))
    }

    /// Reads the event at `cursor`, which is behind the end.
    pub(crate) fn next(&self, cursor: &mut Cursor) -> Next {
        let end = self.end();
        let intact = end.losses == cursor.losses
            && end.ticket.wrapping_sub(cursor.ticket) <= self.entries.len();
        if let Some(entry) = self.entry(cursor.ticket).filter(|_| intact) {
            let written = cursor.ticket.wrapping_add(1).wrapping_mul(2);
            // The reading side of the sequence lock in `write`.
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
        *cursor = self.end();
        Next::Overflow
    }

    fn entry(&self, ticket: usize) -> Option<&Entry> {
        self.entries.get(ticket.checked_rem(self.entries.len())?)
    }
}

/// Compares counters that wrap.
fn is_before(a: usize, b: usize) -> bool {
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
        for counter in [&journal.head, &journal.tickets] {
            counter.fetch_add(usize::MAX / 2 + 10, Relaxed);
        }
        assert_ne!(key(), old);
    }
}
