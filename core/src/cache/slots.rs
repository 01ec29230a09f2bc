//! The slots in which hits mark the regions that they lease.
//!
//! Each reader takes its slots in turn from a ring. When it comes to one that is still held, it makes
//! a new ring of those that are free, and adds chunks until these are at least half. So a hit costs the
//! same however many leases are in flight, whichever thread releases them, and in whatever order.
//!
//! Whoever looks for a region's leases reads every chunk that a ring has. If those are mostly empty, it
//! asks the readers to give them back, which each does at its next pin.
#![allow(unsafe_code, reason = "the hit skips a bounds check")]

use core::iter::successors;
use core::ops::RangeInclusive;

use bytemuck::Zeroable;

use super::metadata::NONE;
use super::{Config, Reader};
use crate::Storage;
use crate::sync::{Acquire, AtomicU32, AtomicUsize, Relaxed, Release};

/// The slots that a reader gets at a time. With one, the models of weak memory reuse it at once.
const CHUNK: usize = if cfg!(all(test, loom)) { 1 } else { 16 };
/// How many spare chunks may lie empty. With none, the models of weak memory give each back.
const TOLERATED: usize = if cfg!(all(test, loom)) { 0 } else { 64 };
/// How many chunks one word of the bitmap stands for.
const BITS: usize = usize::BITS as usize;
/// The mark of a slot that holds no region, and only lends its generation to a counted lease.
pub(super) const TICKET: u32 = u32::MAX;
/// From the first slot to the last.
pub(super) const EVERY_SLOT: [u32; 2] = [0, u32::MAX];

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

/// One reader's. Relaxed throughout: only that reader writes it, except that `trim` zeroes the cursor
/// and the rest, which may get lost. Slot 0 is never free, so the reader then starts afresh.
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
    /// A bit for each chunk that a ring has, and how many words have ever had one. Loads are relaxed: both
    /// rise before a mark, so whoever has to see the mark sees them.
    taken: &'s [AtomicUsize],
    words: AtomicUsize,
}

impl<'s> Slots<'s> {
    /// One for slot 0, the first of each ring, and the spare ones.
    const fn chunks(config: &Config) -> usize {
        config.max_readers.saturating_add(2 + config.spare_slots / CHUNK)
    }

    pub(super) const fn storage_bytes(config: &Config) -> usize {
        Storage::bytes_for::<Ring>(config.max_readers.saturating_add(1))
            .saturating_add(Storage::bytes_for::<Slot>(Self::chunks(config).saturating_mul(CHUNK)))
            .saturating_add(Storage::bytes_for::<AtomicUsize>(Self::chunks(config).div_ceil(BITS)))
    }

    pub(super) fn new(config: &Config, storage: &mut Storage<'s>) -> Option<Self> {
        // The rings come first, so that the chunks are aligned as they are.
        let (shared, rings) = storage.take(config.max_readers.checked_add(1)?)?.split_last()?;
        let all: &[Slot] = storage.take(Self::chunks(config).checked_mul(CHUNK)?)?;
        let taken = storage.take(Self::chunks(config).div_ceil(BITS))?;
        all.first()?.mark(TICKET);
        Some(Self { rings, all, shared, taken, words: AtomicUsize::new(0) })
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
        if ring.cursor.load(Relaxed) == 0 {
            self.shrink(ring);
        }
        let (mut first, mut last, mut free, mut total) = (0, None, 0, 0);
        let (mut older, mut searched) = (ring.newest.load(Relaxed) as usize, 0);
        loop {
            let start = match older {
                0 if free != 0 && 2 * free >= total => break,
                0 => self.grow(ring, &mut searched),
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
        ring.cursor.store(first, Relaxed);
        last?.next.store(first, Relaxed);
        self.all.get(first as usize)
    }

    /// The number of the first spare chunk.
    fn spare(&self) -> usize {
        self.rings.len() + 2
    }

    /// Gives `ring` its first chunk, or else a spare one from `searched` on. Returns where that starts.
    fn grow(&self, ring: &Ring, searched: &mut usize) -> Option<usize> {
        let (older, number) = (ring.newest.load(Relaxed), self.rings.element_offset(ring));
        let chunks = self.all.len() / CHUNK;
        // The last quarter is the shared ring's, so that no reader can keep a raw lease from another.
        let end = chunks - number.map_or(0, |_| (chunks - self.spare()) / 4);
        let mut chunk = match older {
            0 => 1 + number.unwrap_or(self.rings.len()),
            _ => self.spare().max(*searched),
        };
        loop {
            let (word, bit) = (self.taken.get(chunk / BITS).filter(|_| chunk < end)?, chunk % BITS);
            match (word.load(Relaxed) >> bit).trailing_ones() {
                // Acquire: pairs with `shrink`.
                0 if word.fetch_or(1 << bit, Acquire) >> bit & 1 == 0 => break,
                taken => chunk += taken as usize,
            }
        }
        *searched = chunk;
        self.words.fetch_max(chunk / BITS + 1, Relaxed);
        self.all.get(chunk * CHUNK)?.older.store(older, Relaxed);
        ring.newest.store((chunk * CHUNK) as u32, Relaxed);
        Some(chunk * CHUNK)
    }

    /// Gives back the spare chunks of `ring` that are free.
    fn shrink(&self, ring: &Ring) {
        let mut link = &ring.newest;
        while let chunk = link.load(Relaxed) as usize / CHUNK
            && chunk >= self.spare()
        {
            let slots = &self.all[chunk * CHUNK..][..CHUNK];
            if slots.iter().all(|slot| slot.id() == NONE) {
                link.store(slots[0].older.load(Relaxed), Relaxed);
                // Release: this ring's use of the chunk comes before the next one's.
                self.taken[chunk / BITS].fetch_and(!(1 << (chunk % BITS)), Release);
            } else {
                link = &slots[0].older;
            }
        }
    }

    /// Has the rings shrink, if they have far more slots than the `held` ones.
    pub(super) fn trim(&self, held: usize) {
        if self.chunks_in(self.spare()..=usize::MAX).nth(held + TOLERATED).is_some() {
            let has_grown = |it: &&Ring| it.newest.load(Relaxed) as usize >= self.spare() * CHUNK;
            for ring in self.used_rings().filter(has_grown) {
                ring.rest.store(0, Relaxed);
                ring.cursor.store(0, Relaxed);
            }
        }
    }

    /// Those of `chunks` that some ring has.
    fn chunks_in(&self, chunks: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
        let end = self.words.load(Relaxed).min(chunks.end() / BITS + 1);
        let in_word = |word: usize| {
            let rest = successors(Some(self.taken[word].load(Relaxed)), |it| {
                Some(it & it.checked_sub(1)?)
            });
            rest.take_while(|&it| it != 0).map(move |it| word * BITS + it.trailing_zeros() as usize)
        };
        (chunks.start() / BITS..end).flat_map(in_word).filter(move |chunk| chunks.contains(chunk))
    }

    fn used_rings(&self) -> impl Iterator<Item = &Ring> {
        let firsts = self.chunks_in(1..=self.spare() - 1);
        firsts.map(|chunk| self.rings.get(chunk - 1).unwrap_or(self.shared))
    }

    /// Each slot that marks a region, with that region's id, in the chunks from slot `first` to `last`.
    pub(super) fn held(&self, [first, last]: [u32; 2]) -> impl Iterator<Item = (u32, u32)> {
        let chunks = self.chunks_in(first as usize / CHUNK..=last as usize / CHUNK);
        let slots =
            chunks.flat_map(|it| ((it * CHUNK) as u32..).zip(&self.all[it * CHUNK..][..CHUNK]));
        slots.map(|(index, slot)| (index, slot.id())).filter(|&(_, id)| id != NONE && id != TICKET)
    }

    /// Whether the slot at `index` marks `id`.
    pub(super) fn holds(&self, index: u32, id: u32) -> bool {
        self.all.get(index as usize).is_some_and(|slot| slot.id() == id)
    }

    pub(super) fn hits(&self) -> u64 {
        self.used_rings().map(|ring| ring.hits.load(Relaxed) as u64).sum()
    }
}
