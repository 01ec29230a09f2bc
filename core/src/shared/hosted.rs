//! Calls on a shared heap that only pindown's hosted crates make.

use core::ptr::NonNull;

use super::layout::{self, GRANULE, Layout, TAKEN_AT};
use super::{AllHints, Attachment, Error, Heap, HintSource};
use crate::Storage;
use crate::cache::Reader;
use crate::sync::Relaxed;

/// The storage that [`attach_lazily`] needs.
pub const fn lazy_storage_bytes(readers: usize) -> usize {
    AllHints::storage_bytes(readers)
}

/// Does [`Heap::attach`], but each reader gets its private memory from `source` when it first comes.
pub fn attach_lazily<'s, A: Attachment>(
    attachment: A,
    readers: usize,
    mut storage: Storage<'s>,
    source: HintSource<'s>,
) -> Result<Heap<'s, A>, Error> {
    Heap::attach_with(attachment, AllHints::empty(readers, &mut storage), Some(source))
}

/// The bytes in allocated and spare blocks of the heap in `memory`, without joining it.
///
/// # Safety
/// `memory` keeps the promise of an [`Attachment`] during the call.
pub unsafe fn bytes_in_use(memory: NonNull<[u8]>) -> Result<u64, Error> {
    // SAFETY: the caller's promise, and the layout is for this memory.
    let (words, _) = unsafe { Layout::read(layout::header(memory)?, memory.len())?.arrays(memory) };
    // Relaxed: only a figure.
    Ok(u64::from(words[TAKEN_AT as usize].load(Relaxed)) * GRANULE as u64)
}

/// The lock-free start of [`Heap::allocate`].
#[inline(always)]
pub fn try_allocate<A: Attachment>(
    heap: &Heap<'_, A>,
    reader: Reader,
    size: usize,
    align: usize,
) -> Option<u64> {
    heap.try_allocate(reader, size, align)
}

/// The lock-free start of [`Heap::free`]. Returns whether it did the job.
#[inline(always)]
pub fn try_free<A: Attachment>(heap: &Heap<'_, A>, reader: Reader, offset: u64) -> bool {
    heap.try_free(reader, offset)
}
