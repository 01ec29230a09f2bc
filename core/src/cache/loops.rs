//! Noticing that a program goes round more buffers than the cache holds.
//!
//! Evicting the oldest region then evicts the one that is needed next, and nothing ever hits. That
//! shows as evicted regions that come back in the order in which they went, each after about the same
//! number of evictions: the *period*. It is enough to remember a sample of them, chosen by address.
//! `evict.rs` then keeps what it has, and lets the loop's surplus take turns in the room that is left.

use crate::Span;

/// How many regions are sampled while the whole cache is evicted once.
const SAMPLES: u64 = 32;
/// A loop has shown once a whole cache's samples have come back on time, since the clock may go wrong
/// for a part of its turn in any program. It is over when this many in a row have not.
const MAX_LATE: u8 = 4;
/// The most regions that one eviction checks for being out of use.
const MAX_STEPS: usize = 4;

pub(super) struct Loops {
    /// A ring of the sampled victims' hashes, or 0, and the counts of evictions and of hits when each went.
    hashes: [u32; 2 * SAMPLES as usize],
    counts: [(u32, u32); 2 * SAMPLES as usize],
    next: usize,
    /// It wraps.
    evictions: u32,
    /// When the region that came back last had gone, and for how long.
    last_time: u32,
    period: u32,
    is_looping: bool,
    /// The evidence so far that `is_looping` is wrong.
    doubt: u8,
    /// How many of the next regions take the place of one that the loop has pushed out.
    vacancies: u8,
    /// The search for unused regions: what it has earned towards its next step, and its steps so far.
    credit: usize,
    steps: usize,
}

/// The hash of a region, if it is in the sample of a cache that holds `len`.
#[inline(always)]
fn sampled(pages: Span, len: usize) -> Option<u32> {
    let hash = ((pages.start() as u64 >> 12).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32 | 1;
    (u64::from(hash) * len as u64 <= SAMPLES << 32).then_some(hash)
}

impl Loops {
    pub(super) const NONE: Self = Self {
        hashes: [0; _],
        counts: [(0, 0); _],
        next: 0,
        evictions: 0,
        last_time: 0,
        period: 0,
        is_looping: false,
        doubt: 0,
        vacancies: 0,
        credit: 0,
        steps: 0,
    };

    #[inline(always)]
    pub(super) fn is_looping(&self) -> bool {
        self.is_looping
    }

    /// Counts an eviction from a cache that holds `len`, and returns the hash to `remember`, if any.
    #[inline(always)]
    pub(super) fn note_eviction(&mut self, pages: Span, len: usize) -> Option<u32> {
        self.evictions = self.evictions.wrapping_add(1);
        sampled(pages, len)
    }

    pub(super) fn remember(&mut self, hash: u32, hits: u64) {
        self.next = (self.next + 1) % self.hashes.len();
        (self.hashes[self.next], self.counts[self.next]) = (hash, (self.evictions, hits as u32));
    }

    /// The hash of a miss that `judge` has to see.
    #[inline(always)]
    pub(super) fn note_miss(&self, pages: Span, len: usize) -> Option<u32> {
        sampled(pages, len).filter(|_| self.evictions != 0)
    }

    /// Weighs whether a sampled miss is that of a loop.
    #[inline(never)]
    pub(super) fn judge(&mut self, hash: u32, len: usize, hits: u64) {
        let is_on_time = self.hashes.iter().position(|&it| it == hash).is_some_and(|index| {
            let (time, hits_before) = self.counts[index];
            let period = self.evictions.wrapping_sub(time).saturating_add(1);
            // A loop of more than twice the cache would gain few hits.
            let is_short = period as usize <= len;
            let is_in_order = time.wrapping_sub(self.last_time).cast_signed() > 0;
            let is_regular =
                period.abs_diff(self.period) <= self.period / 4 + u32::from(self.is_looping());
            // At worst, the hits that came while it was away become misses. About `len` are won.
            let is_safe =
                self.is_looping() || (hits as u32).wrapping_sub(hits_before) as usize <= len;
            (self.hashes[index], self.last_time, self.period) = (0, time, period);
            is_short && is_in_order && is_regular && is_safe
        });
        self.doubt = if is_on_time == self.is_looping { self.doubt / 2 } else { self.doubt + 1 };
        if self.doubt >= if self.is_looping { MAX_LATE } else { SAMPLES as u8 } {
            (self.is_looping, self.doubt) = (!self.is_looping, 0);
            (self.vacancies, self.credit, self.steps) = (0, 0, 0);
        }
    }

    pub(super) fn add_vacancy(&mut self) {
        self.vacancies = (self.vacancies + 1).min(8);
    }

    /// Whether a new region is one of those that take turns.
    #[inline(always)]
    pub(super) fn take_vacancy(&mut self) -> bool {
        self.vacancies.checked_sub(1).map(|rest| self.vacancies = rest).is_some()
    }

    /// How many of the `len` regions that stay one eviction checks, and whether each has been checked
    /// before. The pace leaves two rounds of the loop between two checks of a region.
    pub(super) fn pace(&mut self, len: usize) -> (usize, bool) {
        let (cost, has_swept) = (2 * (self.period as usize).min(len).max(1), self.steps >= len);
        self.credit += len;
        let steps = (self.credit / cost).min(MAX_STEPS);
        (self.credit, self.steps) = (self.credit % cost, self.steps.saturating_add(steps));
        (steps, has_swept)
    }
}
