//! Looking at a heap from outside.

use core::ptr::NonNull;

use super::Error;
use super::layout::{self, GRANULE, Layout, TAKEN_AT};
use crate::sync::Relaxed;

/// The bytes in allocated and spare blocks of the heap in `memory`, without joining it.
///
/// # Safety
/// `memory` keeps the promise of an [`Attachment`](super::Attachment) during the call.
pub unsafe fn bytes_in_use(memory: NonNull<[u8]>) -> Result<u64, Error> {
    // SAFETY: the caller's promise, and the layout is for this memory.
    let (words, _) = unsafe { Layout::read(layout::header(memory)?, memory.len())?.arrays(memory) };
    // Relaxed: only a figure.
    Ok(u64::from(words[TAKEN_AT as usize].load(Relaxed)) * GRANULE as u64)
}
