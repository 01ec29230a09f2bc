//! Memory calls through libc or round it.

use pindown::{Access, Context};

use crate::page;

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// How a call is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// By libc's function for it.
    Libc,
    /// By libc's `syscall`.
    Syscall,
    /// By an instruction in compiled code, which the survey hooks.
    Inline,
    /// By code that cannot be hooked, which the first such call maps.
    Raw,
    /// By an instruction that neither the hooks nor the survey see, like one that is made at run time.
    Unseen,
}

impl Way {
    /// Maps `pages` that are private and writable: at `address` unless that is 0, over whatever is there.
    ///
    /// # Safety
    /// Nothing uses what is there.
    pub unsafe fn map_at(self, address: usize, pages: usize) -> usize {
        let (len, flags) =
            (pages * page(), PRIVATE | if address == 0 { 0 } else { libc::MAP_FIXED });
        // SAFETY: the caller's promise.
        let mapped = unsafe {
            match self {
                Self::Libc => libc::mmap(address as _, len, 3, flags, -1, 0) as isize,
                _ => self.call(libc::SYS_mmap, [address, len, 3, flags as usize, usize::MAX]),
            }
        };
        usize::try_from(mapped).unwrap()
    }

    /// Maps `pages` anywhere.
    pub fn map(self, pages: usize) -> usize {
        // SAFETY: nothing is replaced.
        unsafe { self.map_at(0, pages) }
    }

    /// Unmaps `pages` at `address`.
    ///
    /// # Safety
    /// Nothing uses them.
    pub unsafe fn unmap(self, address: usize, pages: usize) {
        // SAFETY: the caller's promise.
        let code = unsafe {
            match self {
                Self::Libc => libc::munmap(address as _, pages * page()) as isize,
                _ => self.call(libc::SYS_munmap, [address, pages * page(), 0, 0, 0]),
            }
        };
        assert_eq!(code, 0);
    }

    /// Drops the contents of the page at `address`.
    ///
    /// # Safety
    /// Nothing needs them.
    pub unsafe fn discard(self, address: usize) {
        // SAFETY: the caller's promise.
        let code = unsafe {
            match self {
                Self::Libc => libc::madvise(address as _, page(), libc::MADV_DONTNEED) as isize,
                _ => self
                    .call(libc::SYS_madvise, [address, page(), libc::MADV_DONTNEED as usize, 0, 0]),
            }
        };
        assert_eq!(code, 0);
    }

    unsafe fn call(self, number: libc::c_long, [a, b, c, d, e]: [usize; 5]) -> isize {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Inline => pindown_hal::inline_call(number, [a, b, c, d, e, 0]),
                Self::Raw => pindown_hal::RawCode::load().unwrap().call(number, [a, b, c, d, e, 0]),
                Self::Unseen => {
                    pindown_hal::raw(number, [a, b, c, d, e]).map_or(-1, |it| it as isize)
                }
                _ => libc::syscall(number, a, b, c, d, e, 0_usize) as isize,
            }
        }
    }
}

/// The key that `context` gives for the byte at `address`.
pub fn key(context: &Context, address: usize) -> u32 {
    context.pin(address as _, 1, Access::REMOTE_WRITE).unwrap().keys().lkey as u32
}

/// Whether the byte at `address` keeps its key from one pin to the next.
pub fn is_cached(context: &Context, address: usize) -> bool {
    key(context, address) == key(context, address)
}

/// Whether it does so even where the monitor's system call is forbidden.
pub fn is_hit_unchecked(context: &Context, address: usize) -> bool {
    let first = key(context, address);
    let again = || {
        crate::forbid(libc::SYS_ioctl, libc::EPERM);
        key(context, address)
    };
    std::thread::scope(|scope| scope.spawn(again).join().unwrap()) == first
}
