//! Whether this kernel leaves a pinned page in place when its protection changes, or the process forks.
//!
//! From Linux 5.9 to 5.18, `mprotect` leaves a private page read-only in the page table, and the
//! next store copies it if anything else holds it.
#![allow(unsafe_code, reason = "experiments on a page of its own")]

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{mem, ptr};

use crate::host;
use crate::system::raw::{RawPages, protect, raw};
use crate::system::streams::above_standard_streams;

/// Whether a fork leaves every pinned page with the parent, huge ones too. In doubt, it does not.
///
/// Trying it would take a fork, which costs a large process seconds and breaks its keys if the answer is
/// no. So it tries a call that only such kernels have, and then asks the kernel's RDMA core, which knows
/// of backports.
pub fn copies_pinned_pages_on_fork() -> bool {
    const IBV_FORK_UNNEEDED: libc::c_int = 2;
    // SAFETY: with no length, the kernel only checks the advice. If the process has that function,
    // it has that type, and only reads. The program must not find our failure in `dlerror`.
    unsafe {
        raw(libc::SYS_madvise, [0, 0, libc::MADV_POPULATE_READ as usize]).is_ok() || {
            let ask: Option<extern "C" fn() -> libc::c_int> = mem::transmute(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"ibv_is_fork_initialized".as_ptr(),
            ));
            ask.or_else(|| (libc::dlerror(), None).1).is_some_and(|ask| ask() == IBV_FORK_UNNEEDED)
        }
    }
}

/// Whether `mprotect` and then a store take a page from under its key. In doubt, they do.
///
/// The first call finds out. Later ones are safe inside `malloc`.
pub fn mprotect_moves_pinned_pages() -> bool {
    /// 0, or one more than the answer. Relaxed: it guards no memory.
    static VERDICT: AtomicU8 = AtomicU8::new(0);
    if VERDICT.load(Relaxed) == 0 {
        VERDICT.store(1 + u8::from(experiment().unwrap_or(true)), Relaxed);
    }
    VERDICT.load(Relaxed) == 2
}

/// A pipe holds the page as a device would, which needs no device and no privilege.
fn experiment() -> io::Result<bool> {
    let page = RawPages::map(0, host::page_size().bytes())?;
    let first = ptr::with_exposed_provenance_mut::<[u8; 2]>(page.span().start());
    // SAFETY: the page is ours, and writable whenever this runs.
    let store = |byte| unsafe { first.write_volatile([byte; 2]) };
    let (mut reader, writer) = above_standard_streams(io::pipe)?;
    store(1);
    let part = libc::iovec { iov_base: first.cast(), iov_len: 2 };
    let arguments = [writer.as_raw_fd() as usize, (&raw const part).expose_provenance(), 1];
    // SAFETY: it only reads the page.
    let is_spliced = unsafe { raw(libc::SYS_vmsplice, arguments) }.is_ok_and(|bytes| bytes == 2);
    let mut pipe_shows = |byte| {
        let mut found = [0];
        reader.read_exact(&mut found).is_ok() && found == [byte]
    };
    store(2);
    let is_held = is_spliced && pipe_shows(2);

    // Under `mlockall`, the fault comes inside `mprotect`.
    let faults_before = faults();
    for rights in [libc::PROT_READ, libc::PROT_READ | libc::PROT_WRITE] {
        // SAFETY: nothing uses the page meanwhile.
        unsafe { protect(page.span(), rights)? };
    }
    store(3);
    // Where `vmsplice` is forbidden or copies, a store with no fault still shows that nothing moved.
    Ok(if is_held { !pipe_shows(3) } else { faults() != faults_before })
}

fn faults() -> libc::c_long {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_minflt
    }
}
