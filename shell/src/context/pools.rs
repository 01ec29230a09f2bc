//! A context's pools of registered memory.
#![allow(unsafe_code, reason = "frees blocks by their address")]

use std::ptr::NonNull;

use super::Context;
use crate::{Allocation, Error, Hints, Pool};

impl Context {
    /// The pool for `hints`, which is made on first use. A context has up to 64.
    pub fn pool(&self, hints: &Hints) -> Result<Pool, Error> {
        self.pools.pool(&self.caches, hints)
    }

    /// Allocates from the pool for `hints`. Keeping the [`Pool`] is faster.
    pub fn allocate(&self, size: usize, hints: &Hints) -> Result<NonNull<u8>, Error> {
        self.pools.allocate(&self.caches, size, hints)
    }

    /// Frees a block of any of this context's pools. Null is accepted.
    ///
    /// # Safety
    /// As for [`Pool::free`].
    #[doc(alias = "MPI_Free_mem")]
    #[inline]
    pub unsafe fn free(&self, block: *mut u8) -> Result<(), Error> {
        self.pools.free(&self.caches, block.addr())
    }

    /// The allocated block that holds the byte at `address`.
    pub fn find(&self, address: *const u8) -> Option<Allocation> {
        self.pools.find(&self.caches, address.addr())
    }

    /// Deregisters and unmaps every chunk that holds no block, and returns their size. It also
    /// happens by itself when there is no room to pin, and in part when a pool is mostly empty.
    pub fn trim(&self) -> Result<usize, Error> {
        Ok(self.pools.trim(&self.caches)?)
    }
}
