//! Writing what the user has asked for, without harm to the program.
#![allow(unsafe_code, reason = "takes back the signals that a write raises")]

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::{io, mem, ptr};

use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;

use super::streams::above_standard_streams;
use super::thread::{Uncancellable, with_signals_blocked};

/// Standard output and standard error.
// SAFETY: using a closed descriptor only fails.
const STREAMS: [BorrowedFd<'_>; 2] =
    unsafe { [BorrowedFd::borrow_raw(1), BorrowedFd::borrow_raw(2)] };

/// Where some text goes.
#[derive(Clone, Copy, Debug)]
pub enum Output<'p> {
    /// Descriptor 2.
    StandardError,
    /// The end of a file, which is made if need be.
    Append(&'p Path),
    /// A file, in the place of what it had, unless the program writes to it too.
    Replace(&'p Path),
}

impl Output<'_> {
    /// Writes `text`. It keeps no descriptor, takes no lock of a stream, and raises no signal.
    pub fn write(self, text: &str) -> io::Result<()> {
        let (path, flags) = match self {
            Self::StandardError => return write_all(STREAMS[1], text),
            Self::Append(path) => (path, OFlags::APPEND),
            // That names a descriptor of the program's.
            Self::Replace(path) if ["/dev/fd", "/proc"].iter().any(|it| path.starts_with(it)) => {
                (path, OFlags::APPEND)
            }
            Self::Replace(path) => (path, OFlags::TRUNC),
        };
        // Only its own descriptor has the place at which the program writes next.
        let inode = |it: Stat| (it.st_dev, it.st_ino);
        let file = rustix::fs::stat(path).map(inode);
        let is_the_file =
            |it: &BorrowedFd<'_>| file.is_ok() && rustix::fs::fstat(it).map(inode) == file;
        if let Some(stream) = STREAMS.into_iter().find(is_the_file) {
            return write_all(stream, text);
        }
        // A pipe that nobody reads must not stop the program.
        let flags = flags
            | OFlags::WRONLY
            | OFlags::CREATE
            | OFlags::CLOEXEC
            | OFlags::NOCTTY
            | OFlags::NONBLOCK;
        let _uncancellable = Uncancellable::new();
        let file =
            above_standard_streams(|| rustix::fs::open(path, flags, Mode::from_raw_mode(0o666)))?;
        write_all(file.as_fd(), text)
    }
}

pub(crate) fn write_all(file: BorrowedFd<'_>, text: &str) -> io::Result<()> {
    let mut rest = text.as_bytes();
    with_signals_blocked(|| {
        while !rest.is_empty() {
            let written = rustix::io::write(file, rest).inspect_err(|&error| match error {
                Errno::PIPE => take_back(libc::SIGPIPE),
                Errno::FBIG => take_back(libc::SIGXFSZ),
                _ => {}
            });
            rest = &rest[written?..];
        }
        Ok(())
    })
}

/// Discards `signal`, which is blocked and pending.
fn take_back(signal: i32) {
    let _uncancellable = Uncancellable::new();
    // SAFETY: zeros are an empty set and no time, and the calls touch nothing else.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigaddset(&mut signals, signal);
        libc::sigtimedwait(&signals, ptr::null_mut(), &mem::zeroed());
    }
}
