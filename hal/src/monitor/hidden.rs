//! Keeping libibverbs' fork protection from outlasting the regions that it is for.
//!
//! Before Linux 5.12, or when a variable asks for it, the library marks registered pages `MADV_DONTFORK`, and
//! counts the marks by address. A cached region outlives the program's interest in it, so its memory may be
//! moved or unmapped with the mark on.
#![allow(unsafe_code, reason = "takes the marks off")]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use pindown_core::Span;

use crate::Tracker;

/// Relaxed, both: the program orders a pin before the calls on the same memory, and a hook runs on the thread
/// that deregisters.
static HAS_HIDDEN: AtomicBool = AtomicBool::new(false);
static DEREGISTERING: AtomicUsize = AtomicUsize::new(0);

/// Notes that `pages` may have been marked.
pub(crate) fn note(pages: Span) {
    HAS_HIDDEN.store(true, Relaxed);
    Tracker::existing().inspect(|tracker| tracker.record().hiding(pages));
}

/// Takes the marks off `source`, whose regions `mremap` is about to end. They would move with it for good, and
/// the call fails if they have split the mapping.
#[cfg(has_hooks)]
pub(crate) fn reveal(source: Span) {
    let reveal = |part: Span| {
        // SAFETY: it changes no contents.
        let _ = unsafe {
            crate::raw(libc::SYS_madvise, [part.start(), part.len(), libc::MADV_DOFORK as usize])
        };
    };
    if let Some(tracker) = Tracker::existing().filter(|_| HAS_HIDDEN.load(Relaxed)) {
        match tracker.space().lock() {
            Some(mut record) => record.take_hidden(source, reveal),
            None => reveal(source),
        }
    }
}

/// Runs a deregistration.
#[inline]
pub(crate) fn deregistering<T>(call: impl FnOnce() -> T) -> T {
    let _counted = HAS_HIDDEN.load(Relaxed).then(|| {
        DEREGISTERING.fetch_add(1, Relaxed);
        scopeguard::guard((), |()| _ = DEREGISTERING.fetch_sub(1, Relaxed))
    });
    call()
}

/// Corrects the `result` of taking marks off. If the library hears of a hole, it keeps its count, and then
/// never takes the mark off whatever is registered at those addresses later.
#[cfg(has_hooks)]
pub(crate) fn forgive_hole(result: isize) -> isize {
    if result == -libc::ENOMEM as isize && DEREGISTERING.load(Relaxed) != 0 { 0 } else { result }
}
