//! The tree's invariants, spelled out.

use core::ops::RangeInclusive;

use super::{LEFT, Lean, Node, RIGHT};
use crate::base::error::{Violation, require};

#[derive(Default)]
pub(super) struct Subtree {
    pub(super) entries: usize,
    height: i32,
    reach: usize,
}

pub(super) fn subtree(
    nodes: &[Node],
    id: u32,
    parent: u32,
    starts: RangeInclusive<usize>,
) -> Result<Subtree, Violation> {
    let Some(node) = nodes.get(id as usize) else { return Ok(Subtree::default()) };
    require(node.parent == parent, "a node names its parent")?;
    require(starts.contains(&node.start), "nodes are ordered by start")?;
    let left = subtree(nodes, node.children[LEFT], id, *starts.start()..=node.start)?;
    let right = subtree(nodes, node.children[RIGHT], id, node.start..=*starts.end())?;
    let lean = (node.lean, right.height - left.height);
    require(
        matches!(lean, (Lean::Left, -1) | (Lean::Even, 0) | (Lean::Right, 1)),
        "nodes are balanced",
    )?;
    require(node.reach == node.end.max(left.reach).max(right.reach), "reaches are current")?;
    let (entries, height) = (1 + left.entries + right.entries, 1 + left.height.max(right.height));
    Ok(Subtree { entries, height, reach: node.reach })
}
