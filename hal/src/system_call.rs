//! System calls that do not pass through libc, for hooks and for the hit.
#![allow(unsafe_code, reason = "enters the kernel")]

use std::ffi::c_long;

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
    #[inline(always)]
    pub(crate) unsafe fn make(&self) -> isize {
        let [a, b, c, d, e, f] = self.arguments;
        let result: isize;
        // SAFETY: the caller's promise, and the kernel's calling convention.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                "syscall",
                inlateout("rax") self.number as isize => result,
                in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "svc #0",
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
