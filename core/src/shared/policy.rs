//! How large a node's pool should be.

/// The rule for a shared pool's size: so much for each process, held between two bounds.
///
/// ```
/// use pindown_core::shared::{Bound, SizePolicy};
///
/// let size = |processes| SizePolicy::DEFAULT.size_for(processes);
/// assert_eq!([1, 4, 5, 16, u64::MAX].map(|n| size(n).bytes >> 20), [128, 128, 160, 512, 512]);
/// assert_eq!([3, 5, 17].map(|n| size(n).bound), [Some(Bound::Min), None, Some(Bound::Max)]);
///
/// let mut policy = SizePolicy::DEFAULT;
/// policy.min_size = 6 << 30;
/// let raised = policy.size_for(1000);
/// assert_eq!((raised.bytes, raised.max_was_raised), (6 << 30, true));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizePolicy {
    /// Bytes for each process on the node.
    pub per_peer_size: u64,
    /// The least. It wins over `max_size`.
    pub min_size: u64,
    /// The most.
    pub max_size: u64,
}

/// One of a [`SizePolicy`]'s bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    /// `min_size`.
    Min,
    /// `max_size`.
    Max,
}

/// What a [`SizePolicy`] comes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolSize {
    /// The size.
    pub bytes: u64,
    /// The bound that changed it, if one did.
    pub bound: Option<Bound>,
    /// Whether `max_size` was below `min_size`, which deserves a warning.
    pub max_was_raised: bool,
}

impl SizePolicy {
    /// 32 MiB each, between 128 MiB and 512 MiB.
    pub const DEFAULT: Self =
        Self { per_peer_size: 32 << 20, min_size: 128 << 20, max_size: 512 << 20 };

    /// The size for a node with this many processes.
    pub const fn size_for(&self, processes: u64) -> PoolSize {
        let max_was_raised = self.min_size > self.max_size;
        let max = if max_was_raised { self.min_size } else { self.max_size };
        let (bytes, bound) = match self.per_peer_size.checked_mul(processes) {
            Some(bytes) if bytes < self.min_size => (self.min_size, Some(Bound::Min)),
            Some(bytes) if bytes <= max => (bytes, None),
            _ => (max, Some(Bound::Max)),
        };
        PoolSize { bytes, bound, max_was_raised }
    }
}
