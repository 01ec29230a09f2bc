//! Starting and ending the kernel's watches, so that the program's own calls do not notice them.
//!
//! A watched mapping does not merge with an unwatched one, and `mremap` takes only a range within
//! one mapping. So a watch covers a whole mapping, and whatever is likely to join it later.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pindown_core::Span;
use pindown_core::cache::Unwatched;
use pindown_core::unstable::System;
use pindown_hal::{Userfaultfd, host};

use super::sources::{Scope, Sources};
use crate::settings::Monitor;

/// glibc reserves this much for a thread's heap. A larger reservation is taken to be unrelated.
const LARGEST_RESERVATION: usize = 64 << 20;
/// Ending a watch walks its page tables. `revoke` does that for this much, or 16 times its range.
const CHEAP_TO_END: usize = 16 << 20;

/// Watching the last page of the heap of `brk` splits the heap when it next grows. After this many
/// times, a buffer there is registered for each use until the heap has grown past it.
const MOST_HEAP_SPLITS: usize = 16;
/// For the whole process: how often, and the last such end. Relaxed: they guard no memory.
static HEAP_SPLITS: AtomicUsize = AtomicUsize::new(0);
static SPLIT_AT: AtomicUsize = AtomicUsize::new(0);

/// Why this kernel's userfaultfd would leave stale keys by itself, if it would.
pub(super) fn inexactness(userfaultfd: &Userfaultfd) -> Option<&'static str> {
    match (userfaultfd.is_probe_sound(), host::mprotect_moves_pinned_pages()) {
        (false, _) => Some("this kernel can hide one pending unmap behind another"),
        (_, true) => Some("this kernel moves pinned pages after mprotect, and does not report it"),
        _ => None,
    }
}

/// Has the kernel watch the mappings under `pages`, which may be of known origin.
pub(super) fn watch(
    sources: &Sources,
    pages: Span,
    scope: Scope,
    is_known: bool,
) -> Result<(), Unwatched> {
    if !sources.headroom.allows_watch(&sources.mappings, &sources.fallbacks) {
        return Err(Unwatched::Refused);
    }
    let attempt = || {
        sources.admit(pages, scope, |part, mapping| match is_known {
            // The hooks extend the watch as the mapping grows.
            true => sources.tracker.record().watch_known(part, mapping),
            false => watch_with_room_to_grow(sources, part, mapping),
        })
    };
    // Another thread may change the rest of a mapping between the query and the watch. Asking for the
    // kind finds out whether the program has closed the descriptor.
    attempt().or_else(|why| match why {
        Unwatched::Refused if sources.kind() != Monitor::None => attempt(),
        _ => Err(why),
    })
}

fn watch_with_room_to_grow(sources: &Sources, pages: Span, mut mapping: Span) -> bool {
    let is_watched = sources.tracker.record().is_watched(mapping);
    let mut reservations = [None; 2];
    if !is_watched {
        let is_small = |span: &Span| span.len() <= LARGEST_RESERVATION;
        reservations = [mapping.start().saturating_sub(1), mapping.end()]
            .map(|address| sources.mappings.reservation_at(address).filter(is_small));
        let Some(trimmed) = sparing_heap_end(pages, mapping) else { return false };
        mapping = trimmed;
    }
    let mut record = sources.tracker.record();
    record.watch(mapping) && {
        reservations.into_iter().flatten().for_each(|reservation| _ = record.watch(reservation));
        true
    }
}

/// What to watch of `mapping`. With its last page left out, the heap of `brk` grows by extending
/// that page's mapping.
fn sparing_heap_end(pages: Span, mapping: Span) -> Option<Span> {
    let end = mapping.end();
    if end != host::heap_end() {
        Some(mapping)
    } else if pages.end() < end {
        Span::between(mapping.start(), end - host::page_size().bytes())
    } else if SPLIT_AT.load(Relaxed) == end || HEAP_SPLITS.fetch_add(1, Relaxed) < MOST_HEAP_SPLITS
    {
        SPLIT_AT.store(end, Relaxed);
        Some(mapping)
    } else {
        None
    }
}

/// Ends each watch that overlaps `span`, and that no region needs.
pub(super) fn end_idle_watches(sources: &Sources, span: Span) {
    let is_at_work = !sources.process.is_inherited() && sources.userfaultfd().is_some();
    let mut rest = Some(span).filter(|_| is_at_work);
    while let Some(run) = rest.and_then(|rest| sources.tracker.record().first_watch(rest)) {
        if run.len() <= span.len().saturating_mul(16).max(CHEAP_TO_END)
            && !sources.tracker.record().system.has_regions(run)
            && let Ok(mappings) = sources.mappings.extents(run)
        {
            sources.tracker.record().end_idle_watch(run, &mappings);
        }
        rest = Span::between(run.end(), span.end());
    }
}
