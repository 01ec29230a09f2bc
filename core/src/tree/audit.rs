//! The tree's invariants, spelled out.

use core::ops::RangeInclusive;

use super::{LEFT, Node, RIGHT};
use crate::conformance::{Violation, require};

pub(super) fn subtree(
    nodes: &[Node],
    id: u32,
    parent: u32,
    starts: RangeInclusive<usize>,
) -> Result<usize, Violation> {
    let Some(node) = nodes.get(id as usize) else { return Ok(0) };
    let [left, right] = node.children.map(|child| *nodes.get(child as usize).unwrap_or(&Node::VACANT));
    require(node.parent == parent, "a node names its parent")?;
    require(starts.contains(&node.start), "nodes are ordered by start")?;
    require(node.height == 1 + left.height.max(right.height), "heights are current")?;
    require(left.height.abs_diff(right.height) < 2, "siblings are balanced")?;
    require(node.reach == node.end.max(left.reach).max(right.reach), "reaches are current")?;
    Ok(1 + subtree(nodes, node.children[LEFT], id, *starts.start()..=node.start)?
        + subtree(nodes, node.children[RIGHT], id, node.start..=*starts.end())?)
}
