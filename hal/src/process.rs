//! What all of pindown shares in one process, and starts afresh in a forked child.
#![allow(unsafe_code, reason = "keeps state in a page that fork wipes, and installs fork handlers")]

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, OnceLock};

use pindown_core::journal::{Entry, Event, Journal};
use pindown_core::{DeviceError, Lock};

use crate::lock::locked;
use crate::{Error, FutexLock, Pages};

/// How many releases a cache may fall behind before it has to drop everything.
const JOURNAL_ENTRIES: usize = 4096;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// Leak checkers do not look into the pages of a `Process`. Relaxed: nothing reads it.
#[used]
static FOR_LEAK_CHECKERS: AtomicPtr<Shared> = AtomicPtr::new(ptr::null_mut());

/// What takes a lock, and so must not be inherited from a parent whose thread may have held it.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) locked: OnceLock<Mutex<crate::mlock::Locked>>,
    pub(crate) userfaultfd: Mutex<crate::userfaultfd::Users>,
    /// Whether the hooks have taken stock of this process's mappings.
    pub(crate) hooks: Mutex<bool>,
    pub(crate) tracker: OnceLock<crate::Tracker>,
    #[cfg(feature = "verbs")]
    pub(crate) fork_init: Mutex<()>,
}

/// This process, as opposed to its parent and its children.
///
/// The kernel zeroes it in a forked child, even after a raw `clone`. That makes it inherited, and
/// moves the journal's head, which stops all hits.
#[derive(Debug)]
pub struct Process {
    /// Relaxed: it changes only in a new child, which has one thread.
    is_ours: AtomicBool,
    /// Relaxed: it is set before the process is published.
    shared: AtomicPtr<Shared>,
    journal: Journal<[Entry; JOURNAL_ENTRIES]>,
}

impl Process {
    /// The one for the calling process.
    pub fn current() -> Result<&'static Self, Error> {
        loop {
            // Acquire: pairs with the exchange below.
            let old = CURRENT.load(Acquire);
            // SAFETY: what is stored there is never unmapped.
            if let Some(process) = unsafe { old.as_ref() }.filter(|process| !process.is_inherited())
            {
                return Ok(process);
            }
            let pages = Pages::map(size_of::<Self>(), 1, 0).map_err(|cause| {
                Error::system("map the journal of releases", cause, "free some memory")
            })?;
            // Before Linux 4.14 this fails, and the handler below does the job for `fork` alone.
            let _ = pages.advise(libc::MADV_WIPEONFORK);
            let new = pages.start().cast::<Self>();
            // SAFETY: the pages are ours, and zeros are an empty journal and a false flag.
            let process = unsafe { new.as_ref() };
            process.is_ours.store(true, Relaxed);
            // No cache may be waiting at head 0, where a wiped journal stands.
            process.journal().record_with(|| None);
            install_fork_handlers()?;
            let shared = Arc::new(Shared::default());
            process.shared.store(Arc::as_ptr(&shared).cast_mut(), Relaxed);
            // AcqRel: publishes the fields above.
            if CURRENT.compare_exchange(old, new.as_ptr(), AcqRel, Acquire).is_ok() {
                FOR_LEAK_CHECKERS.store(Arc::as_ptr(&shared).cast_mut(), Relaxed);
                std::mem::forget((pages, shared));
            }
        }
    }

    /// The one for the calling process, if it has been made. This is safe inside `malloc`.
    pub(crate) fn existing() -> Option<&'static Self> {
        // SAFETY: what is stored there is never unmapped. Acquire: pairs with `current`.
        unsafe { CURRENT.load(Acquire).as_ref() }.filter(|process| !process.is_inherited())
    }

    /// The calling process's share of what [`current`](Self::current) made.
    pub(crate) fn shared() -> Result<&'static Shared, Error> {
        // SAFETY: a process that is not inherited points to a `Shared` that is never freed.
        Ok(unsafe { &*Self::current()?.shared.load(Relaxed) })
    }

    /// That share, if it has been made. This is safe inside `malloc`.
    #[inline]
    pub(crate) fn existing_shared() -> Option<&'static Shared> {
        // SAFETY: as in `shared`.
        Some(unsafe { &*Self::existing()?.shared.load(Relaxed) })
    }

    /// Whether this is the parent's, seen from a forked child.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.is_ours.load(Relaxed)
    }

    /// Keeps a forked child from changing a device that it shares with its parent.
    #[inline]
    pub(crate) fn require_own(&self) -> Result<(), DeviceError> {
        if self.is_inherited() { Err(DeviceError::Other(libc::ECHILD)) } else { Ok(()) }
    }

    /// Where this process's releases of memory and its forks are recorded.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }
}

static FORKS: FutexLock = FutexLock::UNLOCKED;

/// While it lives, `fork` waits.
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

fn install_fork_handlers() -> Result<(), Error> {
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
        crate::userfaultfd::close_in_child();
        if let Some(process) = Process::existing() {
            process.journal().record_with(|| None);
            process.is_ours.store(false, Relaxed);
        }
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
