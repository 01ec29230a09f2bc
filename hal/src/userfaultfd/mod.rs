//! The kernel's own reports of released pages.
#![allow(unsafe_code, reason = "makes the userfaultfd system calls")]

mod descriptor;
mod reader;

pub(crate) use reader::close_in_child;

use std::io;
use std::sync::{Arc, Mutex};

use crate::lock::locked;
use crate::{Error, Mapping, Process};
use descriptor::Descriptor;
use reader::{Orders, Reader};

/// The process's one reader, and how many hold it.
#[derive(Default)]
pub(crate) struct Users {
    reader: Option<Reader>,
    count: usize,
}

/// A share in the process's userfaultfd, whose events go to the [`Process`]'s journal.
///
/// The first starts a thread. Dropping the last removes every watch, and ends the thread.
pub struct Userfaultfd {
    descriptor: Descriptor,
    orders: Arc<Orders>,
    users: &'static Mutex<Users>,
    process: &'static Process,
}

impl Userfaultfd {
    /// Fails unless the kernel passes a test of all that the monitor relies on.
    pub fn open() -> Result<Self, Error> {
        let (process, users) = (Process::current()?, &Process::shared()?.userfaultfd);
        let mut guard = locked(users);
        if guard.reader.as_ref().is_some_and(|reader| reader.orders.has_failed()) {
            let remedy = "leave its descriptor open, and close every context to start it again";
            return Err(Error::system(
                "use userfaultfd",
                io::Error::other("its thread has failed"),
                remedy,
            ));
        }
        let reader = guard.reader.take().map_or_else(|| Reader::start(process.journal()), Ok);
        let reader = reader.map_err(|cause| {
            let remedy =
                "it needs Linux 5.11 (6.10 on Arm), and a container profile that allows it";
            Error::system("use userfaultfd", cause, remedy)
        })?;
        let (descriptor, orders) = (reader.descriptor, Arc::clone(&reader.orders));
        guard.reader = Some(reader);
        guard.count += 1;
        Ok(Self { descriptor, orders, users, process })
    }

    /// Watches all of `mapping`, since watching a part would split it.
    pub fn watch(&self, mapping: Mapping) -> io::Result<()> {
        if self.has_failed() {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        self.descriptor.watch(mapping.span)
    }

    /// Whether every release of watched memory so far has its place in the journal. It costs one
    /// system call.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.descriptor.is_quiet() && !self.has_failed()
    }

    /// Whether its thread has ended untold, so that it will never be quiet again.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.orders.has_failed()
    }
}

impl Drop for Userfaultfd {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            let mut users = locked(self.users);
            users.count -= 1;
            if users.count == 0 {
                users.reader = users.reader.take().and_then(|reader| reader.stop().err());
            }
        }
    }
}

impl std::fmt::Debug for Userfaultfd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.descriptor.fmt(f)
    }
}
