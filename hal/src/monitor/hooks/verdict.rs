//! What is known to go round the hooks, and whether there is code of which nothing is known yet.
//!
//! A forked child inherits all of it. SeqCst throughout: each word is ordered with an event in the
//! journal, or with a system call.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use pindown_core::Span;
use pindown_core::journal::Event;

use super::Hazard;
use crate::Tracker;
use crate::monitor::holes::Holes;

/// The first cause of each hazard. They last, since the code may have left mappings or a ring behind.
static DISCARDS: OnceLock<String> = OnceLock::new();
static REMAPS: OnceLock<String> = OnceLock::new();
static HAS_RING: AtomicBool = AtomicBool::new(false);

/// How often a file may have become executable. It starts above a survey's count.
static ARRIVALS: AtomicUsize = AtomicUsize::new(1);
/// How many of those times were new mappings.
static LOADS: AtomicUsize = AtomicUsize::new(0);
/// Where the latest of those start.
static LOADED_AT: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; _];
/// How many times code was patched, and the starts and ends of that code. Later ones widen earlier ones.
static PATCHES: AtomicUsize = AtomicUsize::new(0);
static PATCHED: [(AtomicUsize, AtomicUsize); 64] =
    [const { (AtomicUsize::new(usize::MAX), AtomicUsize::new(0)) }; _];

/// The worst that is known, and its cause.
#[inline]
pub(super) fn current() -> (Hazard, &'static str) {
    match (REMAPS.get(), DISCARDS.get()) {
        (Some(cause), _) => (Hazard::Remaps, cause),
        (_, Some(cause)) => (Hazard::Discards, cause),
        _ if HAS_RING.load(SeqCst) => {
            (Hazard::Discards, "the program uses an io_uring, which can discard pages")
        }
        _ => (Hazard::None, ""),
    }
}

pub(super) fn note(hazard: Hazard, cause: impl FnOnce() -> String) {
    match hazard {
        Hazard::None => {}
        Hazard::Discards => _ = DISCARDS.set(cause()),
        Hazard::Remaps => _ = REMAPS.set(cause()),
    }
}

/// Notes that the program is about to submit to an io_uring. This is safe inside a hook.
#[inline]
pub(super) fn note_ring() {
    /// Until it is set, a second thread cannot rely on the first one's event.
    static IS_TOLD: AtomicBool = AtomicBool::new(false);
    if !IS_TOLD.load(SeqCst) {
        HAS_RING.store(true, SeqCst);
        tell(Span::ALL);
        IS_TOLD.store(true, SeqCst);
    }
}

/// Notes that `code` has become executable, and may be a file's. This is safe inside a hook.
pub(super) fn note_arrival(code: Span, is_new_mapping: bool) {
    if is_new_mapping {
        LOADED_AT[LOADS.fetch_add(1, SeqCst) % LOADED_AT.len()].store(code.start(), SeqCst);
    }
    ARRIVALS.fetch_add(1, SeqCst);
    // The event only makes the caches ask whether the survey is complete.
    tell(code);
}

fn tell(suspected: Span) {
    let tracker = Tracker::existing();
    Holes::distrust_all_but(tracker.map(|tracker| tracker.holes));
    tracker.inspect(|tracker| tracker.journal().record(Event::Suspected(suspected)));
}

#[inline]
pub(super) fn arrivals() -> usize {
    ARRIVALS.load(SeqCst)
}

pub(super) fn loads() -> usize {
    LOADS.load(SeqCst)
}

/// Where each of those `loads` was, unless they are too many.
pub(super) fn places_of(loads: Range<usize>) -> Option<Vec<usize>> {
    (loads.len() <= LOADED_AT.len())
        .then(|| loads.map(|it| LOADED_AT[it % LOADED_AT.len()].load(SeqCst)).collect())
}

pub(super) fn note_patch(code: Span) {
    if !PATCHED
        .iter()
        .any(|(start, end)| (start.load(SeqCst), end.load(SeqCst)) == (code.start(), code.end()))
    {
        let (start, end) = &PATCHED[PATCHES.fetch_add(1, SeqCst) % PATCHED.len()];
        start.fetch_min(code.start(), SeqCst);
        end.fetch_max(code.end(), SeqCst);
    }
}

/// Whether `pages` may hold hooks. This is safe inside a hook.
#[inline]
pub(super) fn may_be_patched(pages: Span) -> bool {
    let mut all = PATCHED.iter().take(PATCHES.load(SeqCst));
    all.any(|(start, end)| start.load(SeqCst) < pages.end() && pages.start() < end.load(SeqCst))
}
