//! The rails of a host, and the policy for using them.

use super::split::Split;
use crate::Span;
use crate::cache::Error;

/// How many rails there can be.
pub const MAX_RAILS: usize = 32;
/// How many of them one message can use.
pub const MAX_PER_REQUEST: usize = 4;
/// How many fragments of one message can be registered at a time.
pub const MAX_DEPTH: usize = 16;

/// What a rail can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// In Mbit/s. If any rail's is 0, for unknown, all count as equal.
    pub bandwidth: u32,
    /// A remainder below this is not split further.
    pub min_piece: u32,
    /// The largest piece, which is above 0.
    #[doc(alias = "max_msg_sz")]
    pub max_piece: u32,
    /// Whether a peer names a byte by its offset in the region, and not by its virtual address.
    #[doc(alias = "FI_MR_VIRT_ADDR")]
    pub is_zero_based: bool,
}

impl Link {
    /// Unknown bandwidth, virtual addresses, and pieces from 8 KiB to 1 GiB.
    pub const UNKNOWN: Self =
        Self { bandwidth: 0, min_piece: 8 << 10, max_piece: 1 << 30, is_zero_based: false };

    /// What a peer calls the byte at `address`, when it uses the key of `region` over this link.
    #[inline]
    pub const fn remote_address(&self, address: usize, region: Span) -> u64 {
        address.wrapping_sub(if self.is_zero_based { region.start() } else { 0 }) as u64
    }
}

/// When to register what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// Rails for one message, from 1 to [`MAX_PER_REQUEST`].
    pub max_rdma_per_request: usize,
    /// Whether to register whole messages and keep them.
    pub leave_pinned: bool,
    /// Whether to keep fragments.
    pub leave_pinned_pipeline: bool,
    /// A larger message that is not registered goes as fragments.
    pub min_pipeline_size: usize,
    /// The size of a fragment. It is rounded down to pages, and to what the rails and limits allow.
    pub fragment_size: usize,
    /// Fragments at a time, from 1 to [`MAX_DEPTH`].
    pub pipeline_depth: usize,
}

impl Policy {
    /// Four rails, `leave_pinned`, and above 256 KiB four fragments of 1 MiB.
    pub const DEFAULT: Self = Self {
        max_rdma_per_request: MAX_PER_REQUEST,
        leave_pinned: true,
        leave_pinned_pipeline: false,
        min_pipeline_size: 256 << 10,
        fragment_size: 1 << 20,
        pipeline_depth: 4,
    };
}

/// A checked [`Policy`] and the [`Link`] of each rail.
#[derive(Clone, Debug)]
pub struct Network {
    /// Their bandwidths are never 0.
    pub(super) links: heapless::Vec<Link, MAX_RAILS>,
    /// A bit for each rail.
    pub(super) all: u32,
    /// For each first rail, how a message is shared if every rail serves.
    pub(super) splits: heapless::Vec<Split, MAX_RAILS>,
    pub(super) policy: Policy,
}

impl Network {
    /// Refuses values that are out of range.
    pub fn new(links: &[Link], policy: Policy) -> Result<Self, Error> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(Error::Config(rule)) };
        require((1..=MAX_RAILS).contains(&links.len()), "there must be 1 to 32 rails")?;
        require(
            links.iter().all(|link| link.max_piece != 0),
            "a rail's max_piece must be above 0",
        )?;
        require(
            (1..=MAX_PER_REQUEST).contains(&policy.max_rdma_per_request),
            "max_rdma_per_request must be from 1 to 4",
        )?;
        require(
            (1..=MAX_DEPTH).contains(&policy.pipeline_depth),
            "pipeline_depth must be from 1 to 16",
        )?;
        require(policy.fragment_size != 0, "fragment_size must be above 0")?;
        let is_known = links.iter().all(|link| link.bandwidth != 0);
        let links: heapless::Vec<_, _> = links
            .iter()
            .map(|&link| if is_known { link } else { Link { bandwidth: 1, ..link } })
            .collect();
        let all = u32::MAX >> (MAX_RAILS - links.len());
        let split_from =
            |first| Split::new(&links, rotation(first, all).take(policy.max_rdma_per_request));
        Ok(Self { splits: (0..links.len()).map(split_from).collect(), links, all, policy })
    }

    /// Whether `split` has enough of the bandwidth of `rails`.
    #[inline]
    pub(super) fn is_worth_using(&self, split: &Split, rails: u32) -> bool {
        let bandwidths = members(rails).map(|rail| u64::from(self.links[rail].bandwidth));
        self.policy.leave_pinned || 2 * split.bandwidth >= bandwidths.sum()
    }

    /// What it was made with.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }
}

/// The numbers of the bits that are set in `rails`.
pub(super) fn members(rails: u32) -> impl Iterator<Item = usize> + Clone {
    let rests = core::iter::successors(Some(rails), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

/// Each of `rails`, which are not none, from the one whose `turn` it is.
pub(super) fn rotation(turn: usize, rails: u32) -> impl Iterator<Item = usize> {
    let count = rails.count_ones() as usize;
    members(rails).cycle().skip(turn % count).take(count)
}
