//! Cases with mapped files, which another process changes, and with the program's own data.
#![allow(unsafe_code, reason = "replaces pages on purpose")]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::{mem, process, ptr};

use anyhow::{Result, anyhow, ensure};
use pindown::{Access, Monitor};

use super::calls::{Scratch, Unsupported, call, checked};
use super::mapping::around;
use super::probe::{PAGES, Probe, bytes};

pub(super) const MEMORY: &str = "/dev/shm";
pub(super) const DISK: &str = "/var/tmp";

/// A new file in `directory`, which has no name by the time it is returned.
fn new_file(directory: &str) -> Result<File> {
    let path = format!("{directory}/pindown-verify-{}", process::id());
    let file = File::options().read(true).write(true).create_new(true).open(&path);
    let file =
        file.map_err(|cause| anyhow!(Unsupported(format!("cannot make {path}: {cause}"))))?;
    fs::remove_file(path)?;
    file.set_len(bytes(PAGES) as u64)?;
    Ok(file)
}

/// Has a child run `change` on the descriptor and the address of a mapped file. That makes only
/// system calls, and returns -1 if one fails.
pub(super) fn change_elsewhere(
    probe: &mut Probe<'_>,
    directory: &str,
    sharing: i32,
    change: fn(i32, usize) -> i32,
) -> Result<()> {
    let file = new_file(directory)?;
    let scratch = Scratch::map(probe.way, 0, PAGES, sharing, file.as_raw_fd())?;
    // SAFETY: the child makes only system calls. It runs no fork handler, which might end the
    // region and so hide a fault.
    around(probe, scratch, |_, _| unsafe {
        let child =
            checked("clone", libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) as isize)?;
        if child == 0 {
            let rights = libc::PROT_READ | libc::PROT_WRITE;
            let own = libc::mmap(
                ptr::null_mut(),
                bytes(PAGES),
                rights,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            libc::_exit(change(file.as_raw_fd(), own.addr()));
        }
        let mut status = -1;
        libc::waitpid(child as libc::pid_t, &mut status, 0);
        ensure!(status == 0, Unsupported(format!("{directory} does not allow that")));
        Ok(())
    })
}

pub(super) fn truncate(file: i32, _: usize) -> i32 {
    // SAFETY: the file is the case's own.
    unsafe { libc::ftruncate(file, 0) | libc::ftruncate(file, bytes(PAGES) as _) }
}

pub(super) fn punch_hole(file: i32, _: usize) -> i32 {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the file is the case's own.
    unsafe { libc::fallocate(file, mode, 0, bytes(PAGES) as _) }
}

pub(super) fn remove(_: i32, address: usize) -> i32 {
    // SAFETY: the mapping is the case's own.
    unsafe { libc::madvise(address as _, bytes(PAGES), libc::MADV_REMOVE) }
}

/// Puts another file in the place of one. With `is_persistent`, that one has a persistent region.
pub(super) fn replace(
    probe: &mut Probe<'_>,
    directory: &str,
    sharing: i32,
    is_persistent: bool,
) -> Result<()> {
    let (old, new, context) = (new_file(directory)?, new_file(directory)?, probe.context);
    let scratch = Scratch::map(probe.way, 0, PAGES, sharing, old.as_raw_fd())?;
    // With no monitor, the program has to end a persistent region itself.
    if is_persistent && context.statistics()?.monitor != Monitor::None {
        let pin =
            || context.pin_persistent(scratch.address as _, bytes(PAGES), Access::REMOTE_WRITE);
        drop(crate::device::patiently(pin)?);
    }
    around(probe, scratch, |way, address| {
        // SAFETY: the range is the case's own, whose first mapping unmaps the new one.
        unsafe { call!(way, munmap, SYS_munmap, address, bytes(PAGES))? };
        Scratch::map(way, address, PAGES, sharing, new.as_raw_fd()).map(mem::forget)
    })
}

/// Drops the pages of an array that the program's file has filled.
pub(super) fn discard_static(probe: &mut Probe<'_>) -> Result<()> {
    const LARGEST_PAGE: usize = 64 << 10;
    static mut ARRAY: [u8; (PAGES + 1) * LARGEST_PAGE] = [1; _];
    let address = (&raw mut ARRAY).expose_provenance().next_multiple_of(bytes(1));
    // SAFETY: only this case uses the array, and never through a reference.
    unsafe {
        probe.before(address)?;
        call!(probe.way, madvise, SYS_madvise, address, bytes(PAGES), libc::MADV_DONTNEED)?;
        probe.after(address)
    }
}
