//! Releasing idle regions before a fork that would hide their pages from the child.
//!
//! A cached region may hold a page of the stack or of the heap, without which the child dies before
//! it can call `exec`.

use pindown_core::Span;
use pindown_core::journal::Event;
use pindown_hal::{hides_pages, host};

use super::Cache;

/// How many pauses to wait for the cache's lock, which the forking thread itself may hold: about a second.
const MAX_PAUSES: u32 = 10_000;

/// Ends every region that is only cached. `is_lost` says that the fork invalidates them anyway.
pub(super) fn prepare(cache: &Cache, is_lost: bool) {
    let invalidate = |round| (host::pause(round), cache.try_apply(Event::Suspected(Span::ALL))).1;
    if (is_lost || hides_pages(cache.registrar())) && (0..MAX_PAUSES).any(invalidate) {
        cache.collect_invalidated();
    }
}
