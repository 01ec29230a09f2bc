//! What can go wrong in a heap.

/// Why a heap refused a call. No block has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, and the source has no more.
    #[error("no room for {size} more bytes; free some blocks, or give the heap more memory")]
    #[non_exhaustive]
    OutOfMemory {
        /// What could not be had.
        size: usize,
    },
    /// No heap has room for it.
    #[error(
        "cannot allocate {size} bytes: a block is under 64 GiB and half of the address space; check the size"
    )]
    #[non_exhaustive]
    TooLarge {
        /// What was asked for.
        size: usize,
    },
    /// The alignment is not a power of two.
    #[error("the alignment {align} is not a power of two; choose one that is")]
    #[non_exhaustive]
    Alignment {
        /// What was asked for.
        align: usize,
    },
    /// The place is outside the heap.
    #[error("that address is not in this heap; give it back to where it came from")]
    Foreign,
    /// The place is in free memory.
    #[error("that block is not allocated; it may have been freed twice")]
    NotAllocated,
    /// The place is inside a block, but not at its start.
    #[error("that address is {into} bytes into a block; pass the start of the block")]
    #[non_exhaustive]
    Interior {
        /// How far in.
        into: usize,
    },
}

impl From<crate::OutOfMemory> for Error {
    fn from(error: crate::OutOfMemory) -> Self {
        Self::OutOfMemory { size: error.bytes }
    }
}
