//! Staying clear of `vm.max_map_count`.
//!
//! A watched mapping no longer merges with its neighbours, so each watch can cost two mappings.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pindown_hal::{Census, error, host};

use crate::diagnostics::Fallbacks;

/// Says no to watches while the process has over half of the mappings that it may have.
///
/// It counts them once in a sixteenth of the limit of watches, and each watch does a bounded part of that.
#[derive(Debug, Default)]
pub(super) struct Headroom {
    /// The watches until the next count, and the count that is under way.
    counting: Mutex<(usize, Option<Census>)>,
    /// Relaxed: it guards no memory, and a late value costs a few watches.
    is_crowded: AtomicBool,
}

impl Headroom {
    /// Makes a whole count, so that the first watch need not wait for one.
    pub(super) fn count(&self, fallbacks: &Fallbacks) {
        while self.step(fallbacks) {}
    }

    pub(super) fn allows_watch(&self, fallbacks: &Fallbacks) -> bool {
        self.step(fallbacks);
        !self.is_crowded.load(Relaxed)
    }

    /// Returns whether a count is under way.
    fn step(&self, fallbacks: &Fallbacks) -> bool {
        let Ok(mut counting) = self.counting.try_lock() else { return false };
        if let Some(watches) = counting.0.checked_sub(1) {
            counting.0 = watches;
            return false;
        }
        let count =
            match counting.1.take().map_or_else(Census::new, Ok).map(|mut it| (it.step(), it)) {
                Ok((Ok(None), census)) => return counting.1.replace(census).is_none(),
                // The thread that began it has ended, so the next watch begins again.
                Ok((Err(_), _)) => return false,
                Ok((Ok(Some(count)), _)) => count,
                Err(_) => usize::MAX,
            };
        let limit = host::max_map_count();
        counting.0 = limit / 16;
        drop(counting);
        let is_crowded = count > limit / 2;
        if !self.is_crowded.swap(is_crowded, Relaxed) && is_crowded {
            fallbacks.report(error!(
                Unavailable,
                "not watching more memory: the process has over half of the {limit} mappings that \
                 vm.max_map_count allows",
                "raise it, or use monitor=hooks"
            ));
        }
        false
    }
}
