//! Looking at a segment without joining it.

use std::path::PathBuf;
use std::time::Duration;

use pindown_core::shared::{Backing, SLOTS};
use pindown_core::unstable::bytes_in_use;

use super::lock_file::LockFile;
use super::{Location, map, remove_dead, sysv};
use crate::{Error, ErrorKind};

/// Another process holds the gate only while it makes, joins or leaves the segment.
const GATE_TIMEOUT: Duration = Duration::from_secs(1);

/// The state of a shared segment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentStatus {
    /// Its file, or for `posix` the object's name.
    pub path: PathBuf,
    /// What it is made of.
    pub backing: Backing,
    /// The memory that it takes.
    pub size: u64,
    /// The bytes in blocks, if it is a pool.
    pub used: Option<u64>,
    /// How many attachments it has.
    pub attachments: usize,
    /// Whether some process has it attached, or is making it.
    pub is_alive: bool,
    /// Whether it was dead, and has now been removed.
    pub was_removed: bool,
}

impl Location {
    /// The state of the segment.
    pub fn inspect(&self) -> Result<SegmentStatus, Error> {
        self.examine(false)
    }

    /// Removes the segment if it is dead, and returns its state.
    pub fn clean(&self) -> Result<SegmentStatus, Error> {
        self.examine(true)
    }

    fn examine(&self, cleans: bool) -> Result<SegmentStatus, Error> {
        let lock_file = LockFile::open(self, false).map_err(|cause| self.failure("open", cause))?;
        let gate = match lock_file.gate(GATE_TIMEOUT) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            gate => Some(gate?),
        };
        let attachments = (0..SLOTS).filter(|&slot| lock_file.is_held(slot..slot + 1)).count();
        let size = match self.backing() {
            Backing::Sysv => {
                sysv::Record::read(lock_file.file()?).map_or(0, |record| record.len as u64)
            }
            _ => lock_file.file()?.metadata().map_or(0, |status| status.len()),
        };
        // Without the gate, its maker may still truncate it.
        let mapped = gate.as_ref().and_then(|_| map(&lock_file, None).ok());
        // SAFETY: the mapping lasts for the call, and is used for nothing else.
        let used = mapped.and_then(|(memory, _)| unsafe { bytes_in_use(memory.bytes()) }.ok());
        let is_alive = attachments != 0 || gate.is_none();
        let was_removed = cleans && !is_alive;
        if was_removed {
            remove_dead(&lock_file)?;
        }
        let (path, backing) = (self.path().into(), self.backing());
        Ok(SegmentStatus { path, backing, size, used, attachments, is_alive, was_removed })
    }
}
