//! A growing array in memory from a [`Source`].
#![allow(unsafe_code, reason = "owns raw memory")]

use core::alloc::Layout;
use core::ops::{Deref, DerefMut, Index, IndexMut};
use core::ptr::NonNull;

use bytemuck::Zeroable;

use crate::{OutOfMemory, Source};

/// New entries are zeros, and are not touched. The owner passes the same source to every call,
/// which lives in the same [`Heap`](super::Heap), and calls `release` in place of a drop.
#[derive(Zeroable)]
#[zeroable(bound = "")]
pub(super) struct Table<T> {
    /// Null while empty, so that a table can itself start as zeros.
    start: *mut T,
    len: usize,
}

// SAFETY: it owns its entries.
unsafe impl<T: Send> Send for Table<T> {}

impl<T: Zeroable> Table<T> {
    pub(super) const EMPTY: Self = Self { start: core::ptr::null_mut(), len: 0 };

    /// Makes room for `len` entries, and keeps the first `used`.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        source: &dyn Source,
        len: usize,
        used: usize,
    ) -> Result<(), OutOfMemory> {
        if len <= self.len {
            Ok(())
        } else {
            self.grow(source, len.max(self.len.saturating_mul(2)), used)
        }
    }

    #[cold]
    fn grow(&mut self, source: &dyn Source, len: usize, used: usize) -> Result<(), OutOfMemory> {
        let layout = Layout::array::<T>(len).ok().filter(|_| u32::try_from(len).is_ok());
        let start =
            source.acquire(layout.ok_or(OutOfMemory { bytes: usize::MAX })?)?.cast::<T>().as_ptr();
        // SAFETY: the new piece is the larger, and the old entries are forgotten with their piece.
        unsafe { start.copy_from_nonoverlapping(self.as_ptr(), used.min(self.len)) };
        self.release(source);
        *self = Self { start, len };
        Ok(())
    }

    pub(super) fn release(&mut self, source: &dyn Source) {
        let layout = Layout::for_value::<[T]>(self);
        if let Some(piece) = NonNull::new(core::mem::replace(self, Self::EMPTY).start) {
            // SAFETY: the piece came from this source with this layout, and is now unreachable.
            unsafe { source.release(piece.cast(), layout) };
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<T> Table<T> {
    /// The entry at `index`, without the test for null that making a slice needs.
    #[inline]
    pub(super) fn entry(&mut self, index: usize) -> Option<&mut T> {
        // SAFETY: a table with an entry has a piece, and the index is inside it.
        (index < self.len).then(|| unsafe { &mut *self.start.add(index) })
    }

    #[inline]
    fn raw(&self) -> NonNull<[T]> {
        NonNull::slice_from_raw_parts(
            NonNull::new(self.start).unwrap_or(NonNull::dangling()),
            self.len,
        )
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the piece is ours, and only a `Zeroable` type gets one.
        unsafe { self.raw().as_ref() }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.raw().as_mut() }
    }
}

/// As a slice's, but without the test for null that making one needs.
impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        assert!(index < self.len);
        // SAFETY: as in `entry`.
        unsafe { &*self.start.add(index) }
    }
}

impl<T> IndexMut<usize> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        assert!(index < self.len);
        // SAFETY: as in `entry`.
        unsafe { &mut *self.start.add(index) }
    }
}

impl<T> AsRef<[T]> for Table<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for Table<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}
