//! Insertion, removal, and the rotations that keep the tree balanced.
//!
//! Inlining is forced only in hosted builds, since on bare metal size matters more than the time of a miss.

use super::{LEFT, Lean, NIL, Node, RIGHT};
use crate::Span;

pub(super) struct Editor<'t> {
    pub(super) nodes: &'t mut [Node],
    pub(super) root: &'t mut u32,
}

impl Editor<'_> {
    pub(super) fn insert(mut self, id: u32, span: Span) {
        let (start, end) = (span.start(), span.end());
        let (mut parent, mut side, mut at) = (NIL, LEFT, *self.root);
        while let Some(node) = self.nodes.get_mut(at as usize) {
            node.reach = node.reach.max(end);
            parent = at;
            // A branch is faster than a selection here, since buffers come in ascending or descending runs.
            (side, at) = match start < node.start {
                true => (core::hint::black_box(LEFT), node.children[LEFT]),
                false => (RIGHT, node.children[RIGHT]),
            };
        }
        *self.node(id) =
            Node { start, end, reach: end, children: [NIL; 2], parent, lean: Lean::Even };
        self.attach(parent, side, id);

        // The subtree on `side` of `parent` has grown.
        while let Some(node) = self.nodes.get_mut(parent as usize) {
            if node.lean == Lean::to(side) {
                self.rebalance(parent, side);
                return;
            }
            if node.lean != Lean::Even {
                node.lean = Lean::Even;
                return;
            }
            node.lean = Lean::to(side);
            (parent, side) = self.place_of(parent);
        }
    }

    pub(super) fn remove(mut self, id: u32) {
        let (mut parent, mut side) = self.place_of(id);
        let old = core::mem::take(self.node(id));
        let [left, right] = old.children;
        if left == NIL || right == NIL {
            self.attach(parent, side, left.min(right));
            self.shorten_reach(parent, old.end);
        } else {
            let mut heir = right;
            while self.node(heir).children[LEFT] != NIL {
                heir = self.node(heir).children[LEFT];
            }
            let Node { parent: above_heir, children: [_, orphan], end, .. } = *self.node(heir);
            self.attach(parent, side, heir);
            self.attach(heir, LEFT, left);
            // With the reach that the ancestors last saw, the heir can tell what changed for them.
            let node = self.node(heir);
            (node.lean, node.reach) = (old.lean, old.reach);
            (parent, side) = (heir, RIGHT);
            if heir != right {
                (parent, side) = (above_heir, LEFT);
                self.attach(above_heir, LEFT, orphan);
                self.attach(heir, RIGHT, right);
                self.shorten_reach(above_heir, end);
            }
            self.shorten_reach(heir, old.end);
        }

        // The subtree on `side` of `parent` has shrunk.
        while let Some(node) = self.nodes.get_mut(parent as usize) {
            if node.lean == Lean::Even {
                node.lean = Lean::to(1 - side);
                return;
            }
            if node.lean == Lean::to(side) {
                node.lean = Lean::Even;
            } else {
                parent = self.rebalance(parent, 1 - side);
                if self.node(parent).lean != Lean::Even {
                    return;
                }
            }
            (parent, side) = self.place_of(parent);
        }
    }

    /// Repairs reaches from `at` upward, after an entry that ended at `end` has left from below.
    #[inline]
    fn shorten_reach(&mut self, mut at: u32, end: usize) {
        while let Some(&Node { reach, parent, .. }) = self.nodes.get(at as usize) {
            if reach > end || self.refresh_reach(at) == reach {
                return;
            }
            at = parent;
        }
    }

    /// Mends `id`, whose `tall` side is two higher, and returns what then stands in its place.
    #[cfg_attr(feature = "unstable", inline(always))]
    fn rebalance(&mut self, id: u32, tall: usize) -> u32 {
        let (toward, away) = (Lean::to(tall), Lean::to(1 - tall));
        let child = self.node(id).children[tall];
        let Node { lean, children, .. } = *self.node(child);
        let (mut top, mut leans) = (child, [Lean::Even; 2]);
        if lean == Lean::Even {
            leans = [toward, away];
        } else if lean == away {
            top = children[1 - tall];
            match core::mem::replace(&mut self.node(top).lean, Lean::Even) {
                lean if lean == toward => leans[0] = away,
                lean if lean == away => leans[1] = toward,
                _ => {}
            }
            self.rotate(child, 1 - tall);
        }
        self.rotate(id, tall);
        self.node(id).lean = leans[0];
        self.node(child).lean = leans[1];
        top
    }

    /// Lifts the child on `side` into the place of `id`.
    #[cfg_attr(feature = "unstable", inline(always))]
    fn rotate(&mut self, id: u32, side: usize) {
        let (parent, place) = self.place_of(id);
        let Node { children, reach, .. } = *self.node(id);
        let lifted = children[side];
        let inner = self.node(lifted).children[1 - side];
        self.attach(id, side, inner);
        self.attach(lifted, 1 - side, id);
        self.attach(parent, place, lifted);
        self.node(lifted).reach = reach;
        self.refresh_reach(id);
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn refresh_reach(&mut self, id: u32) -> usize {
        let Node { children: [left, right], end, .. } = *self.node(id);
        let reach_of = |child: u32| self.nodes.get(child as usize).map_or(0, |node| node.reach);
        let reach = end.max(reach_of(left)).max(reach_of(right));
        self.node(id).reach = reach;
        reach
    }

    /// The parent of `id`, and the side on which it hangs there.
    #[cfg_attr(feature = "unstable", inline(always))]
    fn place_of(&mut self, id: u32) -> (u32, usize) {
        let parent = self.node(id).parent;
        let is_right =
            self.nodes.get(parent as usize).is_some_and(|node| node.children[RIGHT] == id);
        (parent, usize::from(is_right))
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn attach(&mut self, parent: u32, side: usize, child: u32) {
        match self.nodes.get_mut(parent as usize) {
            Some(node) => node.children[side] = child,
            None => *self.root = child,
        }
        if let Some(node) = self.nodes.get_mut(child as usize) {
            node.parent = parent;
        }
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn node(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
