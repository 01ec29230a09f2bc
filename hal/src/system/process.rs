//! What all of pindown shares in one process, and starts afresh in a forked child.
#![allow(unsafe_code, reason = "keeps state in a page that fork wipes")]

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pindown_core::DeviceError;
use pindown_core::journal::{Entry, Journal};

use super::fork;
use super::thread::meet_loader;
use crate::{Error, Pages, error};

/// How many releases a cache may fall behind before it has to drop everything.
const JOURNAL_ENTRIES: usize = 4096;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// This process, as opposed to its parent and its children.
///
/// The kernel zeroes it in a forked child, even after a raw `clone`. That makes it inherited, and
/// moves the journal's head, which stops all hits.
#[derive(Debug)]
pub struct Process {
    /// Relaxed: it changes only in a new child, which has one thread.
    is_ours: AtomicBool,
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
            meet_loader();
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
            fork::install_handlers()?;
            // AcqRel: publishes the fields above.
            if CURRENT.compare_exchange(old, new.as_ptr(), AcqRel, Acquire).is_ok() {
                std::mem::forget(pages);
            }
        }
    }

    /// The one for the calling process, if it has been made. This is safe inside `malloc`.
    pub(crate) fn existing() -> Option<&'static Self> {
        // SAFETY: what is stored there is never unmapped. Acquire: pairs with `current`.
        unsafe { CURRENT.load(Acquire).as_ref() }.filter(|process| !process.is_inherited())
    }

    /// Whether this is the parent's, seen from a forked child.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.is_ours.load(Relaxed)
    }

    /// Refuses a forked child the use of its parent's `handle`, such as "shared pool".
    #[inline]
    pub fn require_own(&self, handle: &str, remedy: &str) -> Result<(), Error> {
        #[cold]
        fn inherited(handle: &str, remedy: &str) -> Error {
            error!(Inherited, "this {handle} was inherited through fork", "{remedy}")
        }
        if self.is_inherited() { Err(inherited(handle, remedy)) } else { Ok(()) }
    }

    /// Does for a forked child what wiping the pages does, on kernels that cannot wipe them.
    pub(super) fn disown(&self) {
        self.journal().record_with(|| None);
        self.is_ours.store(false, Relaxed);
    }

    /// Keeps a forked child from changing a device that it shares with its parent.
    #[inline]
    pub(crate) fn require_own_device(&self) -> Result<(), DeviceError> {
        if self.is_inherited() { Err(DeviceError::Other(libc::ECHILD)) } else { Ok(()) }
    }

    /// Where this process's releases of memory and its forks are recorded.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }
}

/// A `static` that a forked child makes afresh, since a thread of the parent may have held its locks.
#[derive(Debug)]
pub struct PerProcess<T>(AtomicPtr<(&'static Process, T)>);

impl<T: Send + Sync + 'static> PerProcess<T> {
    /// One that has no value yet.
    #[expect(clippy::new_without_default, reason = "it is made for a `static`")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The calling process's value, if it has been made. This is safe inside `malloc`.
    #[inline]
    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: what is stored there is never freed. Acquire: pairs with `get_or_make`.
        let (process, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        (!process.is_inherited()).then_some(value)
    }

    /// The calling process's value. Threads that race may each `make` one, and all but one drop it.
    pub(crate) fn get_or_make(
        &self,
        make: impl Fn(&'static Process) -> Result<T, Error>,
    ) -> Result<&'static T, Error> {
        loop {
            // Relaxed: it is only compared. It is loaded first, so that a rival's value is either
            // found below or fails the exchange.
            let old = self.0.load(Relaxed);
            if let Some(value) = self.existing() {
                return Ok(value);
            }
            let process = Process::current()?;
            let new = Box::into_raw(Box::new((process, make(process)?)));
            // Release: publishes the value.
            if self.0.compare_exchange(old, new, Release, Relaxed).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    /// The calling process's value, which is made if need be.
    pub fn get_or_default(&self) -> Result<&'static T, Error>
    where
        T: Default,
    {
        self.get_or_make(|_| Ok(T::default()))
    }
}
