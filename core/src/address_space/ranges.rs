//! A set of addresses, kept as its longest runs.

use crate::tree::{IntervalTree, Node};
use crate::{Span, Storage};

/// No two runs overlap or touch. Each call costs O(log n) for each run that it meets.
pub(super) struct Ranges<'s> {
    tree: IntervalTree<&'s mut [Node]>,
    /// The first `spare` are ids that were used and are free again.
    ids: &'s mut [u32],
    spare: usize,
    /// The first id that was never used. Storage from there on is untouched.
    unused: usize,
}

impl<'s> Ranges<'s> {
    pub(super) const fn storage_bytes(capacity: usize) -> usize {
        Storage::bytes_for::<Node>(capacity).saturating_add(Storage::bytes_for::<u32>(capacity))
    }

    pub(super) fn new(capacity: usize, storage: &mut Storage<'s>) -> Option<Self> {
        let tree = IntervalTree::new(storage.take(capacity)?);
        Some(Self { tree, ids: storage.take(capacity)?, spare: 0, unused: 0 })
    }

    /// The first run that overlaps `span`, whole.
    #[inline]
    pub(super) fn first_run(&self, span: Span) -> Option<Span> {
        self.tree.overlapping(span).first().map(|(_, run)| run)
    }

    /// The run that holds all of `span`.
    #[inline]
    pub(super) fn run_around(&self, span: Span) -> Option<Span> {
        self.first_run(span).filter(|run| run.covers(span))
    }

    /// The first part of `span` that is in the set.
    #[inline]
    pub(super) fn first_part(&self, span: Span) -> Option<Span> {
        self.first_run(span)?.intersection(span)
    }

    /// The gap between runs that holds all of `span`.
    pub(super) fn gap_around(&self, span: Span) -> Option<Span> {
        let above = self.first_run(Span::between(span.start(), usize::MAX)?);
        let gap = Span::between(
            self.tree.reach_below(span.start()),
            above.map_or(usize::MAX, Span::start),
        );
        gap.filter(|gap| gap.covers(span))
    }

    /// The first part of `span` that is not in the set.
    pub(super) fn first_gap(&self, span: Span) -> Option<Span> {
        let mut start = span.start();
        for (_, run) in self.tree.overlapping(span) {
            if run.start() > start {
                return Span::between(start, run.start());
            }
            start = run.end();
        }
        Span::between(start, span.end())
    }

    #[inline]
    pub(super) fn overlaps(&self, span: Span) -> bool {
        self.first_run(span).is_some()
    }

    /// Whether it overlaps `span` or is next to it.
    #[inline]
    pub(super) fn touches(&self, span: Span) -> bool {
        self.overlaps(widened(span))
    }

    /// Whether `insert` would succeed.
    pub(super) fn has_room_for(&self, span: Span) -> bool {
        self.spare != 0 || self.unused < self.ids.len() || self.touches(span)
    }

    /// Adds `span`, and returns whether there was room.
    pub(super) fn insert(&mut self, span: Span) -> bool {
        let mut merged = span;
        while let Some(run) = self.take_run(widened(span)) {
            merged = merged.hull(run);
        }
        self.add_run(merged)
    }

    /// Takes `span` out. With no room to split a run, its upper part goes too, and is returned.
    #[must_use]
    #[inline]
    pub(super) fn remove(&mut self, span: Span) -> Option<Span> {
        if self.overlaps(span) { self.cut(span) } else { None }
    }

    /// `remove`, for a span that is known to overlap.
    #[must_use]
    pub(super) fn cut(&mut self, span: Span) -> Option<Span> {
        while let Some(run) = self.take_run(span) {
            Span::between(run.start(), span.start()).map(|below| self.add_run(below));
            if run.end() >= span.end() {
                return Span::between(span.end(), run.end()).filter(|&above| !self.add_run(above));
            }
        }
        None
    }

    fn take_run(&mut self, span: Span) -> Option<Span> {
        let (id, _) = self.tree.overlapping(span).first()?;
        *self.ids.get_mut(self.spare)? = id;
        self.spare += 1;
        self.tree.remove(id)
    }

    fn add_run(&mut self, run: Span) -> bool {
        let id = if self.spare != 0 {
            self.spare -= 1;
            self.ids[self.spare]
        } else if self.unused < self.ids.len() {
            self.unused += 1;
            self.unused as u32 - 1
        } else {
            return false;
        };
        self.tree.insert(id, run).is_ok()
    }
}

fn widened(span: Span) -> Span {
    Span::stored(span.start().saturating_sub(1), span.end().saturating_add(1))
}

/// What is left of `span` above `part`.
pub(super) fn after(part: Span, span: Span) -> Option<Span> {
    Span::between(part.end(), span.end())
}
