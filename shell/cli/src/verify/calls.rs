//! The kernel's memory calls, through libc or round it.
#![allow(unsafe_code, reason = "makes memory system calls")]

use std::{fmt, io};

use anyhow::{Result, ensure};

use super::probe::bytes;

pub(super) const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
pub(super) const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// The case cannot be set up on this host.
#[derive(Debug)]
pub(super) struct Unsupported(pub(super) String);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

pub(super) fn require_same_address(old: usize, new: usize) -> Result<()> {
    ensure!(old == new, Unsupported("the address was not reused".into()));
    Ok(())
}

pub(super) fn checked(name: &str, result: isize) -> Result<usize> {
    let cause = io::Error::last_os_error();
    ensure!(result != -1, Unsupported(format!("{name} failed: {cause}")));
    Ok(result as usize)
}

/// Has the kernel end this process, should it hang.
pub(super) fn end_after(seconds: u32) {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(seconds) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Libc,
    Raw,
}

/// Makes `$function($arguments)` in the given way, and returns its result.
macro_rules! call {
    ($way:expr, $function:ident, $number:ident $(, $argument:expr)* $(; $extra:expr)?) => {
        $crate::verify::calls::checked(stringify!($function), match $way {
            $crate::verify::calls::Way::Libc => libc::$function($($argument as _),* $(, $extra)?) as isize,
            $crate::verify::calls::Way::Raw => libc::syscall(libc::$number $(, $argument as usize)* $(, $extra)?) as isize,
        })
    };
}
pub(super) use call;

/// A mapping that a case owns, whatever the case has put in its place by the time it is dropped.
pub(super) struct Scratch {
    pub(super) address: usize,
    len: usize,
    way: Way,
}

impl Scratch {
    pub(super) fn new(way: Way, pages: usize) -> Result<Self> {
        Self::map(way, 0, pages, PRIVATE, -1)
    }

    /// At `wanted`, unless that is 0. It never replaces a mapping.
    pub(super) fn map(
        way: Way,
        wanted: usize,
        pages: usize,
        flags: i32,
        file: i32,
    ) -> Result<Self> {
        let (len, flags) = (bytes(pages), flags & !libc::MAP_FIXED);
        // SAFETY: without `MAP_FIXED`, nothing is replaced.
        let address =
            unsafe { call!(way, mmap, SYS_mmap, wanted, len, READ_WRITE, flags, file, 0)? };
        let scratch = Self { address, len, way };
        require_same_address(if wanted == 0 { address } else { wanted }, address)?;
        Ok(scratch)
    }

    /// Fresh pages in the hole at `address`.
    pub(super) fn refill(way: Way, address: usize, pages: usize) -> Result<Self> {
        Self::map(way, address, pages, PRIVATE, -1)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the range is the case's own, and nothing points into it.
        let _ = unsafe { call!(self.way, munmap, SYS_munmap, self.address, self.len) };
    }
}
