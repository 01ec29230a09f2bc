//! The slots in which hits mark the regions that they lease.
//!
//! Each reader takes its slots in turn from a ring. When it comes to one that is still held, it makes
//! a new ring of those that are free, and adds chunks until these are at least half. So a hit costs the
//! same however many leases are in flight, whichever thread releases them, and in whatever order.
#![allow(unsafe_code, reason = "the hit skips a bounds check")]

use bytemuck::Zeroable;

use super::metadata::NONE;
use super::{Config, Reader};
use crate::Storage;
use crate::sync::{Acquire, AtomicU32, AtomicUsize, Relaxed, Release};

/// The slots that a reader gets at a time. With one, the models of weak memory reuse it at once.
const CHUNK: usize = if cfg!(all(test, loom)) { 1 } else { 16 };
/// The mark of a slot that holds no region, and only lends its generation to a counted lease.
pub(super) const TICKET: u32 = u32::MAX;

/// Holds the id of a leased region, or `NONE`. Only its reader fills it, and anyone may free it.
#[derive(Debug, Zeroable)]
#[repr(C)]
pub(super) struct Slot {
    id: AtomicU32,
    /// Counts the raw leases that have ended. Relaxed: it belongs to whoever holds the slot.
    pub(super) generation: AtomicU32,
    /// The next in the ring. Relaxed, like `older`: only the reader uses it.
    next: AtomicU32,
    /// In a chunk's first slot, where the reader's previous chunk starts.
    older: AtomicU32,
}

impl Slot {
    #[inline(always)]
    pub(super) fn id(&self) -> u32 {
        // Acquire: pairs with `mark`.
        self.id.load(Acquire)
    }

    /// Marks a region, or with `NONE` frees the slot.
    #[inline(always)]
    pub(super) fn mark(&self, id: u32) {
        // Release: each holder's use of its key comes before what a later scan leads to.
        self.id.store(id, Release);
    }
}

/// One reader's. Relaxed throughout: only that reader writes it. While it is zeroed it leads to
/// slot 0, which is never free.
#[derive(Zeroable)]
#[repr(C, align(128))]
pub(super) struct Ring {
    hits: AtomicUsize,
    cursor: AtomicU32,
    /// Where its latest chunk starts.
    newest: AtomicU32,
    /// How many more leases go without a slot, after a refill that could add no chunk.
    rest: AtomicUsize,
}

impl Ring {
    /// Goes on past `slot`, which has served a hit.
    #[inline(always)]
    pub(super) fn pass(&self, slot: &Slot) {
        self.cursor.store(slot.next.load(Relaxed), Relaxed);
    }

    /// Returns the count before.
    #[inline(always)]
    pub(super) fn count_hit(&self) -> usize {
        let hits = self.hits.load(Relaxed);
        self.hits.store(hits.wrapping_add(1), Relaxed);
        hits
    }
}

pub(super) struct Slots<'s> {
    pub(super) rings: &'s [Ring],
    pub(super) all: &'s [Slot],
    /// For the raw leases of threads without a ring, under the cache's lock.
    pub(super) shared: &'s Ring,
    /// The chunks that have been given out after the first, and one more than the highest reader that
    /// has any. Relaxed: they rise before a mark, so whoever has to see the mark sees them.
    chunks: AtomicUsize,
    readers: AtomicUsize,
}

impl<'s> Slots<'s> {
    /// A chunk for slot 0, one for each ring, and the spare ones.
    const fn count(config: &Config) -> usize {
        config.max_readers.saturating_add(2 + config.spare_slots / CHUNK).saturating_mul(CHUNK)
    }

    pub(super) const fn storage_bytes(config: &Config) -> usize {
        let rings = Storage::bytes_for::<Ring>(config.max_readers.saturating_add(1));
        rings.saturating_add(Storage::bytes_for::<Slot>(Self::count(config)))
    }

    pub(super) fn new(config: &Config, storage: &mut Storage<'s>) -> Option<Self> {
        // The rings come first, so that the chunks are aligned as they are.
        let (shared, rings) = storage.take(config.max_readers.checked_add(1)?)?.split_last()?;
        let all: &[Slot] = storage.take(Self::count(config))?;
        all.first()?.mark(TICKET);
        Some(Self { rings, all, shared, chunks: AtomicUsize::new(0), readers: AtomicUsize::new(0) })
    }

    #[inline(always)]
    pub(super) fn ring(&self, reader: Reader) -> Option<&'s Ring> {
        self.rings.get(reader.0)
    }

    #[inline(always)]
    pub(super) fn next_if_free(&self, ring: &Ring) -> Option<&'s Slot> {
        // SAFETY: a cursor is 0, or has come from a chunk that `grow` gave out.
        let slot = unsafe { self.all.get_unchecked(ring.cursor.load(Relaxed) as usize) };
        (slot.id() == NONE).then_some(slot)
    }

    /// A free slot of `ring`, unless there is no room for one. With `insists`, it looks whatever that costs.
    #[inline]
    pub(super) fn take(&self, ring: &Ring, insists: bool) -> Option<&'s Slot> {
        self.next_if_free(ring).or_else(|| self.refill(ring, insists)).inspect(|it| ring.pass(it))
    }

    #[cold]
    fn refill(&self, ring: &Ring, insists: bool) -> Option<&'s Slot> {
        if let Some(rest) = ring.rest.load(Relaxed).checked_sub(1).filter(|_| !insists) {
            ring.rest.store(rest, Relaxed);
            return None;
        }
        let (mut first, mut last, mut free, mut total) = (0, None, 0, 0);
        let mut older = ring.newest.load(Relaxed) as usize;
        loop {
            let start = match older {
                0 if free != 0 && 2 * free >= total => break,
                0 => self.grow(ring),
                start => Some(start),
            };
            let Some(chunk) = start.and_then(|start| self.all.get(start..start + CHUNK)) else {
                ring.rest.store(total, Relaxed);
                break;
            };
            for (index, slot) in chunk.iter().enumerate().rev().filter(|(_, it)| it.id() == NONE) {
                slot.next.store(first, Relaxed);
                (first, last, free) = ((start? + index) as u32, last.or(Some(slot)), free + 1);
            }
            older = if older == 0 { 0 } else { chunk[0].older.load(Relaxed) as usize };
            total += CHUNK;
        }
        last?.next.store(first, Relaxed);
        ring.cursor.store(first, Relaxed);
        self.next_if_free(ring)
    }

    /// Gives `ring` another chunk, and returns where that starts. A first one is kept for every ring.
    fn grow(&self, ring: &Ring) -> Option<usize> {
        let older = ring.newest.load(Relaxed);
        let most = self.all.len() / CHUNK - 1 - if older == 0 { 0 } else { self.rings.len() };
        let add = |chunks| (chunks < most).then_some(chunks + 1);
        let start = (self.chunks.fetch_update(Relaxed, Relaxed, add).ok()? + 1) * CHUNK;
        self.all.get(start)?.older.store(older, Relaxed);
        ring.newest.store(start as u32, Relaxed);
        let reader = self.rings.element_offset(ring).map_or(0, |number| number + 1);
        self.readers.fetch_max(reader, Relaxed);
        Some(start)
    }

    /// Each slot that marks a region, with that region's id.
    pub(super) fn held(&self) -> impl Iterator<Item = (u32, u32)> {
        let used = self.all.iter().take((self.chunks.load(Relaxed) + 1) * CHUNK).map(Slot::id);
        (0..).zip(used).skip(CHUNK).filter(|&(_, id)| id != NONE && id != TICKET)
    }

    /// Whether the slot at `index` marks `id`.
    pub(super) fn holds(&self, index: u32, id: u32) -> bool {
        self.all.get(index as usize).is_some_and(|slot| slot.id() == id)
    }

    pub(super) fn hits(&self) -> u64 {
        let used = self.rings.iter().take(self.readers.load(Relaxed));
        used.map(|ring| ring.hits.load(Relaxed) as u64).sum()
    }
}
