//! Where memory comes from.
#![allow(unsafe_code, reason = "a source hands out raw memory")]

use crate::base::error::explain;

use core::alloc::Layout;
use core::ptr::NonNull;

/// Hands out zeroed memory in large pieces.
///
/// [`conformance::source`](crate::conformance::source) checks an implementation.
///
/// # Safety
/// A piece fits the layout that was asked for, reads as zeros, and is the caller's alone to read
/// and write until it is released, wherever the source is moved meanwhile.
pub unsafe trait Source {
    /// Gets a piece. A size of 0 is an error.
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory>;

    /// Takes a piece back.
    ///
    /// # Safety
    /// `piece` came from `acquire` with this `layout`, and is not used again.
    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout);
}

// SAFETY: every call goes to a source that keeps the promise.
unsafe impl<S: Source + ?Sized> Source for &S {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        S::acquire(self, layout)
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise holds for the source behind the reference.
        unsafe { S::release(self, piece, layout) }
    }
}

/// A [`Source`] has no piece of that size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub bytes: usize,
}

explain!(OutOfMemory {
    Self { bytes } => ("cannot get {bytes} bytes of memory"), "free some, or ask for less";
});
