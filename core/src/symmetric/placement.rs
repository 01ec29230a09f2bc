//! Where a symmetric heap lies, so that it has the same addresses in every PE.

use crate::Span;

/// The places that the PEs try in turn for a heap of `len` bytes. They depend on nothing else, and
/// lie far from where kernels put mappings: first for 47-bit addresses, then for 39 and 32.
pub fn candidates(len: usize) -> impl Iterator<Item = Span> {
    let areas = [
        (0x2000_0000_0000_u64, 1 << 30, 8),
        (0x10_0000_0000, 1 << 30, 4),
        (0x5000_0000, 1 << 26, 4),
    ];
    areas.into_iter().flat_map(move |(first, align, count)| {
        (0..count).filter_map(move |index| {
            let start = (len as u64)
                .checked_next_multiple_of(align)?
                .checked_mul(2 * index)?
                .checked_add(first)?;
            Span::new(start.try_into().ok()?, len)
        })
    })
}
