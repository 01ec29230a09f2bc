//! What the rules for splitting and merging need of the metadata, whether private or shared.

use bytemuck::Zeroable;

/// A block, in granules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
pub(crate) struct Extent {
    pub(crate) segment: u32,
    pub(crate) start: u32,
    pub(crate) len: u32,
}

impl Extent {
    pub(crate) fn end(self) -> u32 {
        self.start + self.len
    }

    /// Its first `len` granules, and the rest.
    #[inline]
    pub(crate) fn cut(self, len: u32) -> [Self; 2] {
        [Self { len, ..self }, Self { start: self.start + len, len: self.len - len, ..self }]
    }

    /// How far in `len` granules fit, at a start that has no bit of `mask`.
    #[inline]
    pub(crate) fn padding_for(self, len: u32, mask: u32) -> Option<u32> {
        let padding = self.start.wrapping_neg() & mask;
        (padding <= self.len.checked_sub(len)?).then_some(padding)
    }
}

pub(crate) trait Extents {
    /// The free block that starts at `start`, which may be the segment's end.
    fn free_at(&self, segment: u32, start: u32) -> Option<Extent>;

    /// Where the block before `extent` starts.
    fn start_before(&self, extent: Extent) -> Option<u32>;

    /// Cuts an allocated block into two that are, the first of `len` granules.
    fn split(&mut self, extent: Extent, len: u32) -> [Extent; 2];

    /// Makes one of two allocated blocks, of which `low` ends where `high` starts.
    fn join(&mut self, low: Extent, high: Extent) -> Extent;

    /// Marks an allocated block free, and merges nothing.
    fn vacate(&mut self, extent: Extent);

    /// Marks the free block that starts at `start` allocated, if there is one and `accept` wants it.
    fn claim_at(
        &mut self,
        segment: u32,
        start: u32,
        accept: impl Fn(Extent) -> bool,
    ) -> Option<Extent>;

    /// Claims a free block that holds `len` granules aligned to `align` bytes, and says how far in.
    fn claim_fitting(&mut self, len: u32, align: usize) -> Option<(Extent, u32)>;
}

/// How to split and merge.
pub(crate) trait Rule {
    /// Frees a new segment, which is one allocated block.
    fn adopt(blocks: &mut impl Extents, whole: Extent);

    /// The size of the block that a request for `size` takes.
    fn rounded(size: usize) -> Option<usize> {
        Some(size)
    }

    /// A block of at least `len` granules, which is above 0.
    fn take(blocks: &mut impl Extents, len: u32, align: usize) -> Option<Extent>;

    fn give_back(blocks: &mut impl Extents, extent: Extent);

    /// Makes `extent` hold `len` granules where it is, or else changes nothing.
    fn stretch(blocks: &mut impl Extents, extent: Extent, len: u32) -> Option<Extent>;

    /// Whether the free block `extent` is as merged as it should be.
    fn is_settled(blocks: &impl Extents, extent: Extent) -> bool;
}
