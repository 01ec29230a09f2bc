//! Cases with memory that a file or another process shares.
#![allow(unsafe_code, reason = "replaces pages on purpose")]

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Result, ensure};

use super::calls::{Scratch, Unsupported, Way, call, checked, memory_file};
use super::mapping::{around, around_private};
use super::probe::{PAGES, Probe, bytes};

/// Attaches a new System V segment, which goes when it is detached.
///
/// # Safety
/// Under `SHM_REMAP`, the pages at `address` are the case's own.
unsafe fn attach_new(way: Way, address: usize, flags: i32) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let id = checked("shmget", libc::shmget(libc::IPC_PRIVATE, bytes(PAGES), 0o600) as isize)?;
        let attached = call!(way, shmat, SYS_shmat, id, address, flags);
        libc::shmctl(id as i32, libc::IPC_RMID, std::ptr::null_mut());
        attached.map(drop)
    }
}

pub(super) fn attach_over(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own.
    around_private(probe, |way, address| unsafe { attach_new(way, address, libc::SHM_REMAP) })
}

pub(super) fn detach(probe: &mut Probe<'_>) -> Result<()> {
    let scratch = Scratch::new(PAGES)?;
    // SAFETY: the range is the case's own.
    unsafe { attach_new(probe.way, scratch.address, libc::SHM_REMAP)? };
    // SAFETY: as above.
    around(probe, scratch, |way, address| unsafe {
        call!(way, shmdt, SYS_shmdt, address)?;
        attach_new(way, address, 0)
    })
}

fn around_file(
    probe: &mut Probe<'_>,
    flags: i32,
    change: impl FnOnce(&File, Way, usize) -> Result<()>,
) -> Result<()> {
    let file = memory_file()?;
    file.set_len(bytes(PAGES) as u64)?;
    let scratch = Scratch::map(probe.way, 0, PAGES, flags, file.as_raw_fd())?;
    around(probe, scratch, |way, address| change(&file, way, address))
}

pub(super) fn remove(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own.
    around_file(probe, libc::MAP_SHARED, |_, way, address| unsafe {
        call!(way, madvise, SYS_madvise, address, bytes(PAGES), libc::MADV_REMOVE).map(drop)
    })
}

fn anonymous() -> Result<Scratch> {
    Scratch::map(Way::Libc, 0, PAGES, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1)
}

pub(super) fn remove_in_child(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own, and the child makes only system calls.
    around(probe, anonymous()?, |_, address| unsafe {
        let (child, mut status) = (checked("fork", libc::fork() as isize)? as libc::pid_t, 1);
        if child == 0 {
            libc::_exit(libc::madvise(address as _, bytes(PAGES), libc::MADV_REMOVE));
        }
        libc::waitpid(child, &mut status, 0);
        ensure!(status == 0, Unsupported("the child does not have the pages".into()));
        Ok(())
    })
}

pub(super) fn remove_in_alias(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own, and so is its second mapping.
    around(probe, anonymous()?, |way, address| unsafe {
        let alias = call!(way, mremap, SYS_mremap, address, 0, bytes(PAGES), libc::MREMAP_MAYMOVE)?;
        let removed = call!(way, madvise, SYS_madvise, alias, bytes(PAGES), libc::MADV_REMOVE);
        call!(way, munmap, SYS_munmap, alias, bytes(PAGES)).and(removed).map(drop)
    })
}

pub(super) fn punch_hole(probe: &mut Probe<'_>) -> Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the file is the case's own.
    around_file(probe, libc::MAP_SHARED, |file, _, _| unsafe {
        checked("fallocate", libc::fallocate(file.as_raw_fd(), mode, 0, bytes(PAGES) as _) as isize)
            .map(drop)
    })
}

pub(super) fn truncate(probe: &mut Probe<'_>, flags: i32) -> Result<()> {
    around_file(probe, flags, |file, _, _| {
        Ok(file.set_len(0).and_then(|()| file.set_len(bytes(PAGES) as u64))?)
    })
}

/// Forks with pinned pages. While a child shares them, a write would move unprotected pages away
/// from under their key.
pub(super) fn fork(probe: &mut Probe<'_>) -> Result<()> {
    let mut child = None;
    let result = around_private(probe, |_, _| {
        // SAFETY: the child makes only system calls.
        unsafe {
            child = Some(checked("fork", libc::fork() as isize)? as libc::pid_t);
            if child == Some(0) {
                libc::sleep(60);
                libc::_exit(0);
            }
        }
        Ok(())
    });
    if let Some(child) = child {
        // SAFETY: it is our child, and has not been waited for.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, std::ptr::null_mut(), 0);
        }
    }
    result
}
