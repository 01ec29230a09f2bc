//! Staying clear of `vm.max_map_count`.
//!
//! A watched mapping no longer merges with its neighbours, so each watch can cost two mappings.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use pindown_hal::{Mappings, error, host};

use crate::diagnostics::Fallbacks;

/// For the whole process. Relaxed: they guard no memory, and a late value costs a few watches.
static WATCHES_UNTIL_COUNT: AtomicUsize = AtomicUsize::new(0);
static IS_CROWDED: AtomicBool = AtomicBool::new(false);

/// Whether one more watch is affordable. It counts the mappings once in a sixteenth of the limit
/// of calls, which spreads the cost to a constant, and says no above half of the limit.
pub(super) fn allows_watch(mappings: &Mappings, fallbacks: &Fallbacks) -> bool {
    if WATCHES_UNTIL_COUNT.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err() {
        let (limit, mut count) = (host::max_map_count(), 0);
        WATCHES_UNTIL_COUNT.store(limit / 16, Relaxed);
        let counted = mappings.visit_all(|_| {
            count += 1;
            ControlFlow::<()>::Continue(())
        });
        let is_crowded = counted.is_err() || count > limit / 2;
        if IS_CROWDED.swap(is_crowded, Relaxed) != is_crowded && is_crowded {
            fallbacks.report(error!(
                Unavailable,
                "not watching more memory: the process has over half of the {limit} mappings that \
                 vm.max_map_count allows",
                "raise it, or use monitor=hooks"
            ));
        }
    }
    !IS_CROWDED.load(Relaxed)
}
