//! When a pool grows and by how much, and when it gives memory back.

const SMALLEST_CHUNK: usize = 64 << 10;
const LARGEST_FIRST_CHUNK: usize = 2 << 20;
const LARGEST_CHUNK: usize = 256 << 20;
/// The end of a chunk that is no multiple of this has ordinary pages, which are slower to use.
const HUGE_PAGE: usize = 2 << 20;
const MOST_SLACK: usize = 8 << 20;
/// After memory has been given back and wanted again this many times, it is kept.
const CYCLES_TO_LEARN: u32 = 2;

/// The policy of one pool. Every size is in bytes: `held` is that of all its chunks, and `taken` that of
/// the blocks which are allocated or which threads keep.
#[derive(Debug)]
pub struct Sizing {
    first_chunk: usize,
    largest_chunk: usize,
    /// What a pool may hold beyond its blocks, however few they are.
    slack: usize,
    /// What it holds in any case.
    reserve: usize,
    /// The most that is known to have been allocated at one time.
    peak: usize,
    /// What is kept besides the slack, because it has been wanted again after it was given back.
    kept: usize,
    given_back: usize,
    has_just_shrunk: bool,
    cycles: u32,
    /// The most that was taken since the threads' blocks were last taken back.
    drained_at: usize,
}

impl Sizing {
    /// For a pool of `reserve` to `max_bytes`, whose chunks can have up to `max_chunk`.
    pub fn new(reserve: usize, max_bytes: usize, max_chunk: usize) -> Self {
        Self {
            first_chunk: (max_bytes / 32).clamp(SMALLEST_CHUNK, LARGEST_FIRST_CHUNK),
            largest_chunk: (max_bytes / 16).clamp(SMALLEST_CHUNK, LARGEST_CHUNK).min(max_chunk),
            slack: (max_bytes / 8).clamp(SMALLEST_CHUNK, MOST_SLACK),
            reserve,
            peak: 0,
            kept: 0,
            given_back: 0,
            has_just_shrunk: false,
            cycles: 0,
            drained_at: usize::MAX,
        }
    }

    /// The size of the next chunk, which has to have `needed`.
    ///
    /// It has room for more such blocks as long as all that is unused stays below a 16th. Small blocks
    /// fill the ends of older chunks, so they get a 32nd of the pool in any case.
    pub fn next_chunk(&self, held: usize, taken: usize, needed: usize) -> usize {
        let may_be_unused = (taken.saturating_add(needed) / 16).max(self.slack / 2);
        let spare = may_be_unused.saturating_sub(held.saturating_sub(taken));
        let least = if needed <= held / 512 { (held / 32).max(SMALLEST_CHUNK) } else { 0 };
        let size = needed.saturating_add(spare).max(least);
        let size = size.min((held / 4).max(self.first_chunk)).min(self.largest_chunk);
        let unit = if size / 16 < needed {
            needed
        } else if size > HUGE_PAGE {
            HUGE_PAGE
        } else {
            1
        };
        (size - size % unit.max(1)).max(needed)
    }

    /// Whether the pool may grow by `bytes` without first taking back the free blocks that threads keep.
    pub fn may_grow(&self, held: usize, bytes: usize) -> bool {
        held.saturating_add(bytes) <= self.peak.saturating_add((self.peak / 8).max(self.slack))
    }

    /// Notes that blocks of this size in all are allocated.
    pub fn note_allocated(&mut self, bytes: usize) {
        self.peak = self.peak.max(bytes);
    }

    /// Notes a new chunk.
    pub fn note_growth(&mut self, bytes: usize) {
        self.cycles = self.cycles.saturating_add(core::mem::take(&mut self.has_just_shrunk).into());
        let again = bytes.min(self.given_back);
        self.given_back -= again;
        self.kept += if self.cycles >= CYCLES_TO_LEARN { again } else { 0 };
        self.drained_at = usize::MAX;
    }

    /// The pool is too large while less than this is taken.
    pub fn low_water(&self, held: usize) -> usize {
        let needed = if held > self.reserve { held.saturating_sub(self.kept) } else { 0 };
        needed.saturating_sub((needed / 9).max(self.slack))
    }

    /// How much the pool should give back.
    pub fn excess(&self, held: usize, taken: usize) -> usize {
        self.low_water(held).saturating_sub(taken)
    }

    /// The most that it may give back.
    pub fn above_reserve(&self, held: usize) -> usize {
        held.saturating_sub(self.reserve)
    }

    /// Whether a pool that is too large should take back the threads' free blocks. It is so each
    /// time that `taken` falls by a quarter, which keeps the cost small.
    pub fn should_drain(&mut self, taken: usize) -> bool {
        let is_due = taken < self.drained_at / 4 * 3;
        self.drained_at = if is_due { taken } else { self.drained_at.max(taken) };
        is_due
    }

    /// Notes that chunks have gone because the pool was too large.
    pub fn note_shrinking(&mut self, bytes: usize) {
        self.given_back += bytes;
        self.has_just_shrunk |= bytes != 0;
    }

    /// Notes that for a long while, the program has not wanted more than `bytes` beyond what it has now.
    pub fn note_swing(&mut self, bytes: usize) {
        self.kept = self.kept.min(bytes.saturating_add(bytes / 4));
    }

    /// Forgets what was worth keeping, since memory is short or the program has asked for a trim.
    pub fn note_trim(&mut self) {
        (self.kept, self.given_back, self.has_just_shrunk, self.cycles) = (0, 0, false, 0);
    }
}
