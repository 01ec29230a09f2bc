//! A [`Source`] over a fixed buffer, for programs with no operating system.
#![allow(unsafe_code, reason = "hands out parts of a buffer")]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr::NonNull;

use spin::mutex::SpinMutex;

use crate::{OutOfMemory, Source};

const PIECES: usize = 64;

/// Lends up to 64 pieces of a buffer at a time, each from the first gap that holds it.
#[derive(Debug)]
pub struct Arena<'m> {
    start: NonNull<u8>,
    len: usize,
    /// In order, as distances from `start`.
    lent: SpinMutex<heapless::Vec<Range<usize>, PIECES>>,
    borrow: PhantomData<&'m mut [MaybeUninit<u8>]>,
}

// SAFETY: it stands for a mutable slice, whose parts it hands out under a lock.
unsafe impl Send for Arena<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Arena<'_> {}

impl<'m> Arena<'m> {
    /// An arena over `memory`.
    pub const fn new(memory: &'m mut [MaybeUninit<u8>]) -> Self {
        let (len, start) = (memory.len(), NonNull::from_mut(memory).cast());
        Self { start, len, lent: SpinMutex::new(heapless::Vec::new()), borrow: PhantomData }
    }
}

// SAFETY: pieces lie in the borrowed buffer, do not overlap, and are zeroed before they are lent.
unsafe impl Source for Arena<'_> {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let (mut lent, base) = (self.lent.lock(), self.start.addr().get());
        let gap = (0..=lent.len()).find_map(|index| {
            let low = index.checked_sub(1).map_or(0, |before| lent[before].end);
            let high = lent.get(index).map_or(self.len, |after| after.start);
            let start = (base + low).checked_next_multiple_of(layout.align())? - base;
            (high.checked_sub(start)? >= layout.size()).then_some((index, start))
        });
        let start = gap.filter(|_| layout.size() != 0).and_then(|(index, start)| {
            lent.insert(index, start..start + layout.size()).ok().map(|()| start)
        });
        let start = start.ok_or(OutOfMemory { bytes: layout.size() })?;
        drop(lent);
        // SAFETY: the piece is inside the buffer, and nobody else has it.
        unsafe {
            let piece = self.start.add(start);
            piece.write_bytes(0, layout.size());
            Ok(piece)
        }
    }

    unsafe fn release(&self, piece: NonNull<u8>, _: Layout) {
        self.lent.lock().retain(|lent| self.start.addr().get() + lent.start != piece.addr().get());
    }
}
