//! Allocators that deal in offsets and keep their metadata outside the memory that they manage.
//!
//! ```text
//! Concurrent   per-thread stacks of free blocks, in front of a lock
//!     Heap     segments from a Source, growth, trimming, statistics
//!       bucket ─▶ tlsf      buddy        what to split and what to merge
//!                   └─ Blocks ─┘         where blocks start, and which are free
//! ```

pub(crate) mod allocator;
pub(crate) mod bitmap;
mod blocks;
mod bucket;
pub(crate) mod buddy;
pub(crate) mod classes;
#[cfg(feature = "unstable")]
pub(crate) mod concurrent;
mod error;
pub(crate) mod extents;
pub(crate) mod lists;
#[cfg(feature = "unstable")]
mod marks;
mod records;
pub(crate) mod relocate;
mod segment;
#[cfg(feature = "unstable")]
pub(crate) mod sizing;
#[cfg(feature = "unstable")]
mod stacks;
mod table;
pub(crate) mod tlsf;
pub(crate) mod words;

pub use allocator::Strategy;
pub use error::Error;
pub use segment::{Block, Offset};

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;

use crate::Source;
use crate::base::error::Violation;
use allocator::{Allocator, Chosen, chosen};
use blocks::Blocks;

/// Every block is aligned to this at least.
pub const MIN_ALIGN: usize = 16;
/// Every segment is aligned to this at least. Asking for more can make an allocation search.
pub const SEGMENT_ALIGN: usize = 4096;

/// What a [`Heap`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Segments that it has from its source.
    pub segments: usize,
    /// Their size.
    pub segment_bytes: usize,
    /// Blocks that are allocated.
    pub blocks: usize,
    /// Their usable size.
    pub block_bytes: usize,
    /// What it has taken for its metadata, touched or not.
    pub book_bytes: usize,
}

/// Carves blocks out of segments from `S`, and keeps its metadata in memory from `B`.
///
/// It never reads a block, so nothing that is written into one can harm it. The same calls give
/// the same offsets, wherever the segments lie. A call that fails changes no block. A segment,
/// and so a block, is smaller than 4 TiB under `Bucket`, and otherwise 64 GiB. There, a first segment of up to
/// 15 TiB can be added with [`grow`](Self::grow), and blocks then come in larger steps.
///
/// ```
/// # use core::alloc::Layout;
/// use pindown_core::Arena;
/// use pindown_core::heap::{Heap, Strategy};
///
/// let mut memory = vec![core::mem::MaybeUninit::uninit(); 1 << 20];
/// let arena = Arena::new(&mut memory);
/// let mut heap = Heap::new(Strategy::Tlsf, &arena, &arena, 64 << 10);
/// let block = heap.allocate(100, 64)?;
/// assert_eq!(heap.usable_size(block)?, 112);
/// heap.free(block)?;
/// assert!(heap.free(block).is_err());
/// # Ok::<(), pindown_core::heap::Error>(())
/// ```
pub struct Heap<S: Source, B: Source> {
    allocator: Chosen,
    blocks: Blocks,
    source: S,
    metadata: B,
    growth: usize,
}

impl<S: Source, B: Source> Heap<S, B> {
    /// An empty heap. When it is full it asks for `growth` bytes, or for just what it needs if
    /// that is more or the source refuses. With a `growth` of 0, only [`grow`](Self::grow) asks.
    pub const fn new(strategy: Strategy, source: S, metadata: B, growth: usize) -> Self {
        let (allocator, blocks) = Chosen::new(strategy);
        Self { allocator, blocks, source, metadata, growth }
    }

    /// The source of its segments.
    pub fn source(&self) -> &S {
        &self.source
    }

    /// A block of at least `size` bytes, which may be 0, aligned to any power of two.
    #[inline(always)]
    pub fn allocate(&mut self, size: usize, align: usize) -> Result<Offset, Error> {
        Ok(self.allocate_block(size, align)?.offset)
    }

    #[inline(always)]
    fn allocate_block(&mut self, size: usize, align: usize) -> Result<Block, Error> {
        let quick = match &mut self.allocator {
            Chosen::Bucket(bucket) => bucket.try_allocate(&mut self.blocks, size, align),
            Chosen::Tlsf(_)
                if align <= MIN_ALIGN && align.is_power_of_two() && self.blocks.is_fine() =>
            {
                self.blocks.try_carve(size)
            }
            _ => None,
        };
        match quick {
            Some(block) => Ok(block),
            None => self.allocate_slowly(size, align),
        }
    }

    #[inline(never)]
    fn allocate_slowly(&mut self, size: usize, align: usize) -> Result<Block, Error> {
        let size = checked_size(&self.blocks, size, align)?;
        if let Some(block) = self.place(size, align)? {
            return Ok(block);
        }
        let needed = chosen!(&self.allocator, it => it.segment_for(size))
            .and_then(|size| size.checked_next_multiple_of(SEGMENT_ALIGN));
        let needed =
            needed.filter(|&size| self.blocks.can_hold(size)).ok_or(Error::TooLarge { size })?;
        if self.growth == 0 {
            return Err(Error::OutOfMemory { size: needed });
        }
        if self.growth <= needed || self.grow(self.growth, align).is_err() {
            self.grow(needed, align)?;
        }
        self.place(size, align)?.ok_or(Error::OutOfMemory { size })
    }

    fn place(&mut self, size: usize, align: usize) -> Result<Option<Block>, Error> {
        chosen!(&mut self.allocator, it => it.allocate(&mut self.blocks, &self.metadata, size, align))
    }

    /// Frees the block that starts at `offset`. It needs no memory, so only a bad offset fails.
    #[inline(always)]
    pub fn free(&mut self, offset: Offset) -> Result<(), Error> {
        self.free_block(offset).map(drop).ok_or_else(|| self.misuse(offset))
    }

    /// Returns the block's size, or `None` if no allocated block starts there.
    #[inline(always)]
    fn free_block(&mut self, offset: Offset) -> Option<usize> {
        match &mut self.allocator {
            Chosen::Bucket(bucket) => bucket.free(&mut self.blocks, offset),
            Chosen::Tlsf(_) if self.blocks.is_fine() => self.blocks.free_and_merge(offset),
            Chosen::Tlsf(tlsf) => tlsf.free(&mut self.blocks, offset),
            Chosen::Buddy(buddy) => buddy.free(&mut self.blocks, offset),
        }
    }

    /// Changes a block's size, in place if it can, and otherwise moves it with its contents.
    pub fn reallocate(
        &mut self,
        offset: Offset,
        size: usize,
        align: usize,
    ) -> Result<Offset, Error> {
        let old_size = self.usable_size(offset)?;
        if self.resize_in_place(offset, size, align)? {
            return Ok(offset);
        }
        let is_enough = size <= old_size && self.blocks.is_aligned(offset, align);
        let new = match self.allocate(size, align) {
            Err(_) if is_enough => return Ok(offset),
            new => new?,
        };
        let located = |offset| self.address(offset).map(|it| (offset, it)).ok_or(Error::Foreign);
        let (old, new) = (located(offset)?, located(new)?);
        // SAFETY: both are blocks that hold that much, in segments that the heap owns.
        #[allow(unsafe_code, reason = "copies a block that moves")]
        unsafe {
            relocate::relocate(old, new, old_size.min(size), |block| self.free(block))
        }
    }

    fn resize_in_place(
        &mut self,
        offset: Offset,
        size: usize,
        align: usize,
    ) -> Result<bool, Error> {
        let (block, size) = (
            Block { offset, size: self.usable_size(offset)? },
            checked_size(&self.blocks, size, align)?,
        );
        let resized = match self.blocks.is_aligned(offset, align) {
            true => {
                chosen!(&mut self.allocator, it => it.resize(&mut self.blocks, &self.metadata, block, size))
            }
            false => None,
        };
        Ok(resized.is_some())
    }

    /// The size of the block that starts at `offset`, all of which its owner may use.
    pub fn usable_size(&self, offset: Offset) -> Result<usize, Error> {
        let block = self.block_at(offset).filter(|block| block.offset == offset);
        block.map(|block| block.size).ok_or_else(|| self.misuse(offset))
    }

    /// The allocated block that holds the byte at `offset`.
    pub fn block_at(&self, offset: Offset) -> Option<Block> {
        self.piece_at(offset).and_then(|(block, is_live)| is_live.then_some(block))
    }

    /// The allocated blocks, in order.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.pieces().filter_map(|(block, is_live)| is_live.then_some(block))
    }

    /// All that the segments are divided into, in order, and whether each piece is allocated.
    fn pieces(&self) -> impl Iterator<Item = (Block, bool)> {
        let pieces_of = move |start| {
            let next = |(block, _): &(Block, bool)| self.piece_at(block.offset.add(block.size));
            core::iter::successors(self.piece_at(start), next)
        };
        self.blocks.segment_starts().flat_map(pieces_of)
    }

    fn piece_at(&self, offset: Offset) -> Option<(Block, bool)> {
        chosen!(&self.allocator, it => it.piece_at(&self.blocks, offset))
    }

    #[cold]
    fn misuse(&self, offset: Offset) -> Error {
        match self.piece_at(offset) {
            None => Error::Foreign,
            Some((_, false)) => Error::NotAllocated,
            Some((block, true)) => {
                Error::Interior { into: (offset.get() - block.offset.get()) as usize }
            }
        }
    }

    /// Where `offset` is in memory, if it is inside a segment. O(1).
    #[inline]
    pub fn address(&self, offset: Offset) -> Option<NonNull<u8>> {
        self.blocks.address(offset)
    }

    /// The offset of `address`, if it is inside a segment. O(log segments).
    pub fn offset_of(&self, address: usize) -> Option<Offset> {
        self.blocks.offset_of(address)
    }

    /// Adds a segment of `size` bytes ahead of need. The first starts at offset 0.
    pub fn grow(&mut self, size: usize, align: usize) -> Result<(), Error> {
        if !matches!(self.allocator, Chosen::Bucket(_)) {
            self.blocks.coarsen_for(size);
        }
        let size = checked_size(&self.blocks, size, align)?;
        let layout = Layout::from_size_align(size, align.max(SEGMENT_ALIGN))
            .or(Err(Error::TooLarge { size }))?;
        chosen!(&mut self.allocator, it => it.add_segment(&mut self.blocks, &self.source, &self.metadata, layout))
    }

    /// Gives wholly free segments back to the source, and returns their size.
    pub fn trim(&mut self) -> usize {
        self.trim_until([usize::MAX; 2])
    }

    /// `bytes` are enough, and the most.
    fn trim_until(&mut self, bytes: [usize; 2]) -> usize {
        chosen!(&mut self.allocator, it => it.tidy(&mut self.blocks));
        self.blocks.release_free_segments(&self.source, &self.metadata, bytes)
    }

    /// What it holds. It counts the blocks, so that allocating and freeing need not.
    pub fn statistics(&self) -> Statistics {
        let mut statistics = self.blocks.statistics();
        (statistics.blocks, statistics.block_bytes) =
            self.blocks().fold((0, 0), |(count, bytes), block| (count + 1, bytes + block.size));
        statistics.book_bytes += chosen!(&self.allocator, it => it.metadata_bytes());
        statistics
    }

    /// Checks that the metadata is consistent. O(blocks).
    pub fn audit(&self) -> Result<(), Violation> {
        self.blocks.audit()?;
        chosen!(&self.allocator, it => it.audit(&self.blocks))
    }
}

fn checked_size(blocks: &Blocks, size: usize, align: usize) -> Result<usize, Error> {
    if !align.is_power_of_two() {
        return Err(Error::Alignment { align });
    }
    blocks.can_hold(size).then_some(size.max(1)).ok_or(Error::TooLarge { size })
}

/// Every segment goes back to the source, with any blocks that are still in it.
impl<S: Source, B: Source> Drop for Heap<S, B> {
    fn drop(&mut self) {
        chosen!(&mut self.allocator, it => it.release_metadata(&self.metadata));
        self.blocks.release_everything(&self.source, &self.metadata);
    }
}

impl<S: Source, B: Source> fmt::Debug for Heap<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Heap").field(&self.statistics()).finish()
    }
}
