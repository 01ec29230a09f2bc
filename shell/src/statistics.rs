//! What a context has done, and what it had to do without.

use std::fmt::Display;
use std::sync::Mutex;

use pindown_hal::locked;

use crate::{CacheStatistics, Monitor};

/// The state of a [`Context`](crate::Context).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Hits, misses and what is pinned, on the first rail.
    pub cache: CacheStatistics,
    /// The same for every rail.
    pub rails: Vec<CacheStatistics>,
    /// The monitor that is at work now.
    pub monitor: Monitor,
    /// Whether regions stay cached after their last lease.
    pub leave_pinned: bool,
    /// Whether fragments do.
    pub leave_pinned_pipeline: bool,
    /// Each thing that was tried and could not be had, with the reason. They are logged too.
    pub fallbacks: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Fallbacks(Mutex<Vec<String>>);

impl Fallbacks {
    pub(crate) fn report(&self, message: impl Display) {
        let message = message.to_string();
        log::warn!("{message}");
        locked(&self.0).push(message);
    }

    pub(crate) fn all(&self) -> Vec<String> {
        locked(&self.0).clone()
    }
}
