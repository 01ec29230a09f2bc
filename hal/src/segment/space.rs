//! File systems, and setting space aside in them.
#![allow(unsafe_code, reason = "calls libc")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use linux_raw_sys::general::{HUGETLBFS_MAGIC, TMPFS_MAGIC};
use pindown_core::PageSize;
use procfs_core::process::MountInfos;

use super::Location;
use crate::{Error, error, host};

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

    /// The file system that holds `file`. It leaves `is_networked` false.
    pub(super) fn of_file(file: &File) -> io::Result<Self> {
        let status = rustix::fs::fstatfs(file)?;
        let (magic, block) = (status.f_type as u32, status.f_bsize as usize);
        Ok(Self {
            page_size: PageSize::new(block)
                .filter(|_| magic == HUGETLBFS_MAGIC)
                .unwrap_or_else(host::page_size),
            free_bytes: (status.f_blocks != 0)
                .then(|| status.f_bavail.saturating_mul(block as u64)),
            is_networked: false,
            is_in_memory: [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&magic),
        })
    }
}

/// Whether `file` is on another host. It goes by the table of mounts, since some of them pass the
/// server's magic number through.
fn is_networked(file: &File) -> Option<bool> {
    let device = file.metadata().ok()?.dev();
    let device = format!("{}:{}", libc::major(device), libc::minor(device));
    let mounts: MountInfos = host::read_proc("self/mountinfo")?;
    let kind = &mounts.iter().find(|mount| mount.majmin == device)?.fs_type;
    Some(NETWORKED.iter().any(|name| kind.starts_with(name)))
}

/// Gives `file` all of its pages, so that touching one never raises `SIGBUS`.
pub(super) fn reserve(file: &File, len: usize, location: &Location) -> Result<(), Error> {
    let free = || FileSystem::of_file(file).ok().and_then(|it| it.free_bytes);
    let is_short = || {
        let (place, free) =
            (location.file_system(), free().map_or("fewer".into(), |free| free.to_string()));
        error!(
            OutOfMemory,
            "the segment needs {len} bytes, and {place:?} has {free} free",
            "enlarge it (docker run --shm-size), clean it (pindown segments --clean), or \
             choose a smaller size or shm_backend=sysv"
        )
    };
    if free().is_some_and(|free| free < len as u64) {
        return Err(is_short());
    }
    // Past this limit the kernel sends a signal.
    if let Some(limit) = host::limit(rustix::process::Resource::Fsize).filter(|&limit| limit < len)
    {
        return Err(error!(
            OutOfMemory,
            "the segment needs {len} bytes, and a file may have {limit}", "raise ulimit -f"
        ));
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
