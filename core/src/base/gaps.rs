//! The free addresses between ranges that are taken.

use crate::Span;

/// The parts of `within` that none of `taken` covers. `taken` is sorted by start, and may overlap.
pub fn gaps(within: Span, taken: impl Iterator<Item = Span>) -> impl Iterator<Item = Span> {
    let mut covered_to = within.start();
    let bounds = taken.map(|span| (span.start(), span.end()));
    bounds.chain([(within.end(), within.end())]).filter_map(move |(start, end)| {
        let gap = Span::between(covered_to, start.min(within.end()));
        covered_to = covered_to.max(end);
        gap
    })
}

/// The lowest `size` bytes that lie in one of the [`gaps`] and start at a multiple of `align`.
pub(crate) fn first_fit(
    within: Span,
    taken: impl Iterator<Item = Span>,
    size: usize,
    align: usize,
) -> Option<Span> {
    gaps(within, taken).find_map(|gap| {
        Span::new(gap.start().checked_next_multiple_of(align)?, size).filter(|&it| gap.covers(it))
    })
}
