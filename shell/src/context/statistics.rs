//! What a context has done, and what it had to do without.

use crate::{CacheStatistics, Error, Monitor};

/// The state of a [`Context`](crate::Context).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Hits, misses and what is pinned, on the first rail.
    pub cache: CacheStatistics,
    /// Hits, misses and what is pinned, for each rail.
    pub rails: Vec<CacheStatistics>,
    /// What registers memory on the first rail: `verbs`, `libfabric`, `io_uring`, `mlock` or `custom`.
    pub backend: &'static str,
    /// The monitor that is at work now.
    pub monitor: Monitor,
    /// Whether regions stay cached after their last lease.
    pub leave_pinned: bool,
    /// Whether fragments do.
    pub leave_pinned_pipeline: bool,
    /// Each thing that was tried and could not be had, with the reason. They are logged too.
    pub fallbacks: Vec<String>,
    /// The entries of `fallbacks` as errors, whose reason and remedy can be read apart.
    pub fallback_errors: Vec<Error>,
}
