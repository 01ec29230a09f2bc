//! The walk behind covering and overlap queries.

use super::{LEFT, NIL, Node, RIGHT};
use crate::Span;

/// The entries that a query found, as `(id, span)` in order of their start.
///
/// The first costs O(log n). All k cost O(log n + k) when they are neighbours in that order, and
/// O(log n) more for each run of shorter entries that lies between two of them.
#[derive(Debug)]
pub struct Matches<'t> {
    nodes: &'t [Node],
    max_start: usize,
    min_end: usize,
    next: u32,
}

impl<'t> Matches<'t> {
    #[inline]
    pub(super) fn new(nodes: &'t [Node], root: u32, max_start: usize, min_end: usize) -> Self {
        let mut matches = Self { nodes, max_start, min_end, next: NIL };
        if matches.reaches(root) {
            matches.next = matches.first_under(root);
        }
        matches
    }

    /// The first entry, without looking for the second.
    #[inline]
    #[cfg(feature = "unstable")]
    pub(crate) fn first(self) -> Option<(u32, Span)> {
        self.nodes
            .get(self.next as usize)
            .map(|node| (self.next, Span::stored(node.start, node.end)))
    }

    #[inline]
    fn reaches(&self, id: u32) -> bool {
        self.nodes.get(id as usize).is_some_and(|node| node.reach >= self.min_end)
    }

    /// The first entry under `at` that ends late enough, unless it starts too late: then all the
    /// following ones do.
    #[inline]
    fn first_under(&self, mut at: u32) -> u32 {
        while let Some(node) = self.nodes.get(at as usize) {
            if self.reaches(node.children[LEFT]) {
                at = node.children[LEFT];
            } else if node.start > self.max_start {
                break;
            } else if node.end >= self.min_end {
                return at;
            } else {
                at = node.children[RIGHT];
            }
        }
        NIL
    }

    fn after(&self, mut at: u32) -> Option<u32> {
        let mut node = self.nodes.get(at as usize)?;
        while !self.reaches(node.children[RIGHT]) {
            loop {
                let child = core::mem::replace(&mut at, node.parent);
                node = self.nodes.get(at as usize)?;
                if node.children[LEFT] == child {
                    break;
                }
            }
            if node.start > self.max_start {
                return None;
            }
            if node.end >= self.min_end {
                return Some(at);
            }
        }
        Some(self.first_under(node.children[RIGHT]))
    }
}

impl Iterator for Matches<'_> {
    type Item = (u32, Span);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let id = self.next;
        let node = self.nodes.get(id as usize)?;
        self.next = self.after(id).unwrap_or(NIL);
        Some((id, Span::stored(node.start, node.end)))
    }
}
