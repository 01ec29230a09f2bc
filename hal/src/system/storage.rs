//! Storage for the core's metadata, in pages that become resident only as they are used.
#![allow(unsafe_code, reason = "a value borrows the pages that are kept beside it")]

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Mutex;

use pindown_core::{OutOfMemory, Storage};

use crate::{Error, Pages, PerProcess, host, locked};

/// What a forked child sees in [`ZeroedPages`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InChild {
    /// A copy of the parent's.
    Copied,
    /// Zeros, which close every fast path that reads them. Before Linux 4.14 it sees a copy.
    Wiped,
}

/// The pages behind a [`Storage`].
#[derive(Debug)]
pub struct ZeroedPages(Pages);

/// Where they all are, in order.
static TABLES: PerProcess<Mutex<BTreeSet<(usize, usize)>>> = PerProcess::new();

/// Where all [`ZeroedPages`] are, in order, unless another call is changing that.
#[cfg(has_hooks)]
pub(crate) fn tables() -> Option<Vec<pindown_core::Span>> {
    let tables = TABLES.existing()?.try_lock().ok()?;
    Some(tables.iter().filter_map(|&(start, len)| pindown_core::Span::new(start, len)).collect())
}

impl Drop for ZeroedPages {
    fn drop(&mut self) {
        TABLES.existing().map(|it| locked(it).remove(&self.key()));
    }
}

impl ZeroedPages {
    /// Maps `bytes` of storage.
    ///
    /// # Safety
    /// Whatever is given the storage is not used, or dropped, after the pages are dropped.
    pub unsafe fn new(
        bytes: usize,
        child: InChild,
    ) -> Result<(Self, Storage<'static>), OutOfMemory> {
        let len = bytes.checked_next_multiple_of(host::page_size().bytes()).unwrap_or(0);
        let pages = Pages::reserve(len, 1).and_then(|it| it.into_writable(len));
        let pages = pages.or(Err(OutOfMemory { bytes }))?;
        // A huge page would make 2 MiB resident for each touch. Kernels without them refuse this.
        let _ = pages.advise(libc::MADV_NOHUGEPAGE);
        if child == InChild::Wiped {
            let _ = pages.advise(libc::MADV_WIPEONFORK);
        }
        // SAFETY: the pages are fresh and never move, and the caller's promise covers the lifetime.
        let storage = unsafe { Storage::from_zeroed(pages.start(), bytes) };
        let (pages, tables) =
            (Self(pages), TABLES.get_or_default().or(Err(OutOfMemory { bytes }))?);
        locked(tables).insert(pages.key());
        Ok((pages, storage))
    }

    fn key(&self) -> (usize, usize) {
        (self.0.span().start(), self.0.span().len())
    }
}

/// A value of the core, together with the storage that it borrows.
///
/// The value is held inline, so that a fast path reaches it with no further load.
#[derive(Debug)]
pub struct WithStorage<T> {
    /// It comes first, and so is dropped first.
    value: T,
    _pages: ZeroedPages,
}

impl<T> WithStorage<T> {
    /// Has `make` build the value in `bytes` of storage.
    ///
    /// # Safety
    /// Only the value keeps the storage, and it lends no part of it for longer than it is borrowed.
    pub unsafe fn new(
        bytes: usize,
        child: InChild,
        make: impl FnOnce(Storage<'static>) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        // SAFETY: the caller's promise, and the value is dropped before the pages.
        let (_pages, storage) = unsafe { ZeroedPages::new(bytes, child) }?;
        Ok(Self { value: make(storage)?, _pages })
    }
}

impl<T> Deref for WithStorage<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}
