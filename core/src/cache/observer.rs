//! Telling a profiler what the slow paths do.

use super::{Limit, Misses};
use crate::Span;

/// It is told of each registration and each deregistration, with no lock held, and never of a hit.
pub trait Observer: Sync {
    /// The time, in any unit.
    fn now(&self) -> u64;

    /// A pin of `asked` has registered `region`, which took from `since` on. `reason` counts only that pin.
    fn registered(&self, asked: Span, region: Span, reason: Misses, since: u64);

    /// `region` has been deregistered, which took from `since` on.
    fn deregistered(&self, region: Span, end: End, since: u64);
}

/// Why a region has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It was idle, and this was in another's way.
    Evicted(Limit),
    /// It was invalidated or merged.
    Invalidated,
    /// It was not to outlast its leases.
    Unleased,
}
