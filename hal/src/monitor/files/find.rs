//! Getting hold of the file behind a mapping, and telling whether the kernel reports its changes.
//!
//! Files are opened only with `O_PATH`, since closing any other descriptor would drop the program's
//! record locks on them.
#![allow(unsafe_code, reason = "asks about the program's own descriptors")]

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use linux_raw_sys::general as kernel;
use pindown_core::Span;
use rustix::fs::{Mode, OFlags};

use crate::monitor::mappings::{FileView, link_of};
use crate::system::raw::raw;
use crate::{Error, error, host};

const IN_MEMORY: [&str; 3] = ["tmpfs", "hugetlbfs", "ramfs"];
/// Their files lose pages only through this host's calls.
const ON_DISK: [&str; 10] =
    ["ext4", "ext3", "ext2", "xfs", "btrfs", "f2fs", "bcachefs", "squashfs", "erofs", "overlay"];

const REMEDY: &str = "if nobody truncates it or punches holes in it, pin it persistently or set \
                      cache_shared_mappings=on";

/// A mapped file that can lose pages only with a report to inotify, or not at all.
#[derive(Debug)]
pub struct MappedFile {
    /// `None` if it is sealed against every loss.
    pub(super) handle: Option<File>,
    /// Whether its pages are written back to a disk.
    pub is_on_disk: bool,
    /// What it was opened by.
    pub(super) path: PathBuf,
}

const HAS_HOLES: &str = "it is shared memory in which a hole can be punched without a report";

impl MappedFile {
    /// Refuses, by its `name` alone, shared memory that has no file: anonymous, or System V's.
    pub fn check_name(name: &Path) -> Result<(), Error> {
        match name == Path::new("/dev/zero (deleted)") || Self::is_segment(name) {
            true => Err(error!(Unavailable, "{HAS_HOLES}", "{REMEDY}")),
            false => Ok(()),
        }
    }

    /// Whether `name` is that of a System V segment.
    pub fn is_segment(name: &Path) -> bool {
        name.as_os_str().as_bytes().starts_with(b"/SYSV")
    }

    /// Finds the file of a mapping that the program vouches for, on whatever file system it is.
    pub fn vouched(span: Span, view: FileView, name: &Path) -> Option<Self> {
        open(span, view, name).map(|(handle, path)| Self {
            handle: Some(handle),
            is_on_disk: false,
            path,
        })
    }

    /// Finds the file of the mapping `span`, which has that `view` and `name`.
    pub fn find(span: Span, view: FileView, name: &Path) -> Result<Self, Error> {
        let refuse = |reason| error!(Unavailable, "{reason}", "{REMEDY}");
        let system = host::file_system_type(view.device);
        // First, since opening a file there could wait for a server.
        if let Some(name) =
            system.as_deref().filter(|it| !IN_MEMORY.contains(it) && !ON_DISK.contains(it))
        {
            return Err(error!(
                Unavailable,
                "its file is on {name}, which can change without a report", "{REMEDY}"
            ));
        }
        let (handle, path) = open(span, view, name).ok_or_else(|| {
            refuse(match name.as_os_str().as_bytes().ends_with(b" (deleted)") {
                true => "it has no name, and the process has no descriptor of it",
                false => "its file cannot be opened",
            })
        })?;
        // Older kernels give a mapping the device of the layer underneath.
        let is_overlay = rustix::fs::fstatfs(&handle)
            .is_ok_and(|it| it.f_type as u32 == kernel::OVERLAYFS_SUPER_MAGIC);
        match if is_overlay { Some("overlay") } else { system.as_deref() } {
            // `MADV_REMOVE` acts on the layer underneath, whose reports do not reach this file.
            Some("overlay") if view.is_shared => Err(refuse("it is a shared mapping on overlayfs")),
            Some(name) => {
                Ok(Self { handle: Some(handle), is_on_disk: ON_DISK.contains(&name), path })
            }
            // The kernel's own mounts, as for memfd, report truncation but no holes.
            None => match descriptor_of(view).map_or(0, |number| seals(number, view)) {
                seals if seals & (libc::F_SEAL_WRITE | libc::F_SEAL_FUTURE_WRITE) == 0 => {
                    Err(refuse(HAS_HOLES))
                }
                seals => {
                    let handle = (seals & libc::F_SEAL_SHRINK == 0).then_some(handle);
                    Ok(Self { handle, is_on_disk: false, path })
                }
            },
        }
    }
}

fn open(span: Span, view: FileView, name: &Path) -> Option<(File, PathBuf)> {
    let open = |path: &Path| {
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        handle
            .ok()
            .map(File::from)
            .filter(|file| is_the_file(file, view))
            .map(|it| (it, path.into()))
    };
    // The link can be followed only with privileges.
    let by_link = || open(&link_of(span).ok()?);
    let by_descriptor = || open(format!("/proc/thread-self/fd/{}", descriptor_of(view)?).as_ref());
    open(name).or_else(by_link).or_else(by_descriptor)
}

/// Whether `file` is the regular file that a mapping with that `view` shows.
#[inline(never)] // As for `inode_of`.
pub(crate) fn is_the_file(file: &File, view: FileView) -> bool {
    // These two give `stat` another device than the mapping has.
    let has_own_numbers = || {
        let magic = rustix::fs::fstatfs(file).map_or(0, |it| it.f_type as u32);
        [kernel::OVERLAYFS_SUPER_MAGIC, kernel::BTRFS_SUPER_MAGIC].contains(&magic)
    };
    file.metadata().is_ok_and(|it| {
        it.is_file() && it.ino() == view.inode && (it.dev() == view.device || has_own_numbers())
    })
}

fn has_the_file(number: i32, view: FileView) -> bool {
    // Without asking any server, which may not answer.
    let (path, flags) =
        (format!("/proc/thread-self/fd/{number}"), rustix::fs::AtFlags::STATX_DONT_SYNC);
    rustix::fs::statx(rustix::fs::CWD, path, flags, rustix::fs::StatxFlags::INO).is_ok_and(|it| {
        (it.stx_ino, libc::makedev(it.stx_dev_major, it.stx_dev_minor)) == (view.inode, view.device)
    })
}

/// One of the program's descriptors of the file.
fn descriptor_of(view: FileView) -> Option<i32> {
    let entries = fs::read_dir("/proc/thread-self/fd").ok()?.flatten();
    let mut numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // One that was opened with `O_PATH` cannot be asked for seals.
    let is_open = |number| control(number, libc::F_GETFL) & libc::O_PATH == 0;
    numbers.find(|&number| has_the_file(number, view) && is_open(number))
}

/// The file's seals, unless the program has meanwhile given the number to another file.
fn seals(number: i32, view: FileView) -> i32 {
    let seals = control(number, libc::F_GET_SEALS);
    if has_the_file(number, view) { seals } else { 0 }
}

fn control(number: i32, question: i32) -> i32 {
    // SAFETY: both questions touch no memory, and change nothing.
    unsafe { raw(libc::SYS_fcntl, [number as usize, question as usize]) }.unwrap_or(0) as i32
}
