//! The kernel's interface.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use pindown_core::Span;

use crate::error::checked;
use crate::system_call::Call;

const MAGIC: u32 = 0xAA;
const USER_MODE_ONLY: i32 = 1;
/// Nothing is ever protected, so no fault arrives. In missing mode, pinning would raise them.
const MODE_WRITE_PROTECT: u64 = 2;
const FEATURE_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const FEATURE_HUGETLB_AND_SHMEM: u64 = 1 << 12;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// A userfaultfd that somebody else keeps open.
#[derive(Clone, Copy, Debug)]
pub(super) struct Descriptor(pub(super) RawFd);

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
        // SAFETY: every request in this file names the size of its words, which hold no pointer
        // that the kernel follows.
        checked(unsafe { libc::ioctl(self.0, request, words.as_mut_ptr()) }).map(drop)
    }

    pub(super) fn watch(self, span: Span) -> io::Result<()> {
        let words = [span.start() as u64, span.len() as u64, MODE_WRITE_PROTECT, 0];
        self.control(libc::_IOWR::<[u64; 4]>(MAGIC, 0), words)
    }

    pub(super) fn unwatch(self, span: Span) -> io::Result<()> {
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

    /// Takes one event, which lets its thread go on, and returns the pages that it concerns.
    pub(super) fn read(self) -> Option<Span> {
        let mut message = [0_u64; 4];
        // SAFETY: it is told the size of the message. If it fails, the zeros are no event.
        unsafe { libc::read(self.0, message.as_mut_ptr().cast(), size_of_val(&message)) };
        let [_, start, end, len] = message.map(|word| word as usize);
        match message[0].to_ne_bytes()[0] {
            EVENT_UNMAP | EVENT_REMOVE => Span::between(start, end),
            // What the move replaced has an event of its own.
            EVENT_REMAP => Span::new(start, len),
            _ => None,
        }
    }
}
