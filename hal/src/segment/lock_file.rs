//! Who is alive, as the kernel knows it: locks on single bytes of a segment's file.
//!
//! A lock belongs to an open file description that no child keeps. So it lasts exactly as long as
//! the process that took it, whatever the process ids are.
#![allow(unsafe_code, reason = "takes locks with `fcntl`")]

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, UNIX_EPOCH};

use pindown_core::shared::{Backing, SLOTS};

use super::Location;
use super::space::FileSystem;
use super::sysv::Record;
use crate::system::descriptor::KeptFile;
use crate::system::error::checked;
use crate::system::fork::{HeldForks, Uninherited};
use crate::{Error, Pages, Process, error};

/// The byte after the slots'. Its holder alone may join, make, leave or remove the segment.
const GATE: u32 = SLOTS;

/// A lock, until it is dropped.
#[derive(Debug)]
pub(super) struct ByteLock {
    pub(super) byte: u32,
    keeper: Keeper,
}

impl ByteLock {
    /// Whether it is still held, which it is unless the program has closed its descriptor.
    #[inline]
    pub(super) fn is_held(&self) -> bool {
        match &self.keeper {
            Keeper::Mapping(_) => true,
            Keeper::Descriptor(file) => file.identity.checked().is_ok(),
        }
    }
}

/// What keeps the description open.
#[derive(Debug)]
enum Keeper {
    /// Not even a raw `clone` inherits it, and the program cannot close it by mistake.
    Mapping(#[expect(dead_code, reason = "it is only dropped")] Pages),
    /// For file systems such as overlayfs, whose mappings keep another file open instead.
    Descriptor(Uninherited),
}

#[derive(Debug)]
pub(super) struct LockFile {
    pub(super) location: Location,
    /// It holds no lock itself, so it sees them all.
    file: KeptFile,
    pub(super) identity: [u64; 2],
}

fn identity(file: &File) -> io::Result<[u64; 2]> {
    let status = file.metadata()?;
    let born = status.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    Ok([status.ino(), born.unwrap_or_default().as_nanos() as u64])
}

/// Returns the type of lock that the call leaves in its argument.
fn lock_call(file: &File, command: i32, bytes: Range<u32>) -> io::Result<i32> {
    // SAFETY: zeros are a valid `flock`, which is all that the call reads and writes.
    unsafe {
        let mut lock: libc::flock = std::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) =
            (libc::F_WRLCK as _, bytes.start as _, bytes.len() as _);
        checked(libc::fcntl(file.as_raw_fd(), command, &mut lock)).map(|_| lock.l_type.into())
    }
}

impl LockFile {
    pub(super) fn open(location: &Location, creates: bool) -> io::Result<Self> {
        let file = location.open(creates)?;
        Ok(Self { location: location.clone(), identity: identity(file.get()?)?, file })
    }

    /// The file, unless the program has closed it.
    pub(super) fn file(&self) -> Result<&File, Error> {
        self.file.get().map_err(|cause| self.location.failure("use", cause))
    }

    /// What the segment is made of. A file that had no room for one holds a SysV record instead.
    pub(super) fn backing(&self) -> Backing {
        let is_record =
            |file: &File| file.metadata().is_ok_and(|it| it.len() == Record::BYTES as u64);
        if self.file().is_ok_and(is_record) { Backing::Sysv } else { self.location.backing() }
    }

    /// Opens the file again. `NotFound` if the name is no longer this file's.
    fn reopen(&self) -> io::Result<KeptFile> {
        let file = self.location.open(false)?;
        if identity(file.get()?)? == self.identity {
            Ok(file)
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    /// Whether any of these slots is held. In doubt, it is.
    pub(super) fn is_held(&self, slots: Range<u32>) -> bool {
        // The descriptor is checked afterwards too, since another thread may have been closing it.
        let ask = |file: &KeptFile| {
            let answer = lock_call(file.get()?, libc::F_OFD_GETLK, slots.clone())?;
            file.get().map(|_| answer)
        };
        !slots.is_empty()
            && ask(&self.file).or_else(|_| ask(&self.reopen()?)).ok() != Some(libc::F_UNLCK)
    }

    /// Locks a slot that is free. The low ones come first, so that a dead process's is soon reused.
    /// Each try walks all the locks, so past those it starts where few others do.
    pub(super) fn try_hold_slot(&self) -> io::Result<Option<ByteLock>> {
        const LOW: u32 = 64;
        let start =
            LOW + (RandomState::new().hash_one(std::process::id()) % u64::from(SLOTS - LOW)) as u32;
        self.try_hold((0..LOW).chain(start..SLOTS).chain(LOW..start))
    }

    /// Locks the first of `bytes` that is free. `NotFound` if the name is no longer this file's.
    fn try_hold(&self, bytes: impl IntoIterator<Item = u32>) -> io::Result<Option<ByteLock>> {
        Process::current().map_err(io::Error::other)?;
        // A child must not get the descriptor.
        let forks = HeldForks::new();
        let kept = self.reopen()?;
        let file = kept.get()?;
        for byte in bytes {
            match lock_call(file, libc::F_OFD_SETLK, byte..byte + 1) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                    continue;
                }
                result => result?,
            };
            // The last holder of the gate may have removed the name since it was opened.
            if file.metadata()?.nlink() == 0 {
                return Err(io::ErrorKind::NotFound.into());
            }
            let keeper = match FileSystem::of_file(file)? {
                it if it.keeps_mapped_files => {
                    Keeper::Mapping(Pages::keeping_open(file, it.page_size.bytes())?)
                }
                _ => Keeper::Descriptor(Uninherited::new(kept, &forks)),
            };
            return Ok(Some(ByteLock { byte, keeper }));
        }
        Ok(None)
    }

    pub(super) fn gate(&self, timeout: Duration) -> Result<ByteLock, Error> {
        let start = Instant::now();
        loop {
            if let Some(hold) =
                self.try_hold([GATE]).map_err(|cause| self.location.failure("lock", cause))?
            {
                return Ok(hold);
            }
            if start.elapsed() >= timeout {
                return Err(error!(
                    TimedOut,
                    ("{} is not ready after {timeout:?}", self.location),
                    "see whether a process is stopped, or raise timeout"
                ));
            }
            // Ever more slowly, or a crowd at the gate would starve its holder.
            std::thread::sleep((start.elapsed() / 4).min(Duration::from_millis(250)));
        }
    }
}
