//! One piece of the source's memory, and the offsets into it.
#![allow(unsafe_code, reason = "owns raw memory")]

use core::alloc::Layout;
use core::ptr::NonNull;

use bytemuck::Zeroable;

use super::bitmap::Bitmap;
use super::table::Table;
use crate::{OutOfMemory, Source, Span};

const SEGMENT_BITS: u32 = 44;
/// How many segments an offset can tell apart.
pub(super) const MAX_SEGMENTS: usize = (1 << (u64::BITS - SEGMENT_BITS)) - 1;
/// Granules that share the head of a chain of free blocks. It bounds the chain's length.
pub(super) const CELL: u32 = 64;

/// Whether a segment whose granules have `1 << shift` bytes can be this large, after any rounding.
#[inline]
pub(super) fn can_hold(size: usize, shift: u32) -> bool {
    size as u64 <= 0xFFFF_0000 << shift && size <= isize::MAX as usize / 2
}

/// The largest `shift` with which offsets still fit.
pub(super) const MAX_SHIFT: u32 = SEGMENT_BITS - u32::BITS;

/// A place in a heap: the number of a segment above bit 44, and a distance into it below.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Zeroable)]
pub struct Offset(u64);

impl Offset {
    /// The offset that [`get`](Self::get) gave as `number`. A heap checks every offset.
    #[inline]
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// The offset as a number. Within a segment, numbers count bytes.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0
    }

    #[inline]
    pub(super) const fn at(segment: u32, within: usize) -> Self {
        Self((segment as u64) << SEGMENT_BITS | within as u64)
    }

    #[inline]
    pub(super) const fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    #[inline]
    pub(super) const fn segment(self) -> usize {
        (self.0 >> SEGMENT_BITS) as usize
    }

    /// The distance into the segment. On a 32-bit target, it is one that no segment reaches if it
    /// does not fit.
    #[inline]
    pub(super) fn within(self) -> usize {
        usize::try_from(self.0 % (1 << SEGMENT_BITS)).unwrap_or(usize::MAX)
    }
}

/// A block of a heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where it starts.
    pub offset: Offset,
    /// Its usable size.
    pub size: usize,
}

/// All zeros while its number is not in use.
#[derive(Zeroable)]
pub(super) struct Segment {
    base: *mut u8,
    /// The size in whole granules, in bytes.
    pub(super) usable: usize,
    /// For each granule, the bucket's slab that it is in, or 0.
    pub(super) slabs: Table<u32>,
    pub(super) size: usize,
    pub(super) align: usize,
    /// Blocks that are allocated.
    pub(super) taken: usize,
    /// The granules at which a block starts, and the end.
    pub(super) starts: Bitmap<Table<u64>>,
    /// For each cell, the first of the free blocks that start in it, or 0.
    pub(super) chains: Table<u32>,
}

// SAFETY: it owns the piece at `base`.
unsafe impl Send for Segment {}

impl Segment {
    const UNUSED: Self = Self {
        base: core::ptr::null_mut(),
        usable: 0,
        slabs: Table::EMPTY,
        size: 0,
        align: 0,
        taken: 0,
        starts: Bitmap { words: Table::EMPTY, levels: [0; _] },
        chains: Table::EMPTY,
    };

    /// The metadata comes first, since a segment may be costly to get and to give back.
    pub(super) fn acquire(
        source: &dyn Source,
        metadata: &dyn Source,
        layout: Layout,
        granule: usize,
        has_slabs: bool,
    ) -> Result<Self, OutOfMemory> {
        let (mut segment, granules) = (Self::UNUSED, layout.size() / granule);
        let mut fill = || {
            let (levels, words) = Bitmap::<Table<u64>>::shape(granules as u32);
            segment.starts.words.reserve(metadata, words as usize, 0)?;
            segment.starts.levels = levels;
            segment.starts.insert(0);
            segment.starts.insert(granules as u32);
            segment.chains.reserve(metadata, granules / CELL as usize + 1, 0)?;
            segment.slabs.reserve(metadata, if has_slabs { granules } else { 0 }, 0)?;
            source.acquire(layout)
        };
        let base = fill().inspect_err(|_| segment.release(source, metadata))?.as_ptr();
        Ok(Self {
            base,
            usable: granules * granule,
            size: layout.size(),
            align: layout.align(),
            ..segment
        })
    }

    /// The sources are those that `acquire` was given.
    pub(super) fn release(&mut self, source: &dyn Source, metadata: &dyn Source) {
        // First, so that a source that panics is not given the piece again.
        let mut old = core::mem::replace(self, Self::UNUSED);
        if let (Some(base), Ok(layout)) =
            (NonNull::new(old.base), Layout::from_size_align(old.size, old.align))
        {
            // SAFETY: the piece came from this source with this layout, and is now unreachable.
            unsafe { source.release(base, layout) };
        }
        old.starts.words.release(metadata);
        old.chains.release(metadata);
        old.slabs.release(metadata);
    }

    pub(super) fn span(&self) -> Option<Span> {
        Span::new(self.base.addr(), self.usable)
    }

    /// The address of the `len` bytes at `within`, if they are all inside.
    #[inline]
    pub(super) fn address(&self, within: usize, len: usize) -> Option<NonNull<u8>> {
        NonNull::new(self.base.wrapping_add(within))
            .filter(|_| within < self.usable && len <= self.usable - within)
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.starts.words.bytes() + self.chains.bytes() + self.slabs.bytes()
    }
}
