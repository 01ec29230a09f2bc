//! What the three allocators have in common.

use core::alloc::Layout;

use super::blocks::Blocks;
use super::bucket::{self, Bucket};
use super::buddy::Buddy;
use super::extents::Rule;
use super::tlsf::Tlsf;
use super::{Block, Error, MIN_ALIGN, Offset};
use crate::Source;
use crate::base::error::{Violation, require};

/// How a [`Heap`](super::Heap) places its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The fastest: eight size classes to each power of two up to 64 KiB, over a `Tlsf` heap that
    /// takes larger blocks, and takes back a class's empty slabs when it runs short.
    #[default]
    Bucket,
    /// The tightest: good fit with coalescing, in constant time unless it has to ask a source.
    Tlsf,
    /// Powers of two, each aligned to its size.
    Buddy,
}

/// Every name that [`Strategy::from_name`] takes.
pub const STRATEGY_NAMES: &[(&str, Strategy)] = &[
    ("bucket", Strategy::Bucket),
    ("tlsf", Strategy::Tlsf),
    ("basic", Strategy::Tlsf),
    ("ptmalloc", Strategy::Tlsf),
    ("buddy", Strategy::Buddy),
];

impl Strategy {
    /// The strategy called `name`, in either case.
    pub fn from_name(name: &str) -> Option<Self> {
        STRATEGY_NAMES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()))
            .map(|named| named.1)
    }
}

/// What places blocks in [`Blocks`]. Sizes are above 0 and fit a segment.
pub(super) trait Allocator {
    /// `None` if no free block will do.
    fn allocate(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error>;

    /// Returns the block's size, or `None` if no allocated block starts there.
    fn free(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize>;

    /// Returns the new usable size, or `None` if the block has to move.
    fn resize(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        block: Block,
        size: usize,
    ) -> Option<usize>;

    fn add_segment(
        &mut self,
        blocks: &mut Blocks,
        source: &dyn Source,
        metadata: &dyn Source,
        layout: Layout,
    ) -> Result<(), Error>;

    /// The smallest segment that holds a block of `size`.
    fn segment_for(&self, size: usize) -> Option<usize> {
        Some(size)
    }

    /// The block that holds `offset`, and whether it is allocated.
    fn piece_at(&self, blocks: &Blocks, offset: Offset) -> Option<(Block, bool)> {
        blocks.piece_at(offset)
    }

    /// Frees whatever it holds only for speed.
    fn tidy(&mut self, _: &mut Blocks) {}

    fn metadata_bytes(&self) -> usize {
        0
    }

    fn release_metadata(&mut self, _: &dyn Source) {}

    fn audit(&self, blocks: &Blocks) -> Result<(), Violation>;
}

impl<R: Rule> Allocator for R {
    fn allocate(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error> {
        blocks.reserve(metadata)?;
        Ok(R::take(blocks, blocks.granules(size), align).map(|extent| blocks.block(extent)))
    }

    #[inline(never)]
    fn free(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize> {
        let extent = blocks.taken_at(offset)?;
        R::give_back(blocks, extent);
        Some(blocks.block(extent).size)
    }

    fn resize(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        block: Block,
        size: usize,
    ) -> Option<usize> {
        blocks.reserve(metadata).ok()?;
        let extent = R::stretch(blocks, blocks.taken_at(block.offset)?, blocks.granules(size))?;
        Some(blocks.block(extent).size)
    }

    fn add_segment(
        &mut self,
        blocks: &mut Blocks,
        source: &dyn Source,
        metadata: &dyn Source,
        layout: Layout,
    ) -> Result<(), Error> {
        blocks.add_segment(source, metadata, layout, false).map(|whole| R::adopt(blocks, whole))
    }

    fn segment_for(&self, size: usize) -> Option<usize> {
        R::rounded(size)
    }

    fn audit(&self, blocks: &Blocks) -> Result<(), Violation> {
        require(blocks.free_extents().all(|it| R::is_settled(blocks, it)), "free blocks are merged")
    }
}

#[expect(clippy::large_enum_variant, reason = "there is no heap to box it on")]
pub(super) enum Chosen {
    Bucket(Bucket),
    Tlsf(Tlsf),
    Buddy(Buddy),
}

impl Chosen {
    pub(super) const fn new(strategy: Strategy) -> (Self, Blocks) {
        match strategy {
            Strategy::Bucket => (Self::Bucket(Bucket::new()), Blocks::new(bucket::GRANULE)),
            Strategy::Tlsf => (Self::Tlsf(Tlsf), Blocks::new(MIN_ALIGN)),
            Strategy::Buddy => (Self::Buddy(Buddy), Blocks::new(MIN_ALIGN)),
        }
    }
}

/// A `match` and not a trait object, so that the bucket's fast path can be inlined.
macro_rules! chosen {
    ($chosen:expr, $it:ident => $body:expr) => {
        match $chosen {
            Chosen::Bucket($it) => $body,
            Chosen::Tlsf($it) => $body,
            Chosen::Buddy($it) => $body,
        }
    };
}
pub(super) use chosen;
