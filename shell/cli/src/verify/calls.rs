//! The kernel's memory calls, through libc or round it.
#![allow(unsafe_code, reason = "makes memory system calls")]

use std::ffi::c_long;
use std::fs::File;
use std::os::fd::FromRawFd;
use std::{fmt, io};

use anyhow::{Result, ensure};
use pindown_hal::RawCode;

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
    /// libc's function for the call.
    Libc,
    /// libc's `syscall`.
    Syscall,
    /// An instruction in compiled code, which the survey hooks.
    Inline,
    /// A way that the process does not have until the pages are cached: an io_uring, or new code.
    Late,
    /// An instruction that cannot be hooked.
    Raw,
}

/// Makes a call by number. Like libc's `syscall`, it returns -1 and sets `errno` after a failure.
///
/// # Safety
/// Whatever the call itself requires.
pub(super) unsafe fn by_number<const N: usize>(
    way: Way,
    number: c_long,
    given: [usize; N],
) -> isize {
    let all: [usize; 6] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise, and `errno` is this thread's.
    unsafe {
        let result = match way {
            Way::Inline => pindown_hal::inline_call(number, all),
            Way::Raw => {
                RawCode::load().map_or(-libc::ENOEXEC as isize, |code| code.call(number, all))
            }
            _ => {
                return libc::syscall(number, all[0], all[1], all[2], all[3], all[4], all[5])
                    as isize;
            }
        };
        if (-4095..0).contains(&result) {
            *libc::__errno_location() = -result as i32;
            return -1;
        }
        result
    }
}

/// Makes `$function($arguments)` in the given way, and returns its result.
macro_rules! call {
    ($way:expr, $function:ident, $number:ident $(, $argument:expr)* $(; $extra:expr)?) => {
        $crate::verify::calls::checked(stringify!($function), match $way {
            $crate::verify::calls::Way::Libc => libc::$function($($argument as _),* $(, $extra)?) as isize,
            way => $crate::verify::calls::by_number(way, libc::$number, [$($argument as usize),* $(, $extra)?]),
        })
    };
}
pub(super) use call;

/// An empty file in memory.
pub(super) fn memory_file() -> Result<File> {
    // SAFETY: the name ends in a zero, and the descriptor is new. glibc before 2.27 has no function.
    unsafe {
        let number = libc::syscall(libc::SYS_memfd_create, c"verify".as_ptr(), 0);
        Ok(File::from_raw_fd(checked("memfd_create", number as isize)? as i32))
    }
}

/// A mapping that a case owns, whatever the case has put in its place by the time it is dropped.
pub(super) struct Scratch {
    pub(super) address: usize,
    len: usize,
    way: Way,
}

impl Scratch {
    /// Through libc, which makes it hardest on a monitor that trusts such memory.
    pub(super) fn new(pages: usize) -> Result<Self> {
        Self::map(Way::Libc, 0, pages, PRIVATE, -1)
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
