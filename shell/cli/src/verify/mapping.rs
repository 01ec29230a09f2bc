//! Cases that unmap, move or discard private memory.
#![allow(unsafe_code, reason = "replaces pages on purpose")]

use std::mem;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};

use super::calls::{PRIVATE, READ_WRITE, Scratch, Unsupported, Way, by_number, call, checked};
use super::probe::{PAGES, Probe, bytes};

/// `MADV_GUARD_INSTALL` and `MADV_GUARD_REMOVE`.
pub(super) const GUARD: [i32; 2] = [102, 103];
const MOVE_TO: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;

/// Runs `change` on `scratch` between two uses. It leaves writable pages there.
pub(super) fn around(
    probe: &mut Probe<'_>,
    scratch: Scratch,
    change: impl FnOnce(Way, usize) -> Result<()>,
) -> Result<()> {
    // SAFETY: the pages are the case's own.
    unsafe { probe.before(scratch.address)? };
    change(probe.way, scratch.address)?;
    // SAFETY: as above.
    unsafe { probe.after(scratch.address) }
}

pub(super) fn around_private(
    probe: &mut Probe<'_>,
    change: impl FnOnce(Way, usize) -> Result<()>,
) -> Result<()> {
    around(probe, Scratch::new(PAGES)?, change)
}

/// The scratch mapping that the hole is in unmaps the new pages.
fn refill(way: Way, address: usize, pages: usize) -> Result<()> {
    Scratch::refill(way, address, pages).map(mem::forget)
}

fn unmap(probe: &mut Probe<'_>, first: usize, pages: usize) -> Result<()> {
    around_private(probe, |way, address| {
        // SAFETY: the range is inside the case's own.
        unsafe { call!(way, munmap, SYS_munmap, address + bytes(first), bytes(pages))? };
        refill(way, address + bytes(first), pages)
    })
}

pub(super) fn unmap_all(probe: &mut Probe<'_>) -> Result<()> {
    unmap(probe, 0, PAGES)
}

pub(super) fn unmap_middle(probe: &mut Probe<'_>) -> Result<()> {
    unmap(probe, 1, 1)
}

pub(super) fn map_over(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own.
    around_private(probe, |way, address| unsafe {
        call!(
            way,
            mmap,
            SYS_mmap,
            address,
            bytes(PAGES),
            READ_WRITE,
            PRIVATE | libc::MAP_FIXED,
            -1_i32,
            0
        )
        .map(drop)
    })
}

/// # Safety
/// Both ranges are the case's own.
unsafe fn relocate(way: Way, from: usize, to: usize, flags: i32) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        call!(way, mremap, SYS_mremap, from, bytes(PAGES), bytes(PAGES), MOVE_TO | flags; to)
            .map(drop)
    }
}

pub(super) fn move_away(probe: &mut Probe<'_>) -> Result<()> {
    let other = Scratch::new(PAGES)?;
    around_private(probe, |way, address| {
        // SAFETY: both are the case's own.
        unsafe { relocate(way, address, other.address, 0)? };
        refill(way, address, PAGES)
    })
}

pub(super) fn move_and_keep(probe: &mut Probe<'_>) -> Result<()> {
    let other = Scratch::new(PAGES)?;
    // SAFETY: both are the case's own.
    around_private(probe, |way, address| unsafe {
        relocate(way, address, other.address, libc::MREMAP_DONTUNMAP)
    })
}

pub(super) fn move_onto(probe: &mut Probe<'_>) -> Result<()> {
    let other = Scratch::new(PAGES)?;
    around_private(probe, |way, address| {
        // SAFETY: both are the case's own.
        unsafe { relocate(way, other.address, address, 0)? };
        mem::forget(other);
        Ok(())
    })
}

pub(super) fn shrink(probe: &mut Probe<'_>) -> Result<()> {
    around_private(probe, |way, address| {
        // SAFETY: the range is the case's own.
        unsafe { call!(way, mremap, SYS_mremap, address, bytes(PAGES), bytes(1), 0)? };
        refill(way, address + bytes(1), PAGES - 1)
    })
}

pub(super) fn advise(probe: &mut Probe<'_>, advice: &[i32]) -> Result<()> {
    around_private(probe, |way, address| {
        // SAFETY: the range is the case's own.
        advice.iter().try_for_each(|&advice| unsafe {
            call!(way, madvise, SYS_madvise, address, bytes(PAGES), advice).map(drop)
        })
    })
}

/// glibc ignores `POSIX_MADV_DONTNEED`, and passes any other number to the kernel.
pub(super) fn advise_through_posix(probe: &mut Probe<'_>) -> Result<()> {
    around_private(probe, |_, address| {
        // SAFETY: the range is the case's own.
        let code =
            unsafe { libc::posix_madvise(address as _, bytes(PAGES), libc::MADV_DONTNEED_LOCKED) };
        ensure!(code == 0, Unsupported(format!("posix_madvise failed with code {code}")));
        Ok(())
    })
}

pub(super) fn advise_own_process(probe: &mut Probe<'_>) -> Result<()> {
    type Function = unsafe extern "C" fn(i32, *const libc::iovec, usize, i32, u32) -> isize;
    // SAFETY: the descriptor is new, the symbol has that type, and the range is the case's own.
    around_private(probe, |way, address| unsafe {
        let process =
            checked("pidfd_open", libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0) as isize)?;
        let process = OwnedFd::from_raw_fd(process as i32);
        let range = libc::iovec { iov_base: address as _, iov_len: bytes(PAGES) };
        let function: Option<Function> =
            mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"process_madvise".as_ptr()));
        let result = match (way, function) {
            (Way::Libc, Some(function)) => {
                function(process.as_raw_fd(), &range, 1, libc::MADV_DONTNEED, 0)
            }
            (Way::Libc, None) => return Err(Unsupported("this libc lacks it".into()).into()),
            _ => {
                let range = (&raw const range).expose_provenance();
                let arguments =
                    [process.as_raw_fd() as usize, range, 1, libc::MADV_DONTNEED as usize];
                by_number(way, libc::SYS_process_madvise, arguments)
            }
        };
        checked("process_madvise", result).map(drop)
    })
}

pub(super) fn advise_through_ring(probe: &mut Probe<'_>) -> Result<()> {
    let mut ring =
        io_uring::IoUring::new(1).map_err(|cause| Unsupported(format!("no io_uring: {cause}")))?;
    around_private(probe, |_, address| {
        let operation =
            io_uring::opcode::Madvise::new(address as _, bytes(PAGES) as _, libc::MADV_DONTNEED);
        // SAFETY: the range is the case's own.
        unsafe { ring.submission().push(&operation.build())? };
        ring.submit_and_wait(1)?;
        let code = ring.completion().next().map(|completion| completion.result());
        ensure!(code == Some(0), Unsupported("the kernel refused the operation".into()));
        Ok(())
    })
}

pub(super) fn protect(probe: &mut Probe<'_>, rights: i32) -> Result<()> {
    around_private(probe, |way, address| {
        // SAFETY: the range is the case's own.
        let set = |rights: i32| unsafe {
            call!(way, mprotect, SYS_mprotect, address, bytes(PAGES), rights).map(drop)
        };
        [rights, READ_WRITE].into_iter().try_for_each(set)
    })
}
