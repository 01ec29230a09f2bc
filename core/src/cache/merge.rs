//! Which neighbours a new region absorbs.
//!
//! A neighbour that sticks out is absorbed only if it is at most twice as large as what has been
//! gathered so far. A page is thus registered again only as its region grows by half, which keeps
//! N sliding windows at O(N log N) windows' worth of bytes.

use super::Cache;
use super::books::Books;
use super::region::{objections_of, objections_to};
use crate::{Access, Lock, Registrar, Span};

/// What to register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) pages: Span,
    pub(super) access: Access,
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// Extends `plan` over the valid regions that it should replace, and over nothing else.
    pub(super) fn merged(&self, books: &Books<'_>, mut plan: Plan) -> Plan {
        // A small lease holds its whole region, which must not be most of the budget.
        let largest = self.max_region_bytes.min(self.budget().limit() / 4);
        loop {
            let pages = plan.pages;
            let is_worthwhile = |&(id, span): &(u32, Span)| {
                let merged = pages.hull(span).len();
                // An idle neighbour gives up its bytes first. A leased one is charged on top.
                let fits = || merged <= self.budget().available() || !self.is_leased(books, id);
                self.can_merge(books, id, plan.access)
                    && span.len() / 2 <= pages.len()
                    && merged <= largest
                    && fits()
            };
            let across = |edge: usize| Span::new(edge.wrapping_sub(1), 2);
            let mut edges = [pages.start(), pages.end()].into_iter().filter_map(across);
            match edges.find_map(|edge| books.tree.covering(edge).find(is_worthwhile)) {
                Some((_, span)) => plan.pages = pages.hull(span),
                None => break,
            }
        }
        for (id, span) in books.tree.overlapping(plan.pages) {
            if plan.pages.covers(span) && self.can_merge(books, id, plan.access) {
                plan.access |= self.region(id).access();
            }
        }
        plan
    }

    fn can_merge(&self, books: &Books<'_>, id: u32, access: Access) -> bool {
        let differences = self.region(id).access() ^ access;
        books.phase(id).is_evictable()
            && !differences.contains(Access::RELAXED_ORDERING)
            && (self.config.widen_rights || differences.remote().is_empty())
    }

    /// Whether a region made to `plan` serves every request that `id` does.
    pub(super) fn absorbs(&self, books: &Books<'_>, plan: Plan, id: u32) -> bool {
        let region = self.region(id);
        let objections = objections_of(plan.access, self.config.widen_rights);
        books.phase(id).is_evictable()
            && plan.pages.covers(region.pages())
            && objections & objections_to(region.access()) == 0
    }

    /// The first region that `plan` absorbs and `accept` takes, among those starting at `from` or
    /// later.
    pub(super) fn next_absorbed(
        &self,
        books: &Books<'_>,
        plan: Plan,
        from: usize,
        accept: impl Fn(u32) -> bool,
    ) -> Option<(u32, Span)> {
        let rest = Span::between(from, plan.pages.end())?;
        books.tree.overlapping(rest).find(|&(id, _)| self.absorbs(books, plan, id) && accept(id))
    }
}
