//! The kernel's interface.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use pindown_core::Span;

use crate::error::checked;
use crate::system_call::{Call, raw};

const MAGIC: u32 = 0xAA;
const USER_MODE_ONLY: i32 = 1;
/// Nothing is ever protected, so no fault arrives. In missing mode, pinning would raise them.
const MODE_WRITE_PROTECT: u64 = 2;
const FEATURE_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const FEATURE_HUGETLB_AND_SHMEM: u64 = 1 << 12;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// The request that starts a watch. It points to a start, a length, a mode and a word for the answer.
pub(crate) const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(MAGIC, 0);
/// In the place of the answer, it tells the hooks that the caller is a copy of pindown.
pub(crate) const FROM_PINDOWN: u64 = u64::from_be_bytes(*b"pindown?");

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
pub(crate) struct Descriptor(pub(super) RawFd);

pub(super) fn open() -> io::Result<OwnedFd> {
    let attempt = |flags: i32, features: u64| {
        let flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: the call takes no pointer, and its descriptor is new.
        let owned = unsafe {
            OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_userfaultfd, flags))? as RawFd)
        };
        let descriptor = Descriptor(std::os::fd::AsRawFd::as_raw_fd(&owned));
        descriptor
            .control(libc::_IOWR::<[u64; 3]>(MAGIC, 0x3F), [MAGIC.into(), features, 0])
            .map(|()| owned)
    };
    // Before Linux 5.19 there are fewer features, and before 5.11 no flag.
    let is_unknown = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
    match attempt(USER_MODE_ONLY, FEATURE_REMAP_REMOVE_UNMAP | FEATURE_HUGETLB_AND_SHMEM) {
        Err(error) if is_unknown(&error) => {
            match attempt(USER_MODE_ONLY, FEATURE_REMAP_REMOVE_UNMAP) {
                Err(error) if is_unknown(&error) => attempt(0, FEATURE_REMAP_REMOVE_UNMAP),
                result => result,
            }
        }
        result => result,
    }
}

impl Descriptor {
    #[inline(always)]
    fn control<const N: usize>(self, request: libc::Ioctl, mut words: [u64; N]) -> io::Result<()> {
        let words = words.as_mut_ptr().expose_provenance();
        // SAFETY: every request in this file names the size of its words, which hold no pointer
        // that the kernel follows.
        unsafe { raw(libc::SYS_ioctl, [self.0 as usize, request as usize, words]) }.map(drop)
    }

    pub(crate) fn watch(self, span: Span) -> io::Result<()> {
        let words = [span.start() as u64, span.len() as u64, MODE_WRITE_PROTECT, 0];
        self.control(REGISTER, words)
    }

    /// Like `watch`, but by way of the hooks, so that another copy of pindown can let go first.
    pub(super) fn claim(self, span: Span) -> io::Result<()> {
        let mut words = [span.start() as u64, span.len() as u64, MODE_WRITE_PROTECT, FROM_PINDOWN];
        // SAFETY: as in `control`.
        checked(unsafe { libc::ioctl(self.0, REGISTER, words.as_mut_ptr()) }).map(drop)
    }

    pub(crate) fn unwatch(self, span: Span) -> io::Result<()> {
        self.control(libc::_IOR::<[u64; 2]>(MAGIC, 1), [span.start() as u64, span.len() as u64])
    }

    /// The kernel refuses this request with `EAGAIN` from before a watched range is released until
    /// the event has been read, and otherwise gets as far as objecting to the empty range.
    #[inline]
    pub(super) fn is_quiet(self) -> bool {
        const WRITE_PROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(MAGIC, 6);
        static EMPTY: [u64; 3] = [0; 3];
        let arguments =
            [self.0 as usize, WRITE_PROTECT as usize, EMPTY.as_ptr().expose_provenance(), 0, 0, 0];
        // SAFETY: the kernel only reads the words.
        unsafe { Call { number: libc::SYS_ioctl, arguments }.make() == -libc::EINVAL as isize }
    }

    /// Waits for an event, for ever if `milliseconds` is negative. Returns whether there is one.
    pub(super) fn wait(self, milliseconds: i32) -> io::Result<bool> {
        let mut wanted = libc::pollfd { fd: self.0, events: libc::POLLIN, revents: 0 };
        // SAFETY: it is given one `pollfd`.
        while let Err(error) = checked(unsafe { libc::poll(&mut wanted, 1, milliseconds) }) {
            if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::ENOMEM)) {
                return Err(error);
            }
        }
        match wanted.revents & !libc::POLLIN {
            0 => Ok(wanted.revents != 0),
            _ => Err(io::Error::from_raw_os_error(libc::EBADF)),
        }
    }

    /// Takes one event, which lets its thread go on.
    pub(super) fn read(self) -> Option<Report> {
        let mut message = [0_u64; 4];
        // SAFETY: it is told the size of the message. If it fails, the zeros are no event.
        unsafe { libc::read(self.0, message.as_mut_ptr().cast(), size_of_val(&message)) };
        let [_, start, end, len] = message.map(|word| word as usize);
        match message[0].to_ne_bytes()[0] {
            EVENT_REMOVE => Span::between(start, end).map(Report::Discarding),
            EVENT_UNMAP => Span::between(start, end).map(Report::Unmapped),
            EVENT_REMAP => {
                Some(Report::Moved { from: Span::new(start, len)?, to: Span::new(end, len)? })
            }
            _ => None,
        }
    }
}
