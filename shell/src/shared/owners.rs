//! Whose the blocks of a shared pool are.

use pindown_core::shared;
use pindown_core::unstable::Roughly;
use pindown_hal::error;

use super::SharedPool;
use crate::{Error, ErrorKind, Owner, SharedBlock};

impl SharedPool {
    /// The owner of the blocks that this handle and its clones allocate.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.0.heap.owner()
    }

    /// Whose the block at `offset` is.
    pub fn owner_of(&self, offset: u64) -> Result<Owner, Error> {
        Ok(self.0.heap()?.owner_of(offset)?)
    }

    /// Makes the block at `offset` belong `to` another, in one step that any process may take.
    ///
    /// If it is no longer `from`'s, the error is of the kind [`NotFound`](ErrorKind::NotFound).
    #[inline]
    pub fn transfer(&self, offset: u64, from: Owner, to: Owner) -> Result<(), Error> {
        Ok(self.0.heap()?.transfer(offset, from, to)?)
    }

    /// Every allocated block, with its owner and whether that has gone.
    pub fn blocks(&self) -> Result<Vec<SharedBlock>, Error> {
        let mut blocks = Vec::new();
        self.0.heap()?.for_each_block(|block| blocks.push(block))?;
        Ok(blocks)
    }

    /// Frees the blocks of `owner`, who has gone, or else those of every owner who has. Returns their size.
    ///
    /// No process may still be using one that it has not [transferred](Self::transfer) to itself.
    pub fn free_abandoned(&self, owner: Option<Owner>) -> Result<usize, Error> {
        Ok(self.0.heap()?.free_abandoned(owner)?)
    }

    /// Adds what the dead hold to a refusal for want of room.
    #[cold]
    pub(super) fn explain(&self, error: shared::Error) -> Error {
        let (error, bytes) = (Error::from(error), self.0.heap.abandoned_bytes());
        if error.kind() != ErrorKind::OutOfMemory || bytes == 0 {
            return error;
        }
        error!(
            OutOfMemory,
            (
                "{}: processes that are dead or have left hold {}",
                error.reason(),
                Roughly(bytes as u64)
            ),
            "call free_abandoned once none of their blocks is in use, or make the pool with free_abandoned=on"
        )
    }
}
