//! What can go wrong in a heap.

use crate::base::error::explain;

/// Why a heap refused a call. No block has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, and the source has no more.
    #[non_exhaustive]
    OutOfMemory {
        /// What could not be had.
        size: usize,
    },
    /// No heap has room for it.
    #[non_exhaustive]
    TooLarge {
        /// What was asked for.
        size: usize,
    },
    /// The alignment is not a power of two.
    #[non_exhaustive]
    Alignment {
        /// What was asked for.
        align: usize,
    },
    /// The place is outside the heap.
    Foreign,
    /// The place is in free memory.
    NotAllocated,
    /// The place is inside a block, but not at its start.
    #[non_exhaustive]
    Interior {
        /// How far in.
        into: usize,
    },
}

explain!(Error {
    Self::OutOfMemory { size } =>
        ("no room for {size} more bytes"), "free some blocks, or give the heap more memory";
    Self::TooLarge { size } =>
        ("cannot allocate {size} bytes: that is more than this heap could ever hold"),
        "check the size";
    Self::Alignment { align } =>
        ("the alignment {align} is not a power of two"), "choose one that is";
    Self::Foreign => ("that address is not in this heap"), "give it back to where it came from";
    Self::NotAllocated => ("that block is not allocated"), "it may have been freed twice";
    Self::Interior { into } =>
        ("that address is {into} bytes into a block"), "pass the start of the block";
});

impl From<crate::OutOfMemory> for Error {
    fn from(error: crate::OutOfMemory) -> Self {
        Self::OutOfMemory { size: error.bytes }
    }
}
