//! Looking at a segment without joining it.

use std::path::PathBuf;
use std::time::Duration;

use pindown_core::shared::{self, Backing, SLOTS};

use super::anchor::Anchor;
use super::{Location, bury, map, sysv};
use crate::{Error, ErrorKind};

/// Another process holds the gate only while it makes, joins or leaves the segment.
const PATIENCE: Duration = Duration::from_secs(1);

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

    /// The same, after removing it if it is dead.
    pub fn clean(&self) -> Result<SegmentStatus, Error> {
        self.examine(true)
    }

    fn examine(&self, cleans: bool) -> Result<SegmentStatus, Error> {
        let anchor = Anchor::open(self, false).map_err(|cause| self.failure("open", cause))?;
        let gate = match anchor.gate(PATIENCE) {
            Err(error) if error.kind() == ErrorKind::TimedOut => None,
            gate => Some(gate?),
        };
        let attachments = (0..SLOTS).filter(|&slot| anchor.is_held(slot..slot + 1)).count();
        let size = match self.backing() {
            Backing::Sysv => sysv::Record::read(&anchor.file).map_or(0, |record| record.len as u64),
            _ => anchor.file.metadata().map_or(0, |status| status.len()),
        };
        // Without the gate, its maker may still truncate it.
        let mapped = gate.as_ref().and_then(|_| map(&anchor, None).ok());
        // SAFETY: the mapping lasts for the call, and is used for nothing else.
        let used =
            mapped.and_then(|(memory, _)| unsafe { shared::bytes_in_use(memory.bytes()) }.ok());
        let is_alive = attachments != 0 || gate.is_none();
        let was_removed = cleans && !is_alive;
        if was_removed {
            bury(&anchor)?;
        }
        let (path, backing) = (self.path().into(), self.backing());
        Ok(SegmentStatus { path, backing, size, used, attachments, is_alive, was_removed })
    }
}
