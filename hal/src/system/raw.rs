//! System calls that do not pass through libc, for hooks and for the hit.
#![allow(unsafe_code, reason = "enters the kernel")]

use std::ffi::c_long;
use std::io;

use pindown_core::Span;

/// An instruction that does nothing. It follows each call from here, so that no survey counts that call.
#[cfg(has_hooks)]
pub(crate) const OWN_MARK: [u8; 4] = MARK.to_le_bytes();
/// `nop dword ptr [rax + 0x70]`
#[cfg(target_arch = "x86_64")]
const MARK: u32 = 0x7040_1F0F;
/// `movk xzr, #0x7064`
#[cfg(target_arch = "aarch64")]
const MARK: u32 = 0xF28E_0C9F;

/// Makes a call that no hook sees. It leaves `errno` alone, and is no cancellation point.
///
/// # Safety
/// Whatever the call itself requires.
#[inline]
pub unsafe fn raw<const N: usize>(number: c_long, given: [usize; N]) -> io::Result<usize> {
    let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the caller's promise.
    match unsafe { Call { number, arguments }.make() } {
        code @ -4095..0 => Err(io::Error::from_raw_os_error(-code as i32)),
        value => Ok(value as usize),
    }
}

/// Anonymous pages that no hook sees come or go. They are unmapped on drop.
#[derive(Debug)]
pub(crate) struct RawPages(Span);

impl RawPages {
    /// `len` private, writable bytes, at `hint` if that is free.
    pub(crate) fn map(hint: usize, len: usize) -> io::Result<Self> {
        Self::new(hint, len, libc::MAP_PRIVATE)
    }

    /// `len` writable bytes that forked children share.
    pub(crate) fn shared(len: usize) -> io::Result<Self> {
        Self::new(0, len, libc::MAP_SHARED)
    }

    fn new(hint: usize, len: usize, sharing: i32) -> io::Result<Self> {
        let [rights, flags] = [libc::PROT_READ | libc::PROT_WRITE, sharing | libc::MAP_ANONYMOUS];
        // SAFETY: without `MAP_FIXED`, nothing is replaced.
        let start = unsafe {
            raw(libc::SYS_mmap, [hint, len, rights as usize, flags as usize, usize::MAX])
        };
        Ok(Self(Span::new(start?, len).ok_or(io::ErrorKind::InvalidInput)?))
    }

    pub(crate) fn span(&self) -> Span {
        self.0
    }
}

impl Drop for RawPages {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and are not used again.
        let _ = unsafe { raw(libc::SYS_munmap, [self.0.start(), self.0.len()]) };
    }
}

/// Sets the protection of `pages`, unseen by the hooks.
///
/// # Safety
/// Nothing relies on a right that they lose.
pub(crate) unsafe fn protect(pages: Span, rights: i32) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { raw(libc::SYS_mprotect, [pages.start(), pages.len(), rights as usize]) }.map(drop)
}

/// Whether the word at `page` can be read.
pub(crate) fn is_readable(page: usize) -> bool {
    const NO_SUCH_ACTION: usize = 99;
    // SAFETY: the kernel reads a set of signals there, and then rejects the action.
    let outcome = unsafe { raw(libc::SYS_rt_sigprocmask, [NO_SUCH_ACTION, page, 0, 8]) };
    outcome.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// The hooks' entry code relies on this layout.
#[repr(C)]
pub(crate) struct Call {
    pub(crate) number: c_long,
    pub(crate) arguments: [usize; 6],
}

impl Call {
    /// Returns the result, or the negated error code.
    ///
    /// # Safety
    /// Whatever the call itself requires.
    #[inline]
    pub(crate) unsafe fn make(&self) -> isize {
        let [a, b, c, d, e, f] = self.arguments;
        let result: isize;
        // SAFETY: the caller's promise, and the kernel's calling convention.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                "syscall",
                ".long {mark}",
                mark = const MARK,
                inlateout("rax") self.number as isize => result,
                in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "svc #0",
                ".inst {mark}",
                mark = const MARK,
                in("x8") self.number,
                inlateout("x0") a as isize => result,
                in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
                options(nostack),
            );
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            {
                result = match libc::syscall(self.number, a, b, c, d, e, f) {
                    -1 => -(*libc::__errno_location() as isize),
                    value => value as isize,
                };
            }
        }
        result
    }
}
