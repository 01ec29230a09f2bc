//! Staying clear of `vm.max_map_count`.
//!
//! A watched mapping no longer merges with its neighbours, so each watch can cost two mappings.

use std::ops::ControlFlow;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pindown_hal::{Census, Mappings, error, host};

use crate::diagnostics::Fallbacks;

/// For the whole process. Relaxed: they guard no memory, and a late value costs a few watches.
static WATCHES_UNTIL_COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_CROWDED: AtomicBool = AtomicBool::new(false);

/// Says no to watches while the process has over half of the mappings that it may have.
///
/// It counts them once in a sixteenth of the limit of watches, and each watch does a bounded part of that.
#[derive(Debug, Default)]
pub(super) struct Headroom(Mutex<Option<Census>>);

impl Headroom {
    /// Makes a whole count if one is due, so that the first watch need not wait for one.
    pub(super) fn count(&self, mappings: &Mappings, fallbacks: &Fallbacks) {
        while self.step(mappings, fallbacks) {}
    }

    pub(super) fn allows_watch(&self, mappings: &Mappings, fallbacks: &Fallbacks) -> bool {
        self.step(mappings, fallbacks);
        !IS_CROWDED.load(Relaxed)
    }

    /// Returns whether a count is under way.
    fn step(&self, mappings: &Mappings, fallbacks: &Fallbacks) -> bool {
        let left = WATCHES_UNTIL_COUNT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        let Ok(mut unfinished) = self.0.try_lock() else { return false };
        let (begun, Err(_)) = (unfinished.take(), left) else { return false };
        let count = match begun.map_or_else(Census::new, Ok).and_then(|mut it| Ok((it.step()?, it)))
        {
            Ok((None, census)) => return unfinished.replace(census).is_none(),
            Ok((Some(count @ 1..), _)) => count,
            _ => {
                let mut count = 0;
                let counted =
                    mappings.visit_all(|_| (count += 1, ControlFlow::<()>::Continue(())).1);
                counted.map_or(usize::MAX, |_| count)
            }
        };
        let limit = host::max_map_count();
        WATCHES_UNTIL_COUNT.store(limit / 16, Relaxed);
        drop(unfinished);
        let is_crowded = count > limit / 2;
        if !IS_CROWDED.swap(is_crowded, Relaxed) && is_crowded {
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
