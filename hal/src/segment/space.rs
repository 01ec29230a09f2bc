//! File systems, and setting space aside in them.
#![allow(unsafe_code, reason = "calls libc")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pindown_core::PageSize;

use super::Location;
use crate::error::checked;
use crate::{Error, ErrorKind, host};

/// How the names of their types start.
const NETWORKED: [&str; 14] = [
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "ceph",
    "9p",
    "afs",
    "beegfs",
    "panfs",
    "wekafs",
    "virtiofs",
    "fuse.sshfs",
    "fuse.gluster",
];
const TMPFS: u32 = 0x0102_1994;
const HUGETLBFS: u32 = 0x9584_58F6;

/// What matters about the place where segments are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileSystem {
    /// The size of the pages of its files.
    pub page_size: PageSize,
    /// The bytes that are left, if it has a limit.
    pub free_bytes: Option<u64>,
    /// Whether its files are kept on another host.
    pub is_networked: bool,
    pub(super) is_in_memory: bool,
}

impl FileSystem {
    /// The one that holds `path`.
    pub fn of(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { is_networked: is_networked(&file) == Some(true), ..Self::of_file(&file)? })
    }

    /// It leaves `is_networked` false.
    pub(super) fn of_file(file: &File) -> io::Result<Self> {
        // SAFETY: zeros are a valid `statfs64`, which the call fills.
        let status = unsafe {
            let mut status: libc::statfs64 = std::mem::zeroed();
            checked(libc::fstatfs64(file.as_raw_fd(), &mut status)).map(|_| status)?
        };
        let (magic, block) = (status.f_type as u32, status.f_bsize as usize);
        Ok(Self {
            page_size: PageSize::new(block)
                .filter(|_| magic == HUGETLBFS)
                .unwrap_or_else(host::page_size),
            free_bytes: (status.f_blocks != 0)
                .then(|| status.f_bavail.saturating_mul(block as u64)),
            is_networked: false,
            is_in_memory: [TMPFS, HUGETLBFS].contains(&magic),
        })
    }
}

/// By the table of mounts, since some of them pass the server's magic number through.
fn is_networked(file: &File) -> Option<bool> {
    let device = file.metadata().ok()?.dev();
    let (device, mounts) = (
        format!("{}:{}", libc::major(device), libc::minor(device)),
        std::fs::read("/proc/self/mountinfo").ok()?,
    );
    let mounts = String::from_utf8_lossy(&mounts);
    let (_, kind) =
        mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?.split_once(" - ")?;
    Some(NETWORKED.iter().any(|name| kind.starts_with(name)))
}

/// Gives `file` all of its pages, so that touching one never raises `SIGBUS`.
pub(super) fn reserve(file: &File, len: usize, location: &Location) -> Result<(), Error> {
    let free = || FileSystem::of_file(file).ok().and_then(|it| it.free_bytes);
    let is_short = || {
        let (place, free) =
            (location.file_system(), free().map_or("fewer".into(), |free| free.to_string()));
        let message = format_args!(
            "the segment needs {len} bytes, and {place:?} has {free} free; enlarge it (docker run \
             --shm-size), clean it (pindown segments --clean), or choose a smaller size or shm_backend=sysv"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    };
    if free().is_some_and(|free| free < len as u64) {
        return Err(is_short());
    }
    // Past this limit the kernel sends a signal.
    if let Some(limit) = host::limit(libc::RLIMIT_FSIZE as _).filter(|&limit| limit < len) {
        let message = format_args!(
            "the segment needs {len} bytes, and a file may have {limit}; raise ulimit -f"
        );
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    // In pieces, since a signal undoes the whole of a call.
    const PIECE: usize = 32 << 20;
    let mut done = 0;
    while done < len {
        let piece = PIECE.min(len - done);
        // SAFETY: the descriptor is open.
        match unsafe { libc::posix_fallocate64(file.as_raw_fd(), done as i64, piece as i64) } {
            0 => done += piece,
            libc::EINTR => {}
            libc::ENOSPC | libc::ENOMEM | libc::EDQUOT => {
                // So that the message says what was free to begin with.
                let _ = file.set_len(0);
                return Err(is_short());
            }
            code => {
                return Err(
                    location.failure("reserve space for", io::Error::from_raw_os_error(code))
                );
            }
        }
    }
    Ok(())
}
