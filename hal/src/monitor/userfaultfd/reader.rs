//! The thread that reads the kernel's reports.
//!
//! A thread that releases watched memory sleeps until its report is read, perhaps with the
//! allocator's lock held. So while anything is watched, the reader frees nothing, and takes no lock
//! but the tracker's, whose holders release no memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, ops::ControlFlow};

use pindown_core::Span;
use pindown_core::journal::Event;

use super::self_test;
use crate::monitor::uffd::{self, Descriptor, Report};
use crate::system::fork::ClosedInChild;
use crate::system::thread::Thread;
use crate::system::thread::with_signals_blocked;
use crate::{Hooks, Mappings, Tracker};

/// Stores release and loads acquire, so that each side sees the other's system calls as done.
#[derive(Default)]
pub(super) struct Orders {
    /// The thread has ended untold, so the descriptor's number may be another file's.
    has_failed: AtomicBool,
    /// The page whose unmapping means "stop", or 0.
    last_page: AtomicUsize,
}

impl Orders {
    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }

    fn is_last_page(&self, span: Span) -> bool {
        span.start() != 0 && span.start() == self.last_page.load(Acquire)
    }
}

pub(super) struct Reader {
    pub(super) descriptor: Descriptor,
    pub(super) is_probe_sound: bool,
    pub(super) orders: Arc<Orders>,
    tracker: &'static Tracker,
    thread: Thread,
}

impl Reader {
    pub(super) fn start(tracker: &'static Tracker) -> io::Result<Self> {
        // A child's copy of the descriptor would keep the parent's watches alive.
        let open = ClosedInChild::new(uffd::open()?);
        let descriptor = Descriptor(open.number());
        let is_probe_sound = self_test::run(descriptor)?;
        let orders = Arc::new(Orders::default());
        let for_thread = Arc::clone(&orders);
        let run = move || {
            let (open, orders) = (open, for_thread);
            let outcome = read_until_told(descriptor, tracker, &orders);
            if outcome.is_err() {
                orders.has_failed.store(true, Release);
                tracker.journal().record(Event::Suspected(Span::ALL));
                tracker.watch_with(None);
            }
            match outcome {
                Err(error) if error.raw_os_error() == Some(libc::EBADF) => open.disown(),
                // First, since it frees any thread that is still waiting, and this one is about to free.
                _ => drop(open),
            }
        };
        let thread = with_signals_blocked(|| Thread::spawn(c"pindown-monitor", run))?;
        tracker.watch_with(Some(descriptor));
        Ok(Self { descriptor, is_probe_sound, orders, tracker, thread })
    }

    /// Removes the watches and ends the thread. If that cannot be done, the reader lives on.
    pub(super) fn stop(self) -> Result<(), Self> {
        // First, so that no hook starts a watch behind the sweep.
        self.tracker.watch_with(None);
        if !self.orders.has_failed() {
            let last_page =
                self.unwatch_all().and_then(|()| self_test::watched_page(self.descriptor, 1).ok());
            let Some(page) = last_page else {
                self.tracker.watch_with(Some(self.descriptor));
                return Err(self);
            };
            self.orders.last_page.store(page.span().start(), Release);
            drop(page);
        }
        self.thread.join();
        Ok(())
    }

    /// A copy of the descriptor may live on in a child that ran no fork handler.
    fn unwatch_all(&self) -> Option<()> {
        let unwatch = |mapping: crate::Mapping| {
            // Watching fails where another userfaultfd does, whose watch older kernels would remove.
            let _ = self
                .descriptor
                .watch(mapping.span)
                .and_then(|()| self.descriptor.unwatch(mapping.span));
            ControlFlow::<()>::Continue(())
        };
        Mappings::open().ok()?.visit_all(unwatch).ok().map(drop)
    }
}

/// Passes each report to the tracker, until the last page is unmapped.
///
/// It fails if the limit on descriptors is 0, or if it wakes to find the descriptor closed. One
/// whose number was reused by then goes unnoticed.
fn read_until_told(descriptor: Descriptor, tracker: &Tracker, orders: &Orders) -> io::Result<()> {
    let mut is_stopping = false;
    loop {
        if descriptor.wait(if is_stopping { 0 } else { -1 })? {
            // Locked first, so that pins do not wait while the reader does.
            let mut record = tracker.record();
            // While the reader is being stopped, the hooks no longer end watches.
            let hooks_work =
                Hooks::are_working() && record.as_ref().is_some_and(|it| it.system.is_watching());
            tracker.journal().record_with(|| {
                match (descriptor.read()?, &mut record) {
                    (Report::Unmapped(span), _) if orders.is_last_page(span) => is_stopping = true,
                    (Report::Discarding(span), Some(record)) => {
                        record.report(Event::Released(span))
                    }
                    (Report::Unmapped(span), Some(record)) => {
                        record.unmap_reported(span, hooks_work);
                    }
                    (Report::Moved { from, to }, Some(record)) => {
                        record.unmap_reported(from, hooks_work);
                        record.move_reported(to);
                    }
                    (
                        Report::Discarding(span)
                        | Report::Unmapped(span)
                        | Report::Moved { from: span, .. },
                        None,
                    ) => {
                        tracker.space().miss(Event::Released(span));
                    }
                }
                None
            });
        } else if descriptor.is_quiet() {
            return Ok(());
        } else {
            std::thread::yield_now();
        }
    }
}
