//! Ending regions that no call would: those of freed memory, and idle ones that a fork would pay for.
//!
//! A fork copies every pinned page of private memory at once. On older kernels it hides them from the child
//! instead, which may then lack a page of its stack.

use std::sync::atomic::Ordering::Relaxed;

use pindown_core::Span;
use pindown_core::journal::Event;
use pindown_hal::{Device, Occasion, hides_pages, host};

use super::{Cache, Caches};
use crate::readers;

/// How many pauses to wait for the cache's lock, which the forking thread itself may hold: about a second.
const MAX_PAUSES: u32 = 10_000;
/// Each looks at 16 regions.
const MOST_REVIEWS: usize = 256;
/// A fork copies this much in about a millisecond.
const CHEAP_TO_COPY: usize = 1 << 20;

pub(super) const NOBODY: usize = 0;
const SEVERAL: usize = usize::MAX;

impl Caches {
    /// Looks after one rail, and with the first after the pools. `is_lost` says that a fork invalidates its
    /// regions anyway.
    pub(super) fn do_chores(&self, rail: usize, is_lost: bool, occasion: Occasion) {
        let Some(cache) = self.all().get(rail) else { return };
        let is_copied = !is_lost && !hides_pages(cache.registrar());
        if rail == 0 && occasion == Occasion::Round {
            self.monitors.yield_to_gpu();
        }
        match occasion {
            Occasion::Round if !self.has_collector.load(Relaxed) => return,
            Occasion::Round => {
                // Nothing reports that a GPU's memory has been freed.
                (0..MOST_REVIEWS).all(|_| cache.review_device_memory() == Ok(true));
                cache.collect_invalidated();
            }
            Occasion::BeforeFork => self.prepare_for_fork(cache, is_copied),
            Occasion::AfterFork => {}
        }
        // What is hidden is not copied, and has to stay hidden.
        let is_hidden = || is_lost || self.all().iter().any(|it| hides_pages(it.registrar()));
        if rail == 0 && (occasion != Occasion::BeforeFork || !is_hidden()) {
            self.owned.do_chores(self, occasion);
        }
    }

    fn prepare_for_fork(&self, cache: &Cache, is_copied: bool) {
        let may_call = self.has_collector.load(Relaxed)
            || self.only_caller.load(Relaxed) == host::thread_identity();
        let is_costly = !matches!(cache.registrar(), Device::Mlock(_))
            && self.budget.used().saturating_sub(self.budget.lasting()) > CHEAP_TO_COPY;
        let invalidate = |round| {
            host::pause(round);
            if is_copied { cache.try_shed() } else { cache.try_apply(Event::Suspected(Span::ALL)) }
        };
        // A child that lacks pages is worse than a copy, so then any thread of the context's will do.
        let is_due =
            if is_copied { may_call && is_costly } else { may_call || readers::has_number() };
        if is_due && (0..MAX_PAUSES).any(invalidate) {
            cache.collect_invalidated();
        }
    }

    /// Notes that the calling thread uses a registrar that may allow only one.
    pub(super) fn note_caller(&self) {
        let me = host::thread_identity();
        let next = |old| (old != me).then_some(if old == NOBODY { me } else { SEVERAL });
        let _ = self.only_caller.fetch_update(Relaxed, Relaxed, next);
    }
}
