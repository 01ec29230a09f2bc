//! What can go wrong in a shared heap.

use crate::heap;

/// Why a shared heap refused a call. No block has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, or the arguments are wrong.
    #[error(transparent)]
    Heap(#[from] heap::Error),
    /// Its maker has not finished it.
    #[error("the shared pool is not ready; check that the process that makes it is running")]
    NotReady,
    /// It has this version of the format, which this build does not know.
    #[error("the shared pool has format version {0}; use the same pindown in every process")]
    Version(u32),
    /// The memory holds something else.
    #[error("that segment is not a shared pool; check the name or the descriptor")]
    NotAPool,
    /// Its books hold something that they cannot, or it was cut short.
    #[error(
        "the shared pool was overwritten or truncated; find the stray write, and make a new one"
    )]
    Corrupt,
    /// A process that is alive has held the lock for too long.
    #[error("the process in slot {slot} keeps the shared pool locked; let it continue, or end it")]
    #[non_exhaustive]
    TimedOut {
        /// The holder's slot.
        slot: u32,
    },
    /// Processes may map the pool at addresses that are aligned no better than this.
    #[error("blocks of this shared pool can be aligned to at most {0} bytes; ask for less")]
    Alignment(usize),
    /// A value is out of range.
    #[error("{0}")]
    Limit(&'static str),
}
