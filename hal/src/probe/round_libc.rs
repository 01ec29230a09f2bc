//! System calls as other code makes them without libc.
#![allow(unsafe_code, reason = "makes any system call")]

use std::ffi::c_long;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::{mem, ptr};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::system::raw::Call;

/// A function that makes the `Call` which it is given.
const CODE: &[u8] = std::cfg_select! {
    target_arch = "x86_64" => { &[
        0x48, 0x8B, 0x07, 0x48, 0x8B, 0x77, 16, 0x48, 0x8B, 0x57, 24, // loads rax, rsi and rdx
        0x4C, 0x8B, 0x57, 32, 0x4C, 0x8B, 0x47, 40, 0x4C, 0x8B, 0x4F, 48, // r10, r8 and r9
        0x48, 0x8B, 0x7F, 8, 0x0F, 0x05, 0xC3, // rdi; syscall; ret
    ] }
    target_arch = "aarch64" => { &[
        0x08, 0x24, 0x40, 0xA9, 0x01, 0x08, 0x41, 0xA9, // loads x8, x9, x1 and x2
        0x03, 0x10, 0x42, 0xA9, 0x05, 0x18, 0x40, 0xF9, // x3, x4 and x5
        0xE0, 0x03, 0x09, 0xAA, 0x01, 0x00, 0x00, 0xD4, 0xC0, 0x03, 0x5F, 0xD6, // mov x0, x9; svc; ret
    ] }
    _ => { &[] }
};

/// Code with a call that cannot be hooked, as Go's runtime has.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct RawCode(unsafe extern "C" fn(&Call) -> isize);

impl RawCode {
    /// Maps it for good, from a file that is named `raw-code`.
    pub fn load() -> io::Result<Self> {
        static LOADED: OnceLock<RawCode> = OnceLock::new();
        if let Some(&loaded) = LOADED.get() {
            return Ok(loaded);
        }
        let mut file = File::from(memfd_create(c"raw-code", MemfdFlags::CLOEXEC)?);
        file.write_all(CODE)?;
        let rights = libc::PROT_READ | libc::PROT_EXEC;
        // SAFETY: a new mapping, which holds that function and is never unmapped.
        unsafe {
            match libc::mmap(
                ptr::null_mut(),
                CODE.len(),
                rights,
                libc::MAP_PRIVATE,
                file.as_raw_fd(),
                0,
            ) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                code => Ok(*LOADED.get_or_init(|| mem::transmute::<*mut libc::c_void, Self>(code))),
            }
        }
    }

    /// Returns the call's result, or its negated error code.
    ///
    /// # Safety
    /// Whatever the call itself requires.
    pub unsafe fn call(self, number: c_long, arguments: [usize; 6]) -> isize {
        // SAFETY: the caller's promise.
        unsafe { (self.0)(&Call { number, arguments }) }
    }
}

/// Does [`RawCode::call`] by an instruction in compiled code, which the survey hooks, as `rustix` has.
///
/// # Safety
/// Whatever the call itself requires.
#[inline(never)]
pub unsafe fn inline_call(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller's promise, and the kernel's calling convention.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => {
                // A hook needs a long instruction that does not start at the end of a cache line.
                std::arch::asm!(
                    "mov r11d, 0", "mov r11d, 0", "syscall",
                    inlateout("rax") number as isize => result,
                    in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
                    out("rcx") _, out("r11") _,
                    options(nostack, preserves_flags),
                );
            }
            target_arch = "aarch64" => {
                std::arch::asm!(
                    "svc #0",
                    in("x8") number, inlateout("x0") a as isize => result,
                    in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
                    options(nostack, preserves_flags),
                );
            }
            _ => { result = Call { number, arguments: [a, b, c, d, e, f] }.make(); }
        }
    }
    result
}
