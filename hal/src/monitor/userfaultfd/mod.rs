//! The kernel's own reports of released pages.
#![allow(unsafe_code, reason = "its self-test leaks a page, and its thread closes descriptors")]

mod reader;
mod self_test;

use std::io;
use std::sync::{Arc, Mutex};

use super::uffd::Descriptor;
use crate::system::lock::locked;
use crate::system::process::PerProcess;
use crate::{Error, Process, Tracker};
use reader::{Reader, Shared};

/// The process's one reader, and how many hold it.
#[derive(Default)]
struct Users {
    reader: Option<Reader>,
    count: usize,
}

/// A share in the process's userfaultfd, whose events go to the [`Tracker`].
///
/// The first starts two threads. Dropping the last removes every watch, and ends them.
pub struct Userfaultfd {
    descriptor: Descriptor,
    is_probe_sound: bool,
    shared: Arc<Shared>,
    users: &'static Mutex<Users>,
    process: &'static Process,
}

impl Userfaultfd {
    /// Fails unless the kernel passes a test of all that the monitor relies on.
    pub fn open() -> Result<Self, Error> {
        static USERS: PerProcess<Mutex<Users>> = PerProcess::new();
        let (process, users) = (Process::current()?, USERS.get_or_default()?);
        let (tracker, mut guard) = (Tracker::current()?, locked(users));
        if guard.reader.as_ref().is_some_and(|reader| {
            reader.shared.check();
            reader.shared.is_lost()
        }) {
            let remedy = "leave its descriptor open, and close every context to start it again";
            return Err(Error::system(
                "use userfaultfd",
                io::Error::other("it has failed, since the program has closed it"),
                remedy,
            ));
        }
        let reader = guard.reader.take().map_or_else(|| Reader::start(tracker), Ok);
        let reader = reader.map_err(|cause| {
            let remedy = "it needs Linux 5.11 (6.10 on Arm) and a container profile that allows it";
            Error::system("use userfaultfd", cause, remedy)
        })?;
        let (descriptor, shared) = (reader.shared.descriptor, Arc::clone(&reader.shared));
        let is_probe_sound = reader.is_probe_sound;
        guard.reader = Some(reader);
        guard.count += 1;
        Ok(Self { descriptor, is_probe_sound, shared, users, process })
    }

    /// Whether [`is_quiet`](Self::is_quiet) is right while several releases are pending. Before
    /// Linux 5.15, reading the first hid the rest.
    pub fn is_probe_sound(&self) -> bool {
        self.is_probe_sound
    }

    /// The probe: whether every release of watched memory so far has been reported, or is being.
    /// It costs one system call.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.descriptor.is_quiet() && !self.has_failed()
    }

    /// Whether the kernel says that a report is on its way. It costs one system call.
    pub fn is_pending(&self) -> bool {
        !self.has_failed() && self.descriptor.is_pending()
    }

    /// Whether the program is known to have closed it, so that it will never be quiet again.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.shared.is_lost()
    }

    /// Finds out whether the program has closed it, and if so invalidates every region.
    pub fn check(&self) {
        if !self.process.is_inherited() {
            self.shared.check();
        }
    }
}

impl Drop for Userfaultfd {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            let mut users = locked(self.users);
            users.count -= 1;
            if users.count == 0 {
                users.reader = None;
            }
        }
    }
}

impl std::fmt::Debug for Userfaultfd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.descriptor.fmt(f)
    }
}
