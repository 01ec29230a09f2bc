//! One pool: a heap, and the chunks that it carves.
//!
//! No lock is held across a registrar call, so the heap never gets a chunk by itself. When it is
//! full, the caller makes one and hands it over. Chunks that it lets go are picked up afterwards.
#![allow(unsafe_code, reason = "the heap borrows its storage, and is given raw chunks")]

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pindown_core::heap::{self, Heap, Strategy};
use pindown_core::unstable::{Concurrent, Resized};
use pindown_core::{OutOfMemory, Source, Span};
use pindown_hal::{Anonymous, FutexLock, InChild, Process, WithStorage, error};

use super::PoolStatistics;
use super::chunks::{Chunk, Chunks};
use super::hints::Kind;
use crate::caches::Caches;
use crate::readers::{self, KeepsBlocks, MAX_READERS};
use crate::{CacheError, Error};

/// How often one allocation grows the pool, while other threads take what it adds.
const ATTEMPTS: u32 = 10_000;

/// Passes chunks to and from the heap, under its lock.
#[derive(Default)]
struct Handover {
    offered: Cell<Option<Span>>,
    returned: RefCell<Vec<Span>>,
}

// SAFETY: only fresh chunks are offered, each once, and they stay mapped until they are returned.
unsafe impl Source for Handover {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let fits = |chunk: &Span| {
            chunk.len() == layout.size() && chunk.start().is_multiple_of(layout.align())
        };
        let chunk = self.offered.take().filter(fits);
        chunk
            .and_then(|chunk| NonNull::new(ptr::with_exposed_provenance_mut(chunk.start())))
            .ok_or(OutOfMemory { bytes: layout.size() })
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        self.returned.borrow_mut().extend(Span::new(piece.addr().get(), layout.size()));
    }
}

type BlockHeap = Concurrent<'static, Handover, Anonymous, FutexLock>;

#[derive(Debug)]
pub(super) struct Store {
    heap: WithStorage<BlockHeap>,
    checks_leases: bool,
    chunks: Chunks,
    pub(super) name: Option<String>,
    pub(super) kind: Kind,
    process: &'static Process,
}

impl Store {
    pub(super) fn new(
        caches: &Caches,
        name: Option<String>,
        kind: Kind,
        strategy: Strategy,
        max_bytes: usize,
    ) -> Result<Self, Error> {
        let chunks = Chunks::new(kind, max_bytes)?;
        let bytes = BlockHeap::storage_bytes(chunks.window().len(), MAX_READERS);
        let heap = Heap::new(strategy, Handover::default(), Anonymous, 0);
        let class_bytes = (max_bytes / 128).min(4 << 20);
        let make = |storage| {
            let heap = BlockHeap::new(heap, chunks.window(), MAX_READERS, class_bytes, storage);
            Ok(heap.ok_or(OutOfMemory { bytes })?)
        };
        // A child finds every stack closed, and so comes to the check for being inherited.
        // SAFETY: the heap keeps its storage to itself.
        let heap = unsafe { WithStorage::new(bytes, InChild::Wiped, make) }?;
        let (checks_leases, process) = (caches.leased.is_some(), caches.process);
        Ok(Self { heap, checks_leases, chunks, name, kind, process })
    }

    #[inline]
    pub(super) fn has(&self, address: usize) -> bool {
        let window = self.chunks.window();
        (window.start()..window.end()).contains(&address)
    }

    fn require_own(&self) -> Result<(), CacheError> {
        if self.process.is_inherited() { Err(CacheError::Inherited) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn allocate(
        self: &Arc<Self>,
        caches: &Caches,
        size: usize,
        align: usize,
    ) -> Result<NonNull<u8>, Error> {
        match self.heap.try_allocate(readers::current(), size, align) {
            Some(address) => Ok(NonNull::with_exposed_provenance(address)),
            None => self.allocate_slowly(caches, size, align),
        }
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        self: &Arc<Self>,
        caches: &Caches,
        size: usize,
        align: usize,
    ) -> Result<NonNull<u8>, Error> {
        self.require_own()?;
        let reader = readers::assigned_for(self);
        let (mut round, mut is_last_chance) = (0, false);
        loop {
            let changes = self.chunks.changes();
            let needed = match self.heap.allocate(reader, size, align) {
                Err(heap::Error::OutOfMemory { size, .. }) if round < ATTEMPTS => size,
                result => return Ok(NonNull::with_exposed_provenance(result?)),
            };
            match self.grow(caches, needed, align) {
                Ok(()) => {}
                // What another thread is adding, or has just added, may do for this one too.
                Err(_) if self.chunks.has_grown_since(changes) => {}
                // Blocks that threads keep, or chunks that are too small, may be in the way.
                Err(_) if !std::mem::replace(&mut is_last_chance, true) => _ = self.trim(caches),
                Err(error) => return Err(error),
            }
            round += 1;
        }
    }

    fn grow(&self, caches: &Caches, needed: usize, align: usize) -> Result<(), Error> {
        let growth = self.chunks.add(caches, needed, align)?;
        let added = self.heap.with_heap(|heap| {
            heap.source().offered.set(Some(growth.span));
            let added = heap.grow(growth.span.len(), growth.align);
            heap.source().offered.set(None);
            added
        });
        Ok(added.inspect_err(|_| _ = self.chunks.release(caches, &[growth.span]))?)
    }

    #[inline]
    pub(super) fn free(self: &Arc<Self>, caches: &Caches, address: usize) -> Result<(), Error> {
        if !self.checks_leases && self.heap.try_free(readers::current(), address) {
            return Ok(());
        }
        self.free_slowly(caches, address)
    }

    #[cold]
    #[inline(never)]
    fn free_slowly(self: &Arc<Self>, caches: &Caches, address: usize) -> Result<(), Error> {
        if address == 0 {
            return Ok(());
        }
        self.require_unleased(caches, address)?;
        Ok(self.heap.free(readers::assigned_for(self), address)?)
    }

    fn require_unleased(&self, caches: &Caches, address: usize) -> Result<(), Error> {
        self.require_own()?;
        let Some(leased) = &caches.leased else { return Ok(()) };
        match leased.within(self.heap.block_at(address)?) {
            0 => Ok(()),
            count => Err(error!(
                Busy,
                "the block at {address:#x} still has {count} leases", "release them first"
            )),
        }
    }

    pub(super) fn resize_in_place(
        &self,
        caches: &Caches,
        address: usize,
        size: usize,
        align: usize,
    ) -> Result<Resized, Error> {
        self.require_unleased(caches, address)?;
        Ok(self.heap.resize_in_place(address, size, align)?)
    }

    pub(super) fn find(&self, address: usize) -> Option<(Span, Chunk)> {
        self.require_own().ok()?;
        Some((self.heap.block_at(address).ok()?, self.chunks.holding(address)?))
    }

    pub(super) fn for_each_block(&self, visit: impl FnMut(Span)) {
        self.heap.for_each_block(visit);
    }

    /// Returns the bytes that were released, and the first failure.
    pub(super) fn trim(&self, caches: &Caches) -> (usize, Result<(), CacheError>) {
        if let Err(error) = self.require_own() {
            return (0, Err(error));
        }
        self.heap.drain_all(readers::current(), caches);
        let returned = self.heap.with_heap(|heap| {
            heap.trim();
            heap.source().returned.take()
        });
        self.chunks.release(caches, &returned)
    }

    pub(super) fn close(&self, caches: &Caches) -> Result<(), CacheError> {
        self.chunks.revoke(caches, self.chunks.window())
    }

    pub(super) fn statistics(&self) -> Result<PoolStatistics, Error> {
        self.require_own()?;
        let (heap, (chunks, chunk_bytes)) =
            (self.heap.with_heap(|heap| heap.statistics()), self.chunks.totals());
        let (blocks, block_bytes, max_bytes) =
            (heap.blocks, heap.block_bytes, self.chunks.max_bytes);
        Ok(PoolStatistics { chunks, chunk_bytes, blocks, block_bytes, max_bytes })
    }
}

impl KeepsBlocks for Store {
    fn take_back(&self) {
        if self.require_own().is_ok() {
            self.heap.drain(readers::current());
        }
    }
}
