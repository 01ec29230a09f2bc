//! Binary buddies: halve to allocate, and merge only with the other half.

use super::extents::{Extent, Extents, Rule};

pub(crate) struct Buddy;

/// Keeps the `len` granules that are `padding` into `extent`, and frees the other halves.
fn halve(blocks: &mut impl Extents, mut extent: Extent, len: u32, padding: u32) -> Extent {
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
fn free_buddy(blocks: &impl Extents, extent: Extent) -> Option<Extent> {
    blocks
        .free_at(extent.segment, extent.start ^ extent.len)
        .filter(|buddy| buddy.len == extent.len)
}

fn merge(blocks: &mut impl Extents, extent: Extent) -> Option<Extent> {
    let buddy = blocks
        .claim_at(extent.segment, extent.start ^ extent.len, |buddy| buddy.len == extent.len)?;
    Some(if buddy.start < extent.start {
        blocks.join(buddy, extent)
    } else {
        blocks.join(extent, buddy)
    })
}

impl Rule for Buddy {
    /// A size that is no power of two becomes falling powers of two.
    fn adopt(blocks: &mut impl Extents, mut rest: Extent) {
        while !rest.len.is_power_of_two() {
            let [largest, smaller] = blocks.split(rest, 1 << rest.len.ilog2());
            blocks.vacate(largest);
            rest = smaller;
        }
        blocks.vacate(rest);
    }

    fn rounded(size: usize) -> Option<usize> {
        size.checked_next_power_of_two()
    }

    fn take(blocks: &mut impl Extents, len: u32, align: usize) -> Option<Extent> {
        let len = len.checked_next_power_of_two()?;
        let (extent, padding) = blocks.claim_fitting(len, align)?;
        Some(halve(blocks, extent, len, padding))
    }

    fn give_back(blocks: &mut impl Extents, mut extent: Extent) {
        while let Some(merged) = merge(blocks, extent) {
            extent = merged;
        }
        blocks.vacate(extent);
    }

    fn stretch(blocks: &mut impl Extents, mut extent: Extent, len: u32) -> Option<Extent> {
        let len = len.checked_next_power_of_two()?;
        let mut steps =
            (extent.len.ilog2()..len.ilog2()).map(|order| Extent { len: 1 << order, ..extent });
        if !extent.start.is_multiple_of(len)
            || !steps.all(|half| free_buddy(blocks, half).is_some())
        {
            return None;
        }
        while extent.len < len {
            extent = merge(blocks, extent)?;
        }
        Some(halve(blocks, extent, len, 0))
    }

    fn is_settled(blocks: &impl Extents, extent: Extent) -> bool {
        let is_aligned = extent.len.is_power_of_two() && extent.start.is_multiple_of(extent.len);
        is_aligned && free_buddy(blocks, extent).is_none()
    }
}
