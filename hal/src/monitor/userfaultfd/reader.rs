//! The thread that reads the kernel's reports.
//!
//! A thread that releases watched memory sleeps until its report is read, perhaps with the
//! allocator's lock held. So while anything is watched, the reader frees nothing, and waits for no
//! lock.
//!
//! It has a table of descriptors to itself. So if the program closes the userfaultfd, the watches
//! last until every region has been invalidated, and no report goes unread. A second thread, the
//! keeper, sleeps with the program's table, and is woken when that table has lost the userfaultfd or
//! the program's first thread has ended.

use std::ffi::CString;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Instant;

use pindown_core::Span;
use pindown_core::journal::Event;

use super::self_test;
use crate::monitor::tracker::hurry_for;
use crate::monitor::uffd::{self, Descriptor, Report};
use crate::system::fork::{HeldForks, Uninherited};
use crate::system::last_thread::exit_if_alone;
use crate::system::lock::{sleep, wake_one};
use crate::system::raw::raw;
use crate::system::thread::Thread;
use crate::{Mappings, Tracker, host};

/// How long the reader sleeps before it looks at the process.
const ROUND_MILLISECONDS: i32 = 500;

/// What the two threads and the program's share.
///
/// Stores release and loads acquire, so that each side sees the other's system calls as done.
pub(super) struct Shared {
    pub(super) descriptor: Descriptor,
    /// The descriptor's in `/proc`.
    path: CString,
    tracker: &'static Tracker,
    has_started: AtomicBool,
    /// The program has closed the descriptor, so its number may be another file's.
    is_lost: AtomicBool,
    is_stopping: AtomicBool,
    /// The page whose unmapping wakes the reader to stop, or 0.
    last_page: AtomicUsize,
    /// Counts the calls for the keeper.
    alarms: AtomicU32,
}

impl Shared {
    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(Acquire)
    }

    /// Looks whether the program has closed the descriptor. If so, every region is invalidated, and
    /// the threads end.
    pub(super) fn check(&self) {
        if !self.is_lost() && !self.descriptor.0.is_current() {
            self.is_lost.store(true, Release);
            self.tracker.journal().record(Event::Suspected(Span::ALL));
            self.order_stop();
        }
    }

    fn order_stop(&self) {
        self.is_stopping.store(true, Release);
        self.wake_keeper();
    }

    fn wake_keeper(&self) {
        self.alarms.fetch_add(1, Release);
        wake_one(&self.alarms);
    }

    fn is_last_page(&self, span: Span) -> bool {
        span.start() != 0 && span.start() == self.last_page.load(Acquire)
    }
}

pub(super) struct Reader {
    pub(super) shared: Arc<Shared>,
    pub(super) is_probe_sound: bool,
    threads: Vec<Thread>,
    /// A child's copy of the descriptor would keep the parent's watches alive.
    _file: Uninherited,
}

impl Reader {
    pub(super) fn start(tracker: &'static Tracker) -> io::Result<Self> {
        let _file = {
            let forks = HeldForks::new();
            Uninherited::new(uffd::open()?, &forks)
        };
        let descriptor = Descriptor(_file.identity);
        // Once a process has a second thread, registering for this takes the kernel milliseconds.
        let _ = host::sync_cores() || host::barrier();
        let is_probe_sound = self_test::run(descriptor)?;
        let shared = Arc::new(Shared {
            descriptor,
            path: CString::new(format!("/proc/self/fd/{}", descriptor.0.number()))?,
            tracker,
            has_started: false.into(),
            is_lost: false.into(),
            is_stopping: false.into(),
            last_page: 0.into(),
            alarms: 0.into(),
        });
        let (for_keeper, for_reader) = (Arc::clone(&shared), Arc::clone(&shared));
        // Dropping it stops whichever threads have been started.
        let mut reader = Self { shared, is_probe_sound, threads: Vec::with_capacity(2), _file };
        reader.threads.push(Thread::spawn(c"pindown-keeper", move || keep(&for_keeper))?);
        reader.threads.push(Thread::spawn(c"pindown-monitor", move || read(&for_reader))?);
        (0..).take_while(|_| !reader.shared.has_started.load(Acquire)).for_each(host::pause);
        tracker.watch_with(Some(descriptor));
        Ok(reader)
    }

    /// Removes every watch, since a copy of the descriptor may live on in a child that ran no fork
    /// handler.
    fn unwatch_all(&self) {
        let descriptor = self.shared.descriptor;
        let unwatch = |mapping: crate::Mapping| {
            // Watching fails where another userfaultfd does, whose watch older kernels would remove.
            let _ = descriptor.watch(mapping.span).and_then(|()| descriptor.unwatch(mapping.span));
            ControlFlow::<()>::Continue(())
        };
        // Otherwise they end when the last copy of the descriptor is closed.
        let _ = Mappings::open().map(|mappings| mappings.visit_all(unwatch));
    }
}

/// Removes the watches and ends the threads.
impl Drop for Reader {
    fn drop(&mut self) {
        let shared = &self.shared;
        let is_read = shared.has_started.load(Acquire) && !shared.is_lost();
        let last_page = is_read.then(|| {
            // First, so that no hook starts a watch behind the sweep.
            shared.tracker.watch_with(None);
            self.unwatch_all();
            self_test::watched_page(shared.descriptor, 1).ok()
        });
        // Without the page, the reader notices at the end of its round.
        if let Some(page) = last_page.flatten() {
            shared.last_page.store(page.span().start(), Release);
        }
        shared.order_stop();
        self.threads.drain(..).for_each(Thread::join);
    }
}

fn keep(shared: &Shared) {
    let (mut seen, mut is_exiting) = (0, false);
    while !shared.is_stopping.load(Acquire) {
        let _ = sleep(&shared.alarms, seen, None);
        seen = shared.alarms.load(Acquire);
        if !shared.is_stopping.load(Acquire) {
            shared.check();
            is_exiting = is_exiting || exit_if_alone();
        }
    }
}

/// Gives the calling thread a table of descriptors with only `number` in it. It needs Linux 5.9.
fn keep_only(number: usize) -> bool {
    let close = |first: usize, last: usize| {
        let arguments = [first, last, libc::CLOSE_RANGE_UNSHARE as usize];
        // SAFETY: it closes only copies, in a table that no other thread has.
        unsafe { raw(libc::SYS_close_range, arguments) }.is_ok()
    };
    close(number + 1, u32::MAX as usize) && close(0, number - 1)
}

/// Passes each report to the tracker, until it is told to stop.
fn read(shared: &Shared) {
    let Shared { descriptor, tracker, .. } = *shared;
    let has_own_table = keep_only(descriptor.0.number() as usize);
    shared.has_started.store(true, Release);
    let (mut is_last_page_read, mut round_start) = (false, Instant::now());
    loop {
        let is_stopping = is_last_page_read || shared.is_stopping.load(Acquire);
        let waited = descriptor.wait(if is_stopping { 0 } else { ROUND_MILLISECONDS });
        if !has_own_table && !descriptor.0.is_current() {
            shared.check();
            return tracker.watch_with(None);
        }
        if round_start.elapsed().as_millis() >= ROUND_MILLISECONDS as u128 {
            round_start = Instant::now();
            // The path leads through the first thread's table, so this fails once that thread has ended.
            let found = rustix::fs::stat(&shared.path).ok().map(|it| (it.st_dev, it.st_ino));
            if found != descriptor.0.inode() {
                shared.wake_keeper();
            }
        }
        // `poll` fails if the limit on descriptors is 0, and then the probe has to do.
        if waited.unwrap_or_else(|_| (host::nap(u32::MAX), !descriptor.is_quiet()).1) {
            // Locked first, so that pins do not wait while the reader does.
            let mut record = tracker.space().lock();
            tracker.journal().record_with(|| {
                match (descriptor.read()?, &mut record) {
                    (Report::Unmapped(span), _) if shared.is_last_page(span) => {
                        is_last_page_read = true
                    }
                    (Report::Discarding(span), Some(record)) => {
                        record.report(Event::Released(span))
                    }
                    (Report::Unmapped(span), Some(record)) => {
                        record.unmap_reported(span);
                    }
                    (Report::Moved { from, to }, Some(record)) => {
                        record.unmap_reported(from);
                        record.move_reported(to);
                    }
                    (
                        Report::Discarding(span)
                        | Report::Unmapped(span)
                        | Report::Moved { from: span, .. },
                        None,
                    ) => {
                        tracker.space().miss(Event::Released(span));
                        hurry_for(Event::Released(span));
                    }
                }
                None
            });
        } else if is_stopping {
            if shared.is_lost() {
                // A copy of the descriptor may live on in a child that ran no fork handler.
                tracker.record().give_up(Span::ALL);
                tracker.watch_with(None);
            }
            if descriptor.is_quiet() {
                return;
            }
            std::thread::yield_now();
        }
    }
}
