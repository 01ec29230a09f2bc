//! Two-level segregated fit (Masmano, Ripoll, Crespo and Real, 2004): split exactly, merge at once.

use core::alloc::Layout;

use super::allocator::Allocator;
use super::blocks::{Blocks, Extent};
use super::{Block, Error, Offset};
use crate::Source;
use crate::conformance::{Violation, require};

pub(super) struct Tlsf;

/// Frees `extent`, and merges it with the free blocks on either side.
fn coalesce(blocks: &mut Blocks, mut extent: Extent) {
    if let Some(after) = blocks.claim_at(extent.segment, extent.end(), |_| true) {
        extent = blocks.join(extent, after);
    }
    if let Some(before) = blocks
        .start_before(extent)
        .and_then(|start| blocks.claim_at(extent.segment, start, |_| true))
    {
        extent = blocks.join(before, extent);
    }
    blocks.vacate(extent);
}

impl Allocator for Tlsf {
    fn allocate(
        &mut self,
        blocks: &mut Blocks,
        books: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error> {
        blocks.reserve(books)?;
        let len = blocks.granules(size);
        let Some((mut extent, padding)) = blocks.claim_fitting(len, align) else { return Ok(None) };
        // The neighbours of a free block are not free, so the offcuts have nothing to merge with.
        if padding != 0 {
            let [offcut, rest] = blocks.split(extent, padding);
            blocks.vacate(offcut);
            extent = rest;
        }
        if extent.len != len {
            let [block, offcut] = blocks.split(extent, len);
            blocks.vacate(offcut);
            extent = block;
        }
        Ok(Some(blocks.block(extent)))
    }

    #[inline(never)]
    fn free(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize> {
        let extent = blocks.taken_at(offset)?;
        coalesce(blocks, extent);
        Some(blocks.block(extent).size)
    }

    fn resize(
        &mut self,
        blocks: &mut Blocks,
        books: &dyn Source,
        block: Block,
        size: usize,
    ) -> Option<usize> {
        blocks.reserve(books).ok()?;
        let (mut extent, len) = (blocks.taken_at(block.offset)?, blocks.granules(size));
        if len > extent.len {
            let after = blocks
                .claim_at(extent.segment, extent.end(), |after| after.len >= len - extent.len)?;
            extent = blocks.join(extent, after);
        }
        if len < extent.len {
            let [kept, offcut] = blocks.split(extent, len);
            coalesce(blocks, offcut);
            extent = kept;
        }
        Some(blocks.block(extent).size)
    }

    fn add_segment(
        &mut self,
        blocks: &mut Blocks,
        source: &dyn Source,
        books: &dyn Source,
        layout: Layout,
    ) -> Result<(), Error> {
        blocks.add_segment(source, books, layout, false).map(|whole| blocks.vacate(whole))
    }

    fn audit(&self, blocks: &Blocks) -> Result<(), Violation> {
        let is_alone = |extent: Extent| blocks.free_at(extent.segment, extent.end()).is_none();
        require(blocks.free_extents().all(is_alone), "free neighbours are merged")
    }
}
