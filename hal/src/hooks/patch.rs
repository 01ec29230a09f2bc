//! Writing into code that other threads are running.

use std::ffi::c_long;
use std::{io, ptr};

use pindown_core::Span;

use super::arch;
use crate::error::checked;
use crate::host;
use crate::memory::pointer_to;
use crate::signals::with_signals_blocked;

/// Sends each `(site, system call)` through the interceptor.
///
/// # Safety
/// The sites come from `arch::sites`, this is called once, and forks are held.
pub(super) unsafe fn divert(sites: &[(usize, c_long)]) -> io::Result<()> {
    let addresses = || sites.iter().map(|site| site.0);
    let code = Span::between(addresses().min().unwrap_or(0), addresses().max().unwrap_or(0) + 8)
        .and_then(|code| code.to_pages(host::page_size()))
        .filter(|_| sites.len() * arch::STUB_BYTES <= host::page_size().bytes())
        .ok_or(io::ErrorKind::InvalidInput)?;
    if !synchronise() {
        return Err(io::Error::from_raw_os_error(libc::ENOSYS));
    }

    let stubs = map_near(code)?;
    let stub_of = |index: usize| stubs.start() + index * arch::STUB_BYTES;
    for (index, &(site, system_call)) in sites.iter().enumerate() {
        let stub = arch::stub(stub_of(index), site, system_call);
        // SAFETY: the page is ours, and has room for all the stubs.
        unsafe {
            ptr::with_exposed_provenance_mut::<[u8; arch::STUB_BYTES]>(stub_of(index)).write(stub)
        };
    }
    let is_writable = protect(stubs, 0).and_then(|()| protect(code, libc::PROT_WRITE));
    // SAFETY: the page is ours, and nothing jumps there yet.
    is_writable.inspect_err(|_| _ = unsafe { libc::munmap(pointer_to(stubs), stubs.len()) })?;
    arch::flush(stubs);
    with_signals_blocked(|| {
        synchronise();
        for (index, site) in addresses().enumerate() {
            // SAFETY: the caller's promise; the code is writable, and the stub is within reach.
            unsafe { arch::write_jump(site, stub_of(index), synchronise) };
        }
    });
    protect(code, 0)
}

/// Makes every thread drop the instructions that it has fetched.
fn synchronise() -> bool {
    host::membarrier(
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
        libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
    )
}

fn protect(code: Span, extra: i32) -> io::Result<()> {
    // SAFETY: the code stays readable and executable.
    checked(unsafe {
        libc::mprotect(pointer_to(code), code.len(), libc::PROT_READ | libc::PROT_EXEC | extra)
    })
    .map(drop)
}

/// A page that a jump from anywhere in `code` can reach. Below is tried first, since the stack is above.
fn map_near(code: Span) -> io::Result<Span> {
    const STEP: usize = 1 << 18;
    let page = host::page_size().bytes();
    let distances = || (1..(arch::REACH - code.len()) / STEP - 1).map(|steps| steps * STEP);
    let below = distances().filter_map(|distance| code.start().checked_sub(distance));
    for hint in below.chain(distances().map(|distance| code.end() + distance)) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED` nothing is replaced, and what is unmapped was just mapped.
        unsafe {
            let got = libc::mmap(
                ptr::without_provenance_mut(hint),
                page,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            if got == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            if let Some(stubs) =
                Span::new(got.expose_provenance(), page).filter(|stubs| stubs.start() == hint)
            {
                return Ok(stubs);
            }
            libc::munmap(got, page);
        }
    }
    Err(io::Error::from_raw_os_error(libc::ENOMEM))
}
