//! A short list that grows while other threads read it.
#![allow(unsafe_code, reason = "lends the part that is initialised")]

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{fmt, ptr, slice};

use pindown_core::rails::MAX_RAILS;
use pindown_hal::locked;

/// Up to [`MAX_RAILS`] values, which never move. Reading takes no lock.
pub(crate) struct AppendOnly<T> {
    items: Box<[UnsafeCell<MaybeUninit<T>>]>,
    len: AtomicUsize,
    pushing: Mutex<()>,
}

// SAFETY: a value is written once, before any other thread can reach it.
unsafe impl<T: Send + Sync> Sync for AppendOnly<T> {}

impl<T> AppendOnly<T> {
    #[inline]
    pub(crate) fn as_slice(&self) -> &[T] {
        // Acquire: pairs with `push`.
        // SAFETY: that many are initialised, and are not written again.
        unsafe { slice::from_raw_parts(self.items.as_ptr().cast(), self.len.load(Acquire)) }
    }

    /// Adds `value` unless the list is full. Nobody else sees it before `prepare` has.
    pub(crate) fn push(&self, value: T, prepare: impl FnOnce(&T)) -> Option<&T> {
        let _pushing = locked(&self.pushing);
        // Relaxed: only the holder of the lock changes it.
        let len = self.len.load(Relaxed);
        // SAFETY: no slice reaches that item yet, and no other thread writes it.
        let item = &*unsafe { &mut *self.items.get(len)?.get() }.write(value);
        prepare(item);
        self.len.store(len + 1, Release);
        Some(item)
    }
}

impl<T> Default for AppendOnly<T> {
    fn default() -> Self {
        // SAFETY: the items need no initialisation.
        let items = unsafe { Box::new_uninit_slice(MAX_RAILS).assume_init() };
        Self { items, len: 0.into(), pushing: Mutex::new(()) }
    }
}

impl<T> Drop for AppendOnly<T> {
    fn drop(&mut self) {
        let items = UnsafeCell::raw_get(self.items.as_ptr()).cast::<T>();
        // SAFETY: that many are initialised, and are not used again.
        unsafe { ptr::slice_from_raw_parts_mut(items, *self.len.get_mut()).drop_in_place() };
    }
}

impl<T: fmt::Debug> fmt::Debug for AppendOnly<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}
