//! File systems, and setting space aside in them.
#![allow(unsafe_code, reason = "calls libc")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use linux_raw_sys::general::{EXT4_SUPER_MAGIC, HUGETLBFS_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC};
use pindown_core::{PageSize, Switch};

use super::Location;
use crate::{Error, MemoryLimits, error, host};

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
    /// Whether a mapping is known to keep the very file that was mapped open, with its locks.
    pub(super) keeps_mapped_files: bool,
    pub(super) is_in_ordinary_memory: bool,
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
            keeps_mapped_files: [TMPFS_MAGIC, HUGETLBFS_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC]
                .contains(&magic),
            is_in_ordinary_memory: magic == TMPFS_MAGIC,
        })
    }
}

/// Whether `file` is on another host. It goes by the table of mounts, since some of them pass the
/// server's magic number through.
fn is_networked(file: &File) -> Option<bool> {
    let kind = host::file_system_type(file.metadata().ok()?.dev())?;
    Some(NETWORKED.iter().any(|name| kind.starts_with(name)))
}

/// Makes `file` that long. Unless it is left to the `first_touch`, it gets all of its pages, so that
/// touching one never raises `SIGBUS`. Returns whether it has.
pub(super) fn reserve(
    file: &File,
    len: usize,
    first_touch: Switch,
    location: &Location,
) -> Result<bool, Error> {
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
    let system = FileSystem::of_file(file).map_err(|cause| location.failure("examine", cause))?;
    let cannot_fill_up =
        system.is_in_ordinary_memory && system.free_bytes.is_none() && !host::never_overcommits();
    if first_touch == Switch::On || first_touch == Switch::Auto && cannot_fill_up {
        let sized = file.set_len(len as u64);
        return sized.map(|()| false).map_err(|cause| location.failure("resize", cause));
    }
    if system.is_in_ordinary_memory {
        MemoryLimits::current().require_room(len)?;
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
    Ok(true)
}
