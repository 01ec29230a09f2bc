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

#[cfg(test)]
#[expect(clippy::unwrap_used, reason = "a test")]
mod tests {
    use core::alloc::Layout;
    use core::mem::MaybeUninit;

    use super::super::MIN_ALIGN;
    use super::super::blocks::Blocks;
    use super::*;
    use crate::Arena;

    #[test]
    fn the_single_passes_place_blocks_as_the_rule_does() {
        extern crate std;
        let mut memory = std::vec![MaybeUninit::uninit(); 64 << 20];
        let (arena, layout) = (Arena::new(&mut memory), Layout::new::<[u8; 16 << 20]>());
        let [mut fused, mut general] = [(); 2].map(|()| {
            let mut blocks = Blocks::new(MIN_ALIGN);
            let whole = blocks.add_segment(&arena, &arena, layout, false).unwrap();
            Tlsf::adopt(&mut blocks, whole);
            blocks
        });
        let (mut live, mut random) = ([None; 500], 1_u64);
        for _ in 0..50_000 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let (place, size) = (
                &mut live[(random >> 40) as usize % 500],
                1 + (random >> 46 >> (random >> 20 & 15)) as usize,
            );
            if let Some(extent) = place.take() {
                let block = general.block(extent);
                Tlsf::give_back(&mut general, extent);
                assert_eq!(fused.free_and_merge(block.offset), Some(block.size));
                assert_eq!(fused.free_and_merge(block.offset), None);
            }
            [&mut fused, &mut general].iter_mut().for_each(|it| it.reserve(&arena).unwrap());
            *place = Tlsf::take(&mut general, size.div_ceil(MIN_ALIGN) as u32, MIN_ALIGN);
            assert_eq!(fused.try_carve(size), place.map(|extent| general.block(extent)));
        }
        fused.audit().unwrap();
    }
}
