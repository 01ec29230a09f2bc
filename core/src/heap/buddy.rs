//! Binary buddies: halve to allocate, and merge only with the other half.

use core::alloc::Layout;

use super::allocator::Allocator;
use super::blocks::{Blocks, Extent};
use super::{Block, Error, Offset};
use crate::Source;
use crate::conformance::{Violation, require};

pub(super) struct Buddy;

/// Keeps the `len` granules that are `padding` into `extent`, and frees the other halves.
fn halve(blocks: &mut Blocks, mut extent: Extent, len: u32, padding: u32) -> Extent {
    let wanted = extent.start + padding;
    while extent.len > len {
        let halves = blocks.split(extent, extent.len / 2);
        let kept = usize::from(wanted >= halves[1].start);
        blocks.vacate(halves[1 - kept]);
        extent = halves[kept];
    }
    extent
}

/// The other half of `extent`, if it is free. In a segment's odd end it is smaller, or missing.
fn free_buddy(blocks: &Blocks, extent: Extent) -> Option<Extent> {
    blocks
        .free_at(extent.segment, extent.start ^ extent.len)
        .filter(|buddy| buddy.len == extent.len)
}

fn merge(blocks: &mut Blocks, extent: Extent) -> Option<Extent> {
    let buddy = blocks
        .claim_at(extent.segment, extent.start ^ extent.len, |buddy| buddy.len == extent.len)?;
    Some(if buddy.start < extent.start {
        blocks.join(buddy, extent)
    } else {
        blocks.join(extent, buddy)
    })
}

impl Allocator for Buddy {
    fn allocate(
        &mut self,
        blocks: &mut Blocks,
        books: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error> {
        blocks.reserve(books)?;
        let len =
            blocks.granules(size).checked_next_power_of_two().ok_or(Error::TooLarge { size })?;
        Ok(blocks.claim_fitting(len, align).map(|(extent, padding)| {
            let extent = halve(blocks, extent, len, padding);
            blocks.block(extent)
        }))
    }

    #[inline(never)]
    fn free(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize> {
        let mut extent = blocks.taken_at(offset)?;
        let size = blocks.block(extent).size;
        while let Some(merged) = merge(blocks, extent) {
            extent = merged;
        }
        blocks.vacate(extent);
        Some(size)
    }

    fn resize(
        &mut self,
        blocks: &mut Blocks,
        books: &dyn Source,
        block: Block,
        size: usize,
    ) -> Option<usize> {
        blocks.reserve(books).ok()?;
        let (mut extent, len) =
            (blocks.taken_at(block.offset)?, blocks.granules(size).checked_next_power_of_two()?);
        let mut steps =
            (extent.len.ilog2()..len.ilog2()).map(|order| Extent { len: 1 << order, ..extent });
        if extent.start % len != 0 || !steps.all(|half| free_buddy(blocks, half).is_some()) {
            return None;
        }
        while extent.len < len {
            extent = merge(blocks, extent)?;
        }
        extent = halve(blocks, extent, len, 0);
        Some(blocks.block(extent).size)
    }

    /// A size that is no power of two becomes falling powers of two.
    fn add_segment(
        &mut self,
        blocks: &mut Blocks,
        source: &dyn Source,
        books: &dyn Source,
        layout: Layout,
    ) -> Result<(), Error> {
        let mut rest = blocks.add_segment(source, books, layout, false)?;
        while !rest.len.is_power_of_two() {
            let [largest, smaller] = blocks.split(rest, 1 << rest.len.ilog2());
            blocks.vacate(largest);
            rest = smaller;
        }
        blocks.vacate(rest);
        Ok(())
    }

    fn segment_for(&self, size: usize) -> Option<usize> {
        size.checked_next_power_of_two()
    }

    fn audit(&self, blocks: &Blocks) -> Result<(), Violation> {
        blocks.free_extents().try_for_each(|extent| {
            require(
                extent.len.is_power_of_two() && extent.start % extent.len == 0,
                "a buddy is aligned to its size",
            )?;
            require(free_buddy(blocks, extent).is_none(), "free buddies are merged")
        })
    }
}
