//! A pool as the allocator of Rust's collections.
#![allow(unsafe_code, reason = "implements `Allocator`")]

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use super::Pool;
use crate::Error;

/// Puts `allocator-api2`'s `Vec` and `Box` in a [`Pool`] that no peer can write.
///
/// ```
/// # let context = pindown::Context::open(&Default::default())?;
/// let allocator = context.pool(&Default::default())?.allocator()?;
/// let mut numbers = allocator_api2::vec::Vec::new_in(allocator);
/// numbers.extend(0..1000_u32);
/// assert!(context.find(numbers.as_ptr().cast()).is_some());
/// # Ok::<(), pindown::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PoolAllocator(Pool);

impl Pool {
    /// The pool as an allocator. It fails if the pool allows remote writes or atomics.
    pub fn allocator(&self) -> Result<PoolAllocator, Error> {
        self.require_no_remote_writer().map(|()| PoolAllocator(self.clone()))
    }
}

/// Logs a failure, since `AllocError` has no room for the reason.
fn logged(result: Result<NonNull<u8>, Error>, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    let start = result.inspect_err(|error| log::error!("{error}")).or(Err(AllocError))?;
    Ok(NonNull::slice_from_raw_parts(start, layout.size()))
}

// SAFETY: a block stays mapped while any handle of its pool lives, and clones are the same pool.
unsafe impl Allocator for PoolAllocator {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        logged(self.0.allocate_aligned(layout.size(), layout.align()), layout)
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller gives the block up.
        let _ = logged(unsafe { self.0.free(block.as_ptr()) }.map(|()| block), layout);
    }

    unsafe fn grow(
        &self,
        block: NonNull<u8>,
        _: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the caller gives the block up if this succeeds.
        logged(unsafe { self.0.reallocate(block.as_ptr(), new.size(), new.align()) }, new)
    }

    unsafe fn shrink(
        &self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: `grow` takes any size.
        unsafe { self.grow(block, old, new) }
    }
}
