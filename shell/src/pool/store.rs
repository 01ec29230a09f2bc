//! One pool: a heap, and the chunks that it carves.
//!
//! No lock is held across a registrar call, so the heap never gets a chunk by itself. When it is
//! full, the caller makes one and hands it over. Chunks that it lets go are picked up afterwards.
#![allow(unsafe_code, reason = "the heap borrows its storage, and is given raw chunks")]

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::num::NonZero;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pindown_core::cache::Reader;
use pindown_core::heap::{self, Heap, Strategy};
use pindown_core::unstable::{Concurrent, Freed, Resized};
use pindown_core::{OutOfMemory, Source, Span};
use pindown_hal::{
    Anonymous, FutexLock, InChild, Process, Uncancellable, WithStorage, error, host,
};

use super::PoolStatistics;
use super::chunks::{Chunks, Properties, largest_chunk};
use super::hints::Kind;
use super::turn::Turns;
use crate::caches::Caches;
use crate::readers::{self, KeepsBlocks, MAX_READERS};
use crate::{CacheError, Error};

/// How often one allocation grows the pool, while other threads take what it adds.
const ATTEMPTS: u32 = 10_000;
/// How often a new chunk may stay empty before it is clear that the heap lacks memory for its metadata.
const UNUSED_CHUNKS: u32 = 8;

/// The most that a thread keeps of one size class. More would pass the pool's bound on waste, and be drained.
const MOST_CLASS_BYTES: usize = 1 << 20;

/// Copying a smaller free part costs a fork about as much as hiding it.
const WORTH_HIDING: usize = 256 << 10;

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
    turns: Turns,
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
        let chunks = Chunks::new(caches, kind, max_bytes);
        let bytes = BlockHeap::storage_bytes(MAX_READERS);
        let heap = Heap::new(strategy, Handover::default(), Anonymous, 0);
        let class_bytes = (chunks.max_bytes(caches) / 128).min(MOST_CLASS_BYTES);
        let make = |storage| {
            Ok(BlockHeap::new(heap, MAX_READERS, class_bytes, storage)
                .ok_or(OutOfMemory { bytes })?)
        };
        // A child finds every stack closed, and so comes to the check for being inherited.
        // SAFETY: the heap keeps its storage to itself.
        let heap = unsafe { WithStorage::new(bytes, InChild::Wiped, make) }?;
        let (checks_leases, process) = (caches.leased.is_some(), caches.process);
        Ok(Self { heap, checks_leases, chunks, turns: Turns::default(), name, kind, process })
    }

    /// Whether `address` is in one of the chunks that the heap has.
    pub(super) fn has(&self, address: usize) -> bool {
        self.require_own().is_ok() && (self.heap.has(address) || self.block_at(address).is_ok())
    }

    /// The allocated block that holds `address`.
    fn block_at(&self, address: usize) -> Result<Span, heap::Error> {
        self.heap.block_at(address).or_else(|error| self.huge_block_at(address).ok_or(error))
    }

    /// The block that holds `address`, if it has a chunk to itself.
    fn huge_block_at(&self, address: usize) -> Option<Span> {
        self.chunks.blocks().into_iter().find(|it| (it.start()..it.end()).contains(&address))
    }

    /// The same, for a call that the heap has refused with `error` and that needs the block's start.
    #[cold]
    fn huge_block_from(&self, address: usize, error: heap::Error) -> Result<Span, Error> {
        match self.huge_block_at(address).ok_or(error)? {
            block if block.start() == address => Ok(block),
            _ => Err(error!(
                InvalidInput,
                "that address is inside a block", "pass the start of the block"
            )),
        }
    }

    #[inline]
    pub(super) fn has_block_at(&self, address: usize) -> bool {
        self.heap.has_block_at(address)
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
            None => self.allocate_slowly(caches, size, align, 0),
        }
    }

    /// Allocates, and if that takes a new chunk, tries to leave the block `headroom` to grow into.
    #[cold]
    #[inline(never)]
    pub(super) fn allocate_slowly(
        self: &Arc<Self>,
        caches: &Caches,
        size: usize,
        align: usize,
        headroom: usize,
    ) -> Result<NonNull<u8>, Error> {
        self.require_own()?;
        let reader = readers::assigned_for(self);
        let block = match self.heap.allocate(reader, size, align) {
            Err(heap::Error::OutOfMemory { .. } | heap::Error::TooLarge { .. }) => {
                self.grow_and_allocate(caches, size, align, headroom)
            }
            result => Ok(NonNull::with_exposed_provenance(result?)),
        };
        self.chunks.reveal();
        block
    }

    /// Grows it to the size that its hints reserve.
    pub(super) fn fill_reserve(&self, caches: &Caches) -> Result<(), Error> {
        let lacking =
            || Some(self.kind.reserve.saturating_sub(self.chunk_totals().1)).filter(|&it| it != 0);
        if self.kind.reserve != 0 && lacking().is_some() {
            let (_uncancellable, _turn) = (Uncancellable::new(), self.turns.take());
            while let Some(bytes) = lacking() {
                self.grow(caches, [bytes.min(largest_chunk(caches)); 2], 1)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn grow_and_allocate(
        &self,
        caches: &Caches,
        size: usize,
        align: usize,
        headroom: usize,
    ) -> Result<NonNull<u8>, Error> {
        let (_uncancellable, _turn) = (Uncancellable::new(), self.turns.take());
        let (mut growths, mut unused, mut has_drained, mut is_last_chance) = (0, 0, false, false);
        loop {
            // What the last holder of the turn has added may do for this thread too.
            let needed = match self.heap.allocate(readers::current(), size, align) {
                Err(heap::Error::OutOfMemory { size, .. })
                    if growths < ATTEMPTS && unused < UNUSED_CHUNKS =>
                {
                    size
                }
                Err(heap::Error::TooLarge { .. }) if size <= isize::MAX as usize / 2 => size,
                result => return Ok(NonNull::with_exposed_provenance(result?)),
            };
            let next = |roomy, taken| {
                self.chunks.with_sizing(|it, held| it.next_chunk(held, taken, roomy))
            };
            let bytes = next(needed, self.heap.taken());
            if !has_drained && !self.chunks.with_sizing(|it, held| it.may_grow(held, bytes)) {
                self.drain(caches, false);
                has_drained = true;
                continue;
            }
            // None of the empty chunks is large enough.
            let spare = if is_last_chance { usize::MAX } else { self.above_reserve() };
            unused += u32::from(self.release_empty(caches, [spare; 2]).0 != 0 && growths != 0);
            let ample = next(needed.saturating_add(headroom), self.heap.taken());
            let grown = match largest_chunk(caches) {
                most if needed <= most => {
                    self.grow(caches, [ample.min(most), needed], align).map(|()| None)
                }
                _ => self
                    .chunks
                    .add(caches, [size.max(1); 2], align, true)
                    .map(|it| NonZero::new(it.0.start())),
            };
            match grown {
                Ok(Some(block)) => return Ok(NonNull::with_exposed_provenance(block)),
                Ok(None) => growths += 1,
                // Blocks that threads keep, or chunks that are about to go, may be in the way.
                Err(_) if !std::mem::replace(&mut is_last_chance, true) => {
                    self.drain(caches, true);
                    self.chunks.await_releases();
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn grow(&self, caches: &Caches, sizes: [usize; 2], align: usize) -> Result<(), Error> {
        let (span, align) = self.chunks.add(caches, sizes, align, false)?;
        let added = self.heap.with_heap(|heap| {
            heap.source().offered.set(Some(span));
            let added = heap.grow(span.len(), align);
            heap.source().offered.set(None);
            added
        });
        Ok(added.inspect_err(|_| _ = self.chunks.release(caches, &[span]))?)
    }

    /// Takes back the free blocks that threads keep, and so learns how much is really allocated.
    fn drain(&self, caches: &Caches, is_short: bool) {
        let allocated = self.heap.drain_all(readers::current(), caches, is_short);
        self.chunks.with_sizing(|sizing, _| sizing.note_allocated(allocated));
    }

    fn above_reserve(&self) -> usize {
        self.chunks.with_sizing(|sizing, held| sizing.above_reserve(held))
    }

    /// Releases empty chunks. `bytes` are enough, and the most. Returns their size, and the first failure.
    fn release_empty(&self, caches: &Caches, bytes: [usize; 2]) -> (usize, Result<(), CacheError>) {
        self.chunks.release(caches, &self.heap.trim(bytes, |source| source.returned.take()))
    }

    #[inline(always)]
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
        let freed =
            self.heap.free(readers::assigned_for(self), address, caches).or_else(|error| {
                let (block, _uncancellable) =
                    (self.huge_block_from(address, error)?, Uncancellable::new());
                self.chunks
                    .free_block(caches, block)
                    .then_some(None)
                    .ok_or(Error::from(heap::Error::NotAllocated))
            })?;
        freed
            .filter(|it| it.taken < self.chunks.low_water())
            .inspect(|&it| self.shrink(caches, it));
        Ok(())
    }

    /// Gives back empty chunks, since the pool is far larger than what is in it.
    #[inline(never)]
    fn shrink(&self, caches: &Caches, Freed { taken, has_cleared }: Freed) {
        let _uncancellable = Uncancellable::new();
        let drains = self.chunks.with_sizing(|sizing, _| sizing.should_drain(taken));
        let taken =
            if drains { self.heap.drain_all(readers::current(), caches, true) } else { taken };
        if drains || has_cleared {
            // A failure has been logged, and that chunk is tried again with the next.
            let excess = self.chunks.with_sizing(|sizing, held| sizing.excess(held, taken));
            let (bytes, _) = self.release_empty(caches, [excess, self.above_reserve()]);
            self.chunks.with_sizing(|sizing, _| sizing.note_shrinking(bytes));
        }
    }

    /// Gives back what it has kept for a demand that has not come again since the last call.
    pub(super) fn review(&self, caches: &Caches) {
        let (swing, taken) = (self.heap.take_swing(), self.heap.taken());
        self.chunks.with_sizing(|sizing, _| sizing.note_swing(swing));
        if taken < self.chunks.low_water() {
            self.shrink(caches, Freed { taken, has_cleared: true });
        }
    }

    /// Keeps a fork from copying the larger free parts of its chunks, until `after_fork`.
    pub(super) fn before_fork(&self) {
        let hide = |free: Span| {
            if free.len() >= WORTH_HIDING {
                self.chunks.hide(free)
            }
        };
        // Not for ever, since a signal handler may fork.
        (0..1000).any(|round| (host::pause(round), self.heap.try_for_each_free(hide)).1);
    }

    pub(super) fn after_fork(&self) {
        self.chunks.reveal();
    }

    fn require_unleased(&self, caches: &Caches, address: usize) -> Result<(), Error> {
        self.require_own()?;
        let Some(leased) = &caches.leased else { return Ok(()) };
        match leased.within(self.block_at(address)?) {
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
        let resized =
            self.heap.resize_in_place(address, size, align).inspect(|_| self.chunks.reveal());
        resized.or_else(|error| {
            let old = self.block_at(address)?.len();
            let is_huge = matches!(error, heap::Error::Foreign);
            if is_huge || !matches!(error, heap::Error::TooLarge { .. }) {
                self.huge_block_from(address, error)?;
            }
            let fits = is_huge && (old / 2..=old).contains(&size) && address.is_multiple_of(align);
            Ok(if fits { Resized::InPlace } else { Resized::HasToMove { size: old } })
        })
    }

    pub(super) fn find(&self, caches: &Caches, address: usize) -> Option<(Span, Properties)> {
        self.require_own().ok()?;
        let (block, mut chunk) = (self.block_at(address).ok()?, self.chunks.holding(address)?);
        chunk.regions.retain(|it| (it.span.start()..it.span.end()).contains(&address));
        for (cache, region) in caches.all().iter().zip(&mut chunk.regions) {
            let block = block.intersection(region.span)?;
            // The program has taken pages from under the chunk's key, so the block gets a region of its own.
            if cache.has_detached(block) {
                let page = caches.page_size.bytes();
                let inside =
                    Span::between(block.start().next_multiple_of(page), block.end() & !(page - 1));
                // A region that has only some of those pages was for a block that has been freed.
                if let Ok(None) =
                    cache.lookup(Reader::SHARED, block.start(), block.len(), self.kind.access)
                {
                    inside.inspect(|&pages| cache.invalidate(pages));
                }
                let own = cache.pin_persistent(block.start(), block.len(), self.kind.access);
                (region.span, region.keys) =
                    caches.noted(own).map(|it| (it.region(), it.key())).ok()?;
            }
        }
        Some((block, chunk))
    }

    pub(super) fn for_each_block(&self, mut visit: impl FnMut(Span)) {
        self.heap.for_each_block(&mut visit);
        self.chunks.blocks().into_iter().for_each(visit);
    }

    /// Returns the bytes that were released, and the first failure.
    pub(super) fn trim(&self, caches: &Caches) -> (usize, Result<(), CacheError>) {
        if let Err(error) = self.require_own() {
            return (0, Err(error));
        }
        self.drain(caches, true);
        self.chunks.with_sizing(|sizing, _| sizing.note_trim());
        self.release_empty(caches, [self.above_reserve(); 2])
    }

    pub(super) fn add_new_rails(&self, caches: &Caches) -> Result<(), CacheError> {
        self.chunks.add_new_rails(caches)
    }

    pub(super) fn close(&self, caches: &Caches) -> Result<(), CacheError> {
        self.chunks.revoke_all(caches)
    }

    /// How many chunks it has, and their size.
    pub(super) fn chunk_totals(&self) -> (usize, usize) {
        self.chunks.totals()
    }

    pub(super) fn statistics(&self, caches: &Caches) -> Result<PoolStatistics, Error> {
        self.require_own()?;
        let (heap, (chunks, chunk_bytes)) =
            (self.heap.with_heap(|heap| heap.statistics()), self.chunks.totals());
        let huge = self.chunks.blocks();
        let block_bytes = heap.block_bytes + huge.iter().map(|it| it.len()).sum::<usize>();
        let (blocks, max_bytes) = (heap.blocks + huge.len(), self.chunks.max_bytes(caches));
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
