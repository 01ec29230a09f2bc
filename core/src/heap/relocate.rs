//! The last step of every reallocation that cannot be done in place.
#![allow(unsafe_code, reason = "copies a block")]

use core::ptr::NonNull;

/// Copies `len` bytes from the `old` block to the `new` one, and frees the old.
///
/// Each block is given as the heap's name for it and its address. If the old one cannot be freed,
/// the new one is, so that a failure changes nothing.
///
/// # Safety
/// Both blocks hold `len` bytes, and nothing else uses them meanwhile.
pub unsafe fn relocate<B: Copy, E>(
    (old, from): (B, NonNull<u8>),
    (new, to): (B, NonNull<u8>),
    len: usize,
    mut free: impl FnMut(B) -> Result<(), E>,
) -> Result<B, E> {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from(from, len) };
    free(old).map(|()| new).inspect_err(|_| _ = free(new))
}
