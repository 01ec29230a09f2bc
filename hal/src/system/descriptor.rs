//! File descriptors in a process that is not ours.
//!
//! The program may have closed its standard streams and still print, and it may close every
//! descriptor and reuse the numbers. So ours stay away from the low numbers, and are checked before
//! they are used or closed.
#![allow(unsafe_code, reason = "uses numbers that may no longer be open")]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use linux_raw_sys::general::{F_GETSIG, F_SETSIG};
use rustix::process::Resource;

use crate::host;
use crate::system::raw::raw;
use crate::system::thread::Uncancellable;

/// How often pindown has been given each number. Relaxed: the kernel orders a number's owners.
static TURNS: [AtomicU32; 2048] = [const { AtomicU32::new(0) }; _];

/// What tells one open file from whatever has its number later.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    number: RawFd,
    inode: Option<(u64, u64)>,
    /// The file's `F_SETSIG`, which has no effect without `O_ASYNC`. It tells files with one inode
    /// apart, and is cheaper to read. 0 if the file has none.
    tag: usize,
    turn: u32,
}

impl Identity {
    /// Notes which file the descriptor `number` is now.
    pub(crate) fn of(number: RawFd) -> Self {
        /// Relaxed: it guards no memory.
        static TAGS: AtomicU32 = AtomicU32::new(0);
        if tag_of(number) == 0 {
            let signal = 34 + TAGS.fetch_add(1, Relaxed) as usize % 29;
            // SAFETY: it touches no memory.
            let _ = unsafe { raw(libc::SYS_fcntl, [number as usize, F_SETSIG as usize, signal]) };
        }
        let turn =
            TURNS.get(number as usize).map_or(0, |it| it.fetch_add(1, Relaxed).wrapping_add(1));
        Self { number, inode: inode_of(number), tag: tag_of(number), turn }
    }

    pub(crate) fn number(&self) -> RawFd {
        self.number
    }

    pub(crate) fn inode(&self) -> Option<(u64, u64)> {
        self.inode
    }

    /// The number, if it is still that file's. It costs one system call, and is safe inside `malloc`.
    #[inline]
    pub(crate) fn checked(&self) -> io::Result<RawFd> {
        let is_same =
            TURNS.get(self.number as usize).is_none_or(|it| it.load(Relaxed) == self.turn)
                && match self.tag {
                    0 => inode_of(self.number) == self.inode,
                    tag => tag_of(self.number) == tag,
                };
        if is_same { Ok(self.number) } else { Err(io::Error::from_raw_os_error(libc::EBADF)) }
    }

    /// Whether the number is still that file's, by every sign.
    pub(crate) fn is_current(&self) -> bool {
        self.checked().is_ok() && inode_of(self.number) == self.inode
    }
}

/// How often pindown has been given `number`. It needs no system call.
pub(crate) fn turn_of(number: RawFd) -> u32 {
    TURNS.get(number as usize).map_or(0, |it| it.load(Relaxed))
}

#[inline]
fn tag_of(number: RawFd) -> usize {
    // SAFETY: it touches no memory, and changes nothing.
    unsafe { raw(libc::SYS_fcntl, [number as usize, F_GETSIG as usize]) }.unwrap_or(0)
}

#[inline(never)] // The survey decodes each whole function that has one of `rustix`'s calls.
pub(super) fn inode_of(number: RawFd) -> Option<(u64, u64)> {
    // SAFETY: the number is not -1, and asking about one that is closed only fails.
    let file = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    rustix::fs::fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}

/// A descriptor that pindown keeps open. A drop closes it, unless the program has done so.
#[derive(Debug)]
pub(crate) struct KeptFile {
    file: ManuallyDrop<File>,
    identity: Identity,
}

impl KeptFile {
    /// Moves `file` to a high number, where no program that picks its own numbers expects one.
    #[inline(never)] // As for `inode_of`.
    pub(crate) fn new(file: impl Into<OwnedFd>) -> io::Result<Self> {
        let file = file.into();
        // Not above 1,024, since the kernel's table has an entry for every number below the highest.
        let high = host::limit(Resource::Nofile).unwrap_or(usize::MAX).min(1024) / 4 * 3;
        Ok(Self::in_place(match rustix::io::fcntl_dupfd_cloexec(&file, high.max(3) as RawFd) {
            Ok(moved) => moved,
            Err(_) if file.as_raw_fd() > 2 => file,
            Err(_) => rustix::io::fcntl_dupfd_cloexec(&file, 3)?,
        }))
    }

    pub(super) fn in_place(file: OwnedFd) -> Self {
        Self { identity: Identity::of(file.as_raw_fd()), file: ManuallyDrop::new(file.into()) }
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    /// The file, unless the program has closed it.
    #[inline]
    pub(crate) fn get(&self) -> io::Result<&File> {
        self.identity.checked().map(|_| &*self.file)
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        if self.identity.is_current() {
            let _uncancellable = Uncancellable::new();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}
