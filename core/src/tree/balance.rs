//! Insertion, removal, and the rotations that keep the tree balanced.

use super::{LEFT, NIL, Node, RIGHT};
use crate::Span;

pub(super) struct Editor<'t> {
    pub(super) nodes: &'t mut [Node],
    pub(super) root: &'t mut u32,
}

impl Editor<'_> {
    pub(super) fn insert(&mut self, id: u32, span: Span) {
        let (start, end) = (span.start(), span.end());
        let (mut parent, mut side, mut at) = (NIL, LEFT, *self.root);
        while let Some(node) = self.nodes.get_mut(at as usize) {
            node.reach = node.reach.max(end);
            side = usize::from(start >= node.start);
            (parent, at) = (at, node.children[side]);
        }
        *self.node(id) = Node { start, end, reach: end, children: [NIL; 2], parent, height: 1 };
        match self.nodes.get_mut(parent as usize) {
            Some(node) => node.children[side] = id,
            None => *self.root = id,
        }
        self.retrace(parent);
    }

    pub(super) fn remove(&mut self, id: u32) {
        let old = core::mem::take(self.node(id));
        let [left, right] = old.children;
        if left == NIL || right == NIL {
            self.replace(old.parent, id, left.min(right));
            return self.retrace(old.parent);
        }

        let mut heir = right;
        while self.node(heir).children[LEFT] != NIL {
            heir = self.node(heir).children[LEFT];
        }
        let mut shortened = heir;
        if heir != right {
            let Node { parent, children, .. } = *self.node(heir);
            shortened = parent;
            self.attach(parent, LEFT, children[RIGHT]);
            self.attach(heir, RIGHT, right);
        }
        self.attach(heir, LEFT, left);
        self.replace(old.parent, id, heir);
        // With the figures that the ancestors last saw, `retrace` can tell what changed for them.
        let node = self.node(heir);
        (node.height, node.reach) = (old.height, old.reach);
        self.retrace(shortened);
        self.retrace(heir);
    }

    /// Repairs heights, reaches and balance from `at` upward, until nothing changes.
    fn retrace(&mut self, mut at: u32) {
        while let Some(&Node { height, reach, parent, .. }) = self.nodes.get(at as usize) {
            if self.rebalance(at) == (height, reach) {
                return;
            }
            at = parent;
        }
    }

    /// Returns the height and reach of the subtree that then stands in the place of `id`.
    #[inline]
    fn rebalance(&mut self, id: u32) -> (u32, usize) {
        let children = self.node(id).children;
        let heights = children.map(|child| self.figures(child).0);
        if heights[LEFT].abs_diff(heights[RIGHT]) < 2 {
            return self.refresh(id);
        }
        let tall = usize::from(heights[RIGHT] > heights[LEFT]);
        let below = self.node(children[tall]).children;
        if self.figures(below[1 - tall]).0 > self.figures(below[tall]).0 {
            self.rotate(children[tall], 1 - tall);
        }
        self.rotate(id, tall)
    }

    /// Lifts the child on `side` into the place of `id`.
    fn rotate(&mut self, id: u32, side: usize) -> (u32, usize) {
        let Node { parent, children, .. } = *self.node(id);
        let lifted = children[side];
        let inner = self.node(lifted).children[1 - side];
        self.attach(id, side, inner);
        self.attach(lifted, 1 - side, id);
        self.replace(parent, id, lifted);
        self.refresh(id);
        self.refresh(lifted)
    }

    #[inline]
    fn refresh(&mut self, id: u32) -> (u32, usize) {
        let [left, right] = self.node(id).children.map(|child| self.figures(child));
        let node = self.node(id);
        node.height = 1 + left.0.max(right.0);
        node.reach = node.end.max(left.1).max(right.1);
        (node.height, node.reach)
    }

    #[inline]
    fn figures(&self, id: u32) -> (u32, usize) {
        self.nodes.get(id as usize).map_or((0, 0), |node| (node.height, node.reach))
    }

    #[inline]
    fn attach(&mut self, parent: u32, side: usize, child: u32) {
        match self.nodes.get_mut(parent as usize) {
            Some(node) => node.children[side] = child,
            None => *self.root = child,
        }
        if let Some(node) = self.nodes.get_mut(child as usize) {
            node.parent = parent;
        }
    }

    #[inline]
    fn replace(&mut self, parent: u32, old: u32, new: u32) {
        let on_right = self.nodes.get(parent as usize).is_some_and(|n| n.children[RIGHT] == old);
        self.attach(parent, usize::from(on_right), new);
    }

    #[inline]
    fn node(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
