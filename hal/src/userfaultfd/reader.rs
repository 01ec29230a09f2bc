//! The thread that copies events into the journal.
//!
//! A thread that releases watched memory sleeps until its event is read, perhaps with the
//! allocator's lock held. So while anything is watched, the reader takes no lock and frees nothing.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};
use std::{io, ops::ControlFlow};

use pindown_core::Span;
use pindown_core::journal::{Event, Journal};

use super::descriptor::{self, Descriptor};
use crate::signals::with_signals_blocked;
use crate::thread::Thread;
use crate::{Mappings, Pages, host};

/// The open descriptor, for the fork handler. Relaxed: it guards no memory.
static OPEN: AtomicI32 = AtomicI32::new(-1);

const TESTING: u8 = 0;
const PASSED: u8 = 1;
const FAILED: u8 = 2;

/// Stores release and loads acquire, so that each side sees the other's system calls as done.
#[derive(Default)]
pub(super) struct Orders {
    self_test: AtomicU8,
    has_unmapped: AtomicBool,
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
}

pub(super) struct Reader {
    pub(super) descriptor: Descriptor,
    pub(super) orders: Arc<Orders>,
    thread: Thread,
}

/// A child's copy of the descriptor would keep the parent's watches alive.
pub(crate) fn close_in_child() {
    let descriptor = OPEN.swap(-1, Relaxed);
    if descriptor >= 0 {
        // SAFETY: its owner is a thread that the child does not have.
        unsafe { libc::close(descriptor) };
    }
}

struct Open(OwnedFd);

impl Open {
    fn unpublish(&self) {
        let _ = OPEN.compare_exchange(self.0.as_raw_fd(), -1, Relaxed, Relaxed);
    }

    /// For a number that someone else has closed.
    fn disown(self) {
        self.unpublish();
        std::mem::forget(self);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.unpublish();
    }
}

fn watched_page(descriptor: Descriptor) -> io::Result<(Pages, Span)> {
    let page = Pages::map(1, 1, 0)?;
    let span = page.span();
    descriptor.watch(span)?;
    Ok((page, span))
}

impl Reader {
    pub(super) fn start(journal: &'static Journal) -> io::Result<Self> {
        let open = Open(descriptor::open()?);
        let descriptor = Descriptor(open.0.as_raw_fd());
        OPEN.store(descriptor.0, Relaxed);
        let orders = Arc::new(Orders::default());
        let for_thread = Arc::clone(&orders);
        let (report, reported) = std::sync::mpsc::sync_channel(1);

        // The thread begins as the other party of the self-test: it unmaps, and this one reads.
        let run = move || {
            let (open, orders) = (open, for_thread);
            let (page, span) = watched_page(descriptor)
                .map_or_else(|error| (None, Err(error)), |(page, span)| (Some(page), Ok(span)));
            let _ = report.send(span);
            drop(page);
            orders.has_unmapped.store(true, Release);
            (0..).take_while(|_| orders.self_test.load(Acquire) == TESTING).for_each(host::pause);
            if orders.self_test.load(Acquire) == PASSED
                && let Err(error) = read_until_told(descriptor, journal, &orders)
            {
                orders.has_failed.store(true, Release);
                journal.record(Event::Suspected(Span::ALL));
                if error.raw_os_error() == Some(libc::EBADF) {
                    return open.disown();
                }
            }
            // First, since it frees any thread that is still waiting, and this one is about to free.
            drop(open);
        };
        let thread = with_signals_blocked(|| Thread::spawn(c"pindown-monitor", run))?;

        let span = reported.recv().map_err(io::Error::other).and_then(|span| span);
        let result = span.and_then(|span| self_test(descriptor, span));
        // Until the verdict, the thread keeps the descriptor open, and may be waiting for a read.
        for round in (0..20_000).take_while(|_| !orders.has_unmapped.load(Acquire)) {
            descriptor.read();
            host::pause(round);
        }
        orders.self_test.store(if result.is_ok() { PASSED } else { FAILED }, Release);
        match result {
            Ok(()) => Ok(Self { descriptor, orders, thread }),
            Err(error) => {
                if orders.has_unmapped.load(Acquire) {
                    thread.join();
                }
                Err(error)
            }
        }
    }

    /// Removes the watches and ends the thread. If that cannot be done, the reader lives on.
    pub(super) fn stop(self) -> Result<(), Self> {
        if self.orders.has_failed() {
            self.thread.join();
            return Ok(());
        }
        if self.unwatch_all().is_none() {
            return Err(self);
        }
        let Ok((page, span)) = watched_page(self.descriptor) else { return Err(self) };
        self.orders.last_page.store(span.start(), Release);
        drop(page);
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
        Mappings::open().ok()?.visit(Span::ALL, unwatch).ok().map(drop)
    }
}

fn self_test(descriptor: Descriptor, unmapped: Span) -> io::Result<()> {
    let unsupported = |why: &str| Err(io::Error::new(io::ErrorKind::Unsupported, why));
    if !descriptor.wait(10_000)? {
        return unsupported("the kernel reports no unmaps");
    }
    let was_quiet = descriptor.is_quiet();
    if descriptor.read() != Some(unmapped) || was_quiet {
        return unsupported("the kernel does not show that an unmap is under way");
    }
    match (0..100_000).any(|round| descriptor.is_quiet() || (host::pause(round), false).1) {
        true => Ok(()),
        false => unsupported("the kernel does not show that an unmap is over"),
    }
}

/// It fails if the limit on descriptors is 0, or if it wakes to find the descriptor closed. One whose
/// number was reused by then goes unnoticed.
fn read_until_told(descriptor: Descriptor, journal: &Journal, orders: &Orders) -> io::Result<()> {
    let mut is_stopping = false;
    loop {
        if descriptor.wait(if is_stopping { 0 } else { -1 })? {
            journal.record_with(|| {
                let span = descriptor.read()?;
                let last_page = orders.last_page.load(Acquire);
                is_stopping |= last_page != 0 && span.start() == last_page;
                Some(Event::Released(span))
            });
        } else if descriptor.is_quiet() {
            return Ok(());
        } else {
            std::thread::yield_now();
        }
    }
}
