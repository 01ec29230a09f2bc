//! A balanced interval tree in caller-supplied storage.

mod audit;
mod balance;
mod search;

pub use search::Matches;

use bytemuck::Zeroable;

use crate::Span;
use crate::base::error::explain;

/// No node. It is past the end of the storage, so a bounds check doubles as the test for it.
const NIL: u32 = u32::MAX;
const LEFT: usize = 0;
const RIGHT: usize = 1;

/// Room for one entry of an [`IntervalTree`].
#[derive(Clone, Copy, Debug, Default, Zeroable)]
pub struct Node {
    start: usize,
    end: usize,
    /// The highest `end` in this subtree.
    reach: usize,
    children: [u32; 2],
    parent: u32,
    lean: Lean,
}

/// Which subtree of a node is the higher, by one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Zeroable)]
#[repr(u32)]
enum Lean {
    #[default]
    Vacant = 0,
    Left,
    Right,
    Even,
}

impl Lean {
    #[inline(always)]
    fn to(side: usize) -> Self {
        if side == LEFT { Self::Left } else { Self::Right }
    }
}

impl Node {
    /// A node that is in no tree. It is all zeros.
    pub const VACANT: Self =
        Self { start: 0, end: 0, reach: 0, children: [0; 2], parent: 0, lean: Lean::Vacant };
}

/// Why a tree refused a change. It is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The storage has no such node.
    OutOfRange(u32),
    /// The node is in the tree already.
    Occupied(u32),
}

explain!(Error {
    Self::OutOfRange(id) => ("node {id} is past the end of the tree's storage"), "supply more nodes";
    Self::Occupied(id) => ("node {id} is in the tree already"), "remove it first";
});

/// Spans that may overlap, ordered by their start.
///
/// It is an AVL tree in which each node also knows the highest end below it, so that a search
/// skips the subtrees that stop short. An entry is named by the index of its node, which the
/// caller picks and can use for arrays of its own.
///
/// ```
/// use pindown_core::Span;
/// use pindown_core::tree::{IntervalTree, Node};
///
/// let span = |start, end| Span::between(start, end).unwrap();
/// let mut tree = IntervalTree::new([Node::VACANT; 4]);
/// tree.insert(0, span(10, 30))?;
/// tree.insert(3, span(20, 50))?;
/// assert!(tree.overlapping(span(25, 40)).map(|(id, _)| id).eq([0, 3]));
/// assert!(tree.covering(span(25, 40)).map(|(id, _)| id).eq([3]));
/// # Ok::<(), pindown_core::tree::Error>(())
/// ```
#[derive(Debug)]
pub struct IntervalTree<S> {
    nodes: S,
    root: u32,
}

impl<S: AsRef<[Node]> + AsMut<[Node]>> IntervalTree<S> {
    /// An empty tree over vacant `nodes`, fewer than 2^32, of which it touches only those that
    /// are inserted.
    pub const fn new(nodes: S) -> Self {
        Self { nodes, root: NIL }
    }

    /// Enters `span` as `id`. O(log n).
    pub fn insert(&mut self, id: u32, span: Span) -> Result<(), Error> {
        match self.nodes.as_ref().get(id as usize) {
            None => return Err(Error::OutOfRange(id)),
            Some(node) if node.lean != Lean::Vacant => return Err(Error::Occupied(id)),
            Some(_) => {}
        }
        self.editor().insert(id, span);
        Ok(())
    }

    /// Takes `id` out and returns its span, if it was in. O(log n).
    pub fn remove(&mut self, id: u32) -> Option<Span> {
        let span = self.get(id)?;
        self.editor().remove(id);
        Some(span)
    }

    /// The span of `id`, if it is in the tree. O(1).
    pub fn get(&self, id: u32) -> Option<Span> {
        let node = self.nodes.as_ref().get(id as usize)?;
        (node.lean != Lean::Vacant).then(|| Span::stored(node.start, node.end))
    }

    /// The entries that share an address with `span`.
    pub fn overlapping(&self, span: Span) -> Matches<'_> {
        Matches::new(self.nodes.as_ref(), self.root, span.end() - 1, span.start() + 1)
    }

    /// The entries that hold all of `span`.
    pub fn covering(&self, span: Span) -> Matches<'_> {
        Matches::new(self.nodes.as_ref(), self.root, span.start(), span.end())
    }

    /// Checks order, balance, links and reach, and counts the entries. O(n).
    pub fn audit(&self) -> Result<usize, crate::base::error::Violation> {
        audit::subtree(self.nodes.as_ref(), self.root, NIL, 0..=usize::MAX).map(|all| all.entries)
    }

    /// The highest end of the entries that start below `address`, or 0. O(log n).
    #[cfg(feature = "unstable")]
    pub(crate) fn reach_below(&self, address: usize) -> usize {
        let (nodes, mut at, mut reach) = (self.nodes.as_ref(), self.root, 0);
        while let Some(&Node { start, end, children, .. }) = nodes.get(at as usize) {
            if start < address {
                let left = nodes.get(children[LEFT] as usize).map_or(0, |it| it.reach);
                reach = reach.max(end).max(left);
            }
            at = children[usize::from(start < address)];
        }
        reach
    }

    /// To add vacant nodes at the end.
    pub(crate) fn nodes_mut(&mut self) -> &mut S {
        &mut self.nodes
    }

    fn editor(&mut self) -> balance::Editor<'_> {
        balance::Editor { nodes: self.nodes.as_mut(), root: &mut self.root }
    }
}
