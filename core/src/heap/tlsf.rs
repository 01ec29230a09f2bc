//! Two-level segregated fit (Masmano, Ripoll, Crespo and Real, 2004): split exactly, merge at once.

use super::extents::{Extent, Extents, Rule};

pub(crate) struct Tlsf;

impl Rule for Tlsf {
    fn adopt(blocks: &mut impl Extents, whole: Extent) {
        blocks.vacate(whole);
    }

    #[inline]
    fn take(blocks: &mut impl Extents, len: u32, align: usize) -> Option<Extent> {
        let (mut extent, padding) = blocks.claim_fitting(len, align)?;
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
        Some(extent)
    }

    #[inline]
    fn give_back(blocks: &mut impl Extents, mut extent: Extent) {
        if let Some(after) = blocks.claim_at(extent.segment, extent.end(), |_| true) {
            extent = blocks.join(extent, after);
        }
        let before = blocks.start_before(extent);
        let adjoins = |before: Extent| before.end() == extent.start;
        if let Some(before) =
            before.and_then(|start| blocks.claim_at(extent.segment, start, adjoins))
        {
            extent = blocks.join(before, extent);
        }
        blocks.vacate(extent);
    }

    fn stretch(blocks: &mut impl Extents, mut extent: Extent, len: u32) -> Option<Extent> {
        if len > extent.len {
            let after = blocks
                .claim_at(extent.segment, extent.end(), |after| after.len >= len - extent.len)?;
            extent = blocks.join(extent, after);
        }
        if len < extent.len {
            let [kept, offcut] = blocks.split(extent, len);
            Self::give_back(blocks, offcut);
            extent = kept;
        }
        Some(extent)
    }

    fn is_settled(blocks: &impl Extents, extent: Extent) -> bool {
        blocks.free_at(extent.segment, extent.end()).is_none()
    }
}
