//! Caller-supplied bytes, carved into arrays.
#![allow(unsafe_code, reason = "turns zeroed bytes into typed arrays")]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use bytemuck::Zeroable;

/// Zeroed memory for the metadata of a cache, at any alignment.
#[derive(Debug)]
pub struct Storage<'s> {
    next: NonNull<u8>,
    len: usize,
    borrow: PhantomData<&'s mut [MaybeUninit<u8>]>,
}

impl<'s> Storage<'s> {
    /// Zeroes `bytes` and lends them.
    pub fn new(bytes: &'s mut [MaybeUninit<u8>]) -> Self {
        bytes.fill(MaybeUninit::new(0));
        Self { len: bytes.len(), next: NonNull::from(bytes).cast(), borrow: PhantomData }
    }

    /// Lends memory without touching it, so that unused capacity need never become resident.
    ///
    /// # Safety
    /// The `len` bytes at `start` read as zeros, and nothing else uses them during `'s`.
    /// Afterwards, some may be uninitialised.
    pub unsafe fn from_zeroed(start: NonNull<u8>, len: usize) -> Self {
        Self { next: start, len, borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// What `take` may use up, padding included.
    pub(crate) const fn bytes_for<T>(count: usize) -> usize {
        size_of::<T>().saturating_mul(count).saturating_add(align_of::<T>() - 1)
    }

    pub(crate) fn take<T: Zeroable>(&mut self, count: usize) -> Option<&'s mut [T]> {
        let padding = self.next.addr().get().wrapping_neg() % align_of::<T>();
        let bytes = size_of::<T>().checked_mul(count)?.checked_add(padding)?;
        self.len = self.len.checked_sub(bytes)?;
        // SAFETY: the array is aligned and inside the loan, zeros are a valid `T`, and `next`
        // moves past it, so that it is handed out once.
        unsafe {
            let first = self.next.add(padding).cast();
            self.next = self.next.add(bytes);
            Some(NonNull::slice_from_raw_parts(first, count).as_mut())
        }
    }
}
