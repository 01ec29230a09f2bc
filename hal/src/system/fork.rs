//! The fork handlers, and what they close in a child.
#![allow(unsafe_code, reason = "installs fork handlers")]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use pindown_core::Lock;
use pindown_core::journal::Event;

use crate::{Error, FutexLock, Process, locked};

static FORKS: FutexLock = FutexLock::UNLOCKED;

/// A guard that makes `fork` wait.
pub(crate) struct HeldForks(());

impl HeldForks {
    pub(crate) fn new() -> Self {
        FORKS.lock();
        Self(())
    }
}

impl Drop for HeldForks {
    fn drop(&mut self) {
        // SAFETY: `new` locked it, and a futex does not mind which thread unlocks.
        unsafe { FORKS.unlock() };
    }
}

/// It is locked only while forks are held, so a child finds it unlocked.
static UNINHERITED: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// Keeps a file open in this process, and closes it in each forked child. A child never drops it.
#[derive(Debug)]
pub(crate) struct Uninherited(RawFd);

impl Uninherited {
    pub(crate) fn new(file: File, _: &HeldForks) -> Self {
        let number = file.as_raw_fd();
        locked(&UNINHERITED).push(file);
        Self(number)
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let _forks = HeldForks::new();
        locked(&UNINHERITED).retain(|file| file.as_raw_fd() != self.0);
    }
}

/// The one [`ClosedInChild`], or -1. Relaxed: it guards no memory.
static CLOSED_IN_CHILD: AtomicI32 = AtomicI32::new(-1);

/// A descriptor that each forked child closes, for a thread that must never wait for a fork.
///
/// It takes no lock, as [`Uninherited`] does, so a process has only one at a time.
pub(crate) struct ClosedInChild(OwnedFd);

impl ClosedInChild {
    pub(crate) fn new(descriptor: OwnedFd) -> Self {
        CLOSED_IN_CHILD.store(descriptor.as_raw_fd(), Relaxed);
        Self(descriptor)
    }

    pub(crate) fn number(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn unpublish(&self) {
        let _ = CLOSED_IN_CHILD.compare_exchange(self.number(), -1, Relaxed, Relaxed);
    }

    /// Forgets a number that someone else has closed.
    pub(crate) fn disown(self) {
        self.unpublish();
        std::mem::forget(self);
    }
}

impl Drop for ClosedInChild {
    fn drop(&mut self) {
        self.unpublish();
    }
}

pub(super) fn install_handlers() -> Result<(), Error> {
    /// A child inherits the handlers with the flag. Relaxed: it guards no memory.
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        std::mem::forget(HeldForks::new());
        record_fork();
    }
    extern "C" fn in_parent() {
        record_fork();
        drop(HeldForks(()));
    }
    fn record_fork() {
        if let Some(process) = Process::existing() {
            process.journal().record(Event::Forked);
        }
    }
    extern "C" fn in_child() {
        drop(HeldForks(()));
        locked(&UNINHERITED).clear();
        if let descriptor @ 0.. = CLOSED_IN_CHILD.swap(-1, Relaxed) {
            // SAFETY: its owner is a thread that the child does not have.
            unsafe { libc::close(descriptor) };
        }
        Process::existing().inspect(|process| process.disown());
    }
    if IS_INSTALLED.swap(true, Relaxed) {
        return Ok(());
    }
    // SAFETY: the handlers use only atomics, the futex call and `close`, which are allowed after a fork.
    match unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) } {
        0 => Ok(()),
        code => {
            IS_INSTALLED.store(false, Relaxed);
            let cause = std::io::Error::from_raw_os_error(code);
            Err(Error::system("install fork handlers", cause, "free some memory"))
        }
    }
}
