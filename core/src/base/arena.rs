//! A [`Source`] over a fixed buffer, for programs with no operating system.
#![allow(unsafe_code, reason = "hands out parts of a buffer")]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use spin::mutex::SpinMutex;

use super::gaps::first_fit;
use crate::{OutOfMemory, Source, Span};

const PIECES: usize = 64;

/// Lends up to 64 pieces of a buffer at a time, each from the first gap that holds it.
#[derive(Debug)]
pub struct Arena<'m> {
    start: NonNull<u8>,
    len: usize,
    /// In order of address.
    lent: SpinMutex<heapless::Vec<Span, PIECES>>,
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
        let piece = Span::new(base, self.len)
            .and_then(|all| first_fit(all, lent.iter().copied(), layout.size(), layout.align()));
        let piece = piece.filter(|&piece| {
            let index = lent.partition_point(|before| before.start() < piece.start());
            lent.insert(index, piece).is_ok()
        });
        let start = piece.ok_or(OutOfMemory { bytes: layout.size() })?.start() - base;
        drop(lent);
        // SAFETY: the piece is inside the buffer, and nobody else has it.
        unsafe {
            let piece = self.start.add(start);
            piece.write_bytes(0, layout.size());
            Ok(piece)
        }
    }

    unsafe fn release(&self, piece: NonNull<u8>, _: Layout) {
        self.lent.lock().retain(|lent| lent.start() != piece.addr().get());
    }
}
