//! Which neighbours a new region absorbs.
//!
//! A neighbour that sticks out is absorbed only if it is idle, since a leased one would stay pinned
//! beside its copy. It also has to be at most twice as large as what has been gathered so far.
//!
//! Each miss earns credit for the bytes that it asks for, and a merge spends it on the bytes that
//! it adds. So the cache never registers more than twice the bytes that its misses ask for.

use super::Cache;
use super::metadata::{Backing, CacheMetadata};
use super::region::{CHECKED, conflicts_with, rights_flags};
use crate::{Access, Lock, Registrar, Span};

/// What to register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) pages: Span,
    pub(super) access: Access,
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// Extends `plan` over the valid regions that it should replace, and over nothing else.
    pub(super) fn merged(&self, metadata: &CacheMetadata<'_>, mut plan: Plan) -> Plan {
        // A small lease holds its whole region, which must not be most of the budget.
        let largest = self.max_region_bytes.min(self.budget().limit() / 4);
        let largest = largest.min(plan.pages.len().saturating_add(metadata.merge_credit));
        loop {
            let pages = plan.pages;
            let is_worthwhile = |&(id, span): &(u32, Span)| {
                self.can_merge(metadata, id, plan.access)
                    && span.len() / 2 <= pages.len()
                    && pages.hull(span).len() <= largest
                    && !self.is_leased(metadata, id)
            };
            let across = |edge: usize| Span::new(edge.wrapping_sub(1), 2);
            let mut edges = [pages.start(), pages.end()].into_iter().filter_map(across);
            match edges.find_map(|edge| metadata.tree.covering(edge).find(is_worthwhile)) {
                Some((_, span)) => plan.pages = pages.hull(span),
                None => break,
            }
        }
        for (id, span) in metadata.tree.overlapping(plan.pages) {
            if plan.pages.covers(span) && self.can_merge(metadata, id, plan.access) {
                plan.access |= self.region(id).access();
            }
        }
        plan
    }

    fn can_merge(&self, metadata: &CacheMetadata<'_>, id: u32, access: Access) -> bool {
        let differences = self.region(id).access() ^ access;
        // A region that has a check may be stale, and its addresses anybody's.
        metadata.phase(id).is_evictable()
            && metadata.backing(id) == Backing::Pinned
            && self.region(id).state() & CHECKED == 0
            && !differences.contains(Access::RELAXED_ORDERING)
            && (self.config.widen_rights || differences.remote().is_empty())
    }

    /// Whether a region made to `plan` serves every request that `id` does.
    pub(super) fn absorbs(&self, metadata: &CacheMetadata<'_>, plan: Plan, id: u32) -> bool {
        let region = self.region(id);
        let conflicts = rights_flags(plan.access, self.config.widen_rights);
        metadata.phase(id).is_evictable()
            && metadata.backing(id) == Backing::Pinned
            && plan.pages.covers(region.pages())
            && conflicts & conflicts_with(region.access()) == 0
    }

    /// The first region that `plan` absorbs and `accept` takes, among those starting at `from` or
    /// later.
    pub(super) fn next_absorbed(
        &self,
        metadata: &CacheMetadata<'_>,
        plan: Plan,
        from: usize,
        accept: impl Fn(u32) -> bool,
    ) -> Option<(u32, Span)> {
        let rest = Span::between(from, plan.pages.end())?;
        metadata
            .tree
            .overlapping(rest)
            .find(|&(id, _)| self.absorbs(metadata, plan, id) && accept(id))
    }
}
