//! Looking at a segment without joining it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use pindown_core::shared::{Backing, Block, Owner, SLOTS};
use pindown_core::unstable::inspect_pool;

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
    /// Who has its blocks, if it is a pool.
    pub owners: Vec<OwnerStatus>,
    /// How many attachments it has.
    pub attachments: usize,
    /// Whether some process has it attached, or is making it.
    pub is_alive: bool,
    /// Whether it was dead, and has now been removed.
    pub was_removed: bool,
}

/// What one owner holds in a shared pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OwnerStatus {
    /// Who it is.
    pub owner: Owner,
    /// Its process id, if that is still known.
    pub process: Option<u32>,
    /// Whether it has neither died nor closed its handle.
    pub is_alive: bool,
    /// Its blocks.
    pub blocks: usize,
    /// Their usable size.
    pub bytes: u64,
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
        let held: Vec<_> = (0..SLOTS).filter(|&slot| lock_file.is_held(slot..slot + 1)).collect();
        let (attachments, backing) = (held.len(), lock_file.backing());
        let size = match backing {
            Backing::Sysv => {
                sysv::Record::read(lock_file.file()?).map_or(0, |record| record.len as u64)
            }
            _ => lock_file.file()?.metadata().map_or(0, |status| status.len()),
        };
        // Without the gate, its maker may still truncate it.
        let mapped = gate.as_ref().and_then(|_| map(&lock_file, None).ok());
        let mut owners = BTreeMap::new();
        let add = |Block { owner, process, is_abandoned, size, .. }| {
            let empty =
                OwnerStatus { owner, process, is_alive: !is_abandoned, blocks: 0, bytes: 0 };
            let status = owners.entry(owner).or_insert(empty);
            (status.blocks, status.bytes) = (status.blocks + 1, status.bytes + size as u64);
        };
        let is_held = |slot| held.binary_search(&slot).is_ok();
        // SAFETY: the mapping lasts for the call, and is used for nothing else.
        let used = mapped
            .and_then(|(memory, _)| unsafe { inspect_pool(memory.bytes(), is_held, add) }.ok());
        let is_alive = attachments != 0 || gate.is_none();
        let was_removed = cleans && !is_alive;
        if was_removed {
            remove_dead(&lock_file)?;
        }
        let (path, owners) = (self.path().into(), owners.into_values().collect());
        Ok(SegmentStatus { path, backing, size, used, owners, attachments, is_alive, was_removed })
    }
}
