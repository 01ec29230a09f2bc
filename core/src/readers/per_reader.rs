//! A value for each reader, which takes memory only once that reader has come.
#![allow(unsafe_code, reason = "owns raw memory")]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::Zeroable;

use super::Reader;
use crate::{Source, Storage};

/// Stores release and loads acquire, so that a value is zeroed before it is looked at.
pub(crate) struct PerReader<'s, T> {
    places: &'s [AtomicPtr<T>],
    values: PhantomData<&'s T>,
}

impl<'s, T: Zeroable> PerReader<'s, T> {
    pub(crate) const fn storage_bytes(readers: usize) -> usize {
        Storage::bytes_for::<AtomicPtr<T>>(readers)
    }

    /// One in which no reader has a value yet.
    pub(crate) fn empty(readers: usize, storage: &mut Storage<'s>) -> Option<Self> {
        Some(Self { places: storage.take(readers)?, values: PhantomData })
    }

    /// One in which every reader has a value, for which `storage` needs room too.
    pub(crate) fn full(readers: usize, storage: &mut Storage<'s>) -> Option<Self> {
        let (values, this) = (storage.take::<T>(readers)?, Self::empty(readers, storage)?);
        this.places.iter().zip(values).for_each(|(place, value)| place.store(value, Release));
        Some(this)
    }

    #[inline]
    pub(crate) fn get(&self, reader: Reader) -> Option<&T> {
        // SAFETY: a value lasts until `release`, which borrows all of this.
        unsafe { self.places.get(reader.0)?.load(Acquire).as_ref() }
    }

    /// The reader's value. If it has none, it gets zeros from `source`, unless that has no room.
    #[inline]
    pub(crate) fn get_or_acquire(&self, reader: Reader, source: &dyn Source) -> Option<&T> {
        self.get(reader).or_else(|| {
            let place = self.places.get(reader.0)?;
            place.store(source.acquire(Layout::new::<T>()).ok()?.cast().as_ptr(), Release);
            self.get(reader)
        })
    }

    /// The values of the first `readers`.
    pub(crate) fn iter(&self, readers: usize) -> impl Iterator<Item = &T> {
        (0..readers).filter_map(|number| self.get(Reader(number)))
    }

    /// Gives every value back.
    ///
    /// # Safety
    /// They all came from `source`.
    pub(crate) unsafe fn release(&mut self, source: &dyn Source) {
        for place in self.places {
            if let Some(value) = NonNull::new(place.load(Acquire)) {
                place.store(ptr::null_mut(), Release);
                // SAFETY: the caller's promise, and the value is now unreachable.
                unsafe { source.release(value.cast(), Layout::new::<T>()) };
            }
        }
    }
}
