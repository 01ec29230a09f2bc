//! The kernel's userfaultfd interface.
#![allow(unsafe_code, reason = "makes the userfaultfd system calls")]

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::{io, mem, ptr};

use linux_raw_sys::general::{self as kernel, uffdio_range, uffdio_register, uffdio_writeprotect};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use pindown_core::Span;

use crate::system::descriptor::{Identity, KeptFile};
use crate::system::error::checked;
use crate::system::raw::{Call, raw};

const EVENTS: u32 = kernel::UFFD_FEATURE_EVENT_REMAP
    | kernel::UFFD_FEATURE_EVENT_REMOVE
    | kernel::UFFD_FEATURE_EVENT_UNMAP;

/// The request that starts a watch.
#[cfg(has_hooks)]
pub(crate) const REGISTER: libc::Ioctl = UFFDIO_REGISTER as _;

/// What the kernel has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    /// These pages are about to be dropped.
    Discarding(Span),
    Unmapped(Span),
    /// What the move replaced has a report of its own.
    Moved {
        from: Span,
        to: Span,
    },
}

/// A userfaultfd that somebody else keeps open.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor(pub(super) Identity);

pub(super) fn open() -> io::Result<KeptFile> {
    let attempt = |flags: u32, features: u32| {
        let flags = flags as i32 | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes no pointer, and its descriptor is new.
        let file = KeptFile::new(unsafe {
            OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_userfaultfd, flags))? as RawFd)
        })?;
        let (api, features) = (kernel::UFFD_API.into(), features.into());
        let wish = kernel::uffdio_api { api, features, ioctls: 0 };
        Descriptor(file.identity()).control(UFFDIO_API, wish).map(|()| file)
    };
    // Linux 6.7 can watch a mapping of any file, 5.19 one of shared memory, and 5.11 has the flag.
    let shared = EVENTS | kernel::UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
    let or_older = |error: io::Error, flags, features| match error.raw_os_error() {
        Some(libc::EINVAL) => attempt(flags, features),
        _ => Err(error),
    };
    attempt(kernel::UFFD_USER_MODE_ONLY, shared | kernel::UFFD_FEATURE_WP_ASYNC)
        .or_else(|error| or_older(error, kernel::UFFD_USER_MODE_ONLY, shared))
        .or_else(|error| or_older(error, kernel::UFFD_USER_MODE_ONLY, EVENTS))
        .or_else(|error| or_older(error, 0, EVENTS))
}

fn range(span: Span) -> uffdio_range {
    uffdio_range { start: span.start() as u64, len: span.len() as u64 }
}

impl Descriptor {
    #[inline]
    fn control<T>(self, request: u32, mut argument: T) -> io::Result<()> {
        let (number, argument) = (self.0.checked()?, (&raw mut argument).expose_provenance());
        // SAFETY: every request in this file is given its own struct, which holds no pointer that
        // the kernel follows.
        unsafe { raw(libc::SYS_ioctl, [number as usize, request as usize, argument]) }.map(drop)
    }

    /// Nothing is ever write-protected, so no fault arrives. In missing mode, pinning would raise them.
    pub(crate) fn watch(self, span: Span) -> io::Result<()> {
        let mode = kernel::UFFDIO_REGISTER_MODE_WP.into();
        self.control(UFFDIO_REGISTER, uffdio_register { range: range(span), mode, ioctls: 0 })
    }

    pub(crate) fn unwatch(self, span: Span) -> io::Result<()> {
        self.control(UFFDIO_UNREGISTER, range(span))
    }

    /// The kernel refuses this request with `EAGAIN` from before a watched range is released until
    /// the event has been read, and otherwise gets as far as objecting to the empty range.
    ///
    /// It is part of a hit, so the descriptor is not checked. Another file with its number
    /// does not act on the request, but may seem quiet until the reader or a miss notices.
    #[inline]
    pub(super) fn is_quiet(self) -> bool {
        self.probe() == -libc::EINVAL as isize
    }

    /// Whether the probe works, and is not quiet.
    pub(super) fn is_pending(self) -> bool {
        self.probe() == -libc::EAGAIN as isize
    }

    #[inline]
    fn probe(self) -> isize {
        static EMPTY: uffdio_writeprotect =
            uffdio_writeprotect { range: uffdio_range { start: 0, len: 0 }, mode: 0 };
        let empty = ptr::from_ref(&EMPTY).expose_provenance();
        let arguments = [self.0.number() as usize, UFFDIO_WRITEPROTECT as usize, empty, 0, 0, 0];
        // SAFETY: the kernel only reads the struct.
        unsafe { Call { number: libc::SYS_ioctl, arguments }.make() }
    }

    /// Waits for an event, and returns whether there is one.
    pub(super) fn wait(self, milliseconds: i32) -> io::Result<bool> {
        let mut wanted = libc::pollfd { fd: self.0.number(), events: libc::POLLIN, revents: 0 };
        // SAFETY: it is given one `pollfd`.
        while let Err(error) = checked(unsafe { libc::poll(&mut wanted, 1, milliseconds) }) {
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(wanted.revents != 0)
    }

    /// Takes one event, which lets its thread go on.
    pub(super) fn read(self) -> Option<Report> {
        // SAFETY: the call is told the size of the message. If it fails, the zeros are no event.
        // Every variant of the union is integers.
        let (event, range, remap) = unsafe {
            let mut message: kernel::uffd_msg = mem::zeroed();
            libc::read(self.0.number(), (&raw mut message).cast(), size_of_val(&message));
            (message.event, message.arg.remove, message.arg.remap)
        };
        let released = Span::between(range.start as usize, range.end as usize);
        let moved = |start: u64| Span::new(start as usize, remap.len as usize);
        match event.into() {
            kernel::UFFD_EVENT_REMOVE => released.map(Report::Discarding),
            kernel::UFFD_EVENT_UNMAP => released.map(Report::Unmapped),
            kernel::UFFD_EVENT_REMAP => {
                Some(Report::Moved { from: moved(remap.from)?, to: moved(remap.to)? })
            }
            _ => None,
        }
    }
}
