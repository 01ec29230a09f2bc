//! The allocator that every PE runs in step.
#![allow(unsafe_code, reason = "the heap borrows its storage, and is given raw memory")]

use std::alloc::Layout;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pindown_core::cache::{Environment, Host, Reader};
use pindown_core::heap::{self, Heap, Strategy};
use pindown_core::unstable::{Concurrent, Resized, relocate};
use pindown_core::{OutOfMemory, Source, Span, SpinLock};
use pindown_hal::{Anonymous, InChild, WithStorage, error};

use super::team::Team;
use crate::Error;

// SAFETY: it is used only behind `&mut`.
const READER: Reader = unsafe { Reader::new(0) };
/// One reader needs no barrier.
const HOST: &dyn Host = Environment::BARE.host;

struct Whole(Span);

// SAFETY: its heap never grows by itself, and is given the fresh mapping once.
unsafe impl Source for Whole {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.0.start()))
            .ok_or(OutOfMemory { bytes: layout.size() })
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}

/// Notes a refusal, after which the heap may place a block elsewhere than the other PEs do.
struct Private(Arc<AtomicBool>);

// SAFETY: every call goes to a source that keeps the promise.
unsafe impl Source for Private {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        // Relaxed: it is used only behind `&mut`.
        Anonymous.acquire(layout).inspect_err(|_| self.0.store(true, Relaxed))
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { Anonymous.release(piece, layout) }
    }
}

type BlockHeap = Concurrent<'static, Whole, Private, SpinLock>;

/// A call, as every PE has to make it.
#[derive(Clone, Copy)]
pub(super) enum Call {
    Allocate = 1,
    Free,
    Reallocate,
    Barrier,
    Register,
}

/// A PE's allocator and its team. One reader's stacks depend only on the calls, so the offsets do
/// too.
#[derive(Debug)]
pub(super) struct Collective {
    local: LocalHeap,
    pub(super) team: Team,
    base: usize,
    checks: bool,
}

/// The part of a [`Collective`] that can fail to be made.
#[derive(Debug)]
pub(super) struct LocalHeap {
    /// Boxed, so that a heap can be returned on a small stack.
    heap: Box<WithStorage<BlockHeap>>,
    was_refused: Arc<AtomicBool>,
}

impl LocalHeap {
    /// `align` divides every PE's base.
    pub(super) fn new(memory: Span, align: usize, strategy: Strategy) -> Result<Self, Error> {
        let was_refused = Arc::default();
        let mut heap = Heap::new(strategy, Whole(memory), Private(Arc::clone(&was_refused)), 0);
        heap.grow(memory.len(), align)?;
        let bytes = BlockHeap::storage_bytes(1);
        let make = |storage| {
            let heap = BlockHeap::new(heap, 1, memory.len() / 256, storage);
            Ok(heap.ok_or(OutOfMemory { bytes })?)
        };
        // SAFETY: the heap keeps its storage to itself.
        let heap = unsafe { WithStorage::new(bytes, InChild::Copied, make) }?.into();
        Ok(Self { heap, was_refused })
    }
}

impl Collective {
    pub(super) fn new(local: LocalHeap, team: Team, base: usize, checks: bool) -> Self {
        Self { local, team, base, checks }
    }

    #[inline]
    fn place(&mut self, size: usize, align: usize) -> Result<NonNull<u8>, heap::Error> {
        let address = match self.local.heap.try_allocate(READER, size, align) {
            Some(address) => address,
            None => self.local.heap.allocate(READER, size, align).or_else(|_| {
                self.local.heap.drain(READER);
                self.local.heap.allocate(READER, size, align)
            })?,
        };
        Ok(NonNull::with_exposed_provenance(address))
    }

    /// Passes `outcome` on, unless it may differ from the other PEs'.
    #[inline]
    fn in_step<T>(&mut self, outcome: Result<T, heap::Error>) -> Result<T, Error> {
        // Relaxed: as in `Private`.
        if self.team.size > 1 && self.local.was_refused.load(Relaxed) {
            return Err(self.team.leave(error!(
                OutOfMemory,
                "this PE has no memory for the symmetric heap's metadata, so it is out of step \
                 for good",
                "free some memory, or raise ulimit -v, and start the job again"
            )));
        }
        Ok(outcome?)
    }

    /// The barrier of a call, which under `check_collectives` also compares the PEs' arguments.
    #[inline]
    pub(super) fn synchronise(
        &mut self,
        call: Call,
        block: usize,
        size: usize,
        align: usize,
    ) -> Result<(), Error> {
        if self.checks { self.compare(call, block, size, align) } else { self.team.barrier() }
    }

    #[cold]
    fn compare(
        &mut self,
        call: Call,
        block: usize,
        size: usize,
        align: usize,
    ) -> Result<(), Error> {
        let offset = if block == 0 { u64::MAX } else { block.wrapping_sub(self.base) as u64 };
        let all = self.team.gather(
            [call as u64, offset, size as u64, align as u64].map(u64::to_le_bytes).as_flattened(),
        )?;
        let calls: Vec<[u64; 4]> = all
            .as_chunks()
            .0
            .as_chunks()
            .0
            .iter()
            .map(|call| call.map(u64::from_le_bytes))
            .collect();
        let differing: Vec<_> = (0..calls.len()).filter(|&rank| calls[rank] != calls[0]).collect();
        let Some(&first) = differing.first() else { return Ok(()) };
        let [usual, other] =
            [calls[0], calls[first]].map(|[call, offset, size, align]| match call {
                1 => format!("allocate({size}, {align})"),
                2 => format!("free(offset {})", offset as i64),
                3 => format!("reallocate(offset {}, {size}, {align})", offset as i64),
                4 => "barrier".into(),
                _ => "register".into(),
            });
        Err(error!(
            InvalidInput,
            (
                "PE 0 called {usual}, but PE {first} called {other}; {} PEs differ from PE 0, \
             starting with {:?}",
                differing.len(),
                &differing[..differing.len().min(8)]
            ),
            "make the same calls in all"
        ))
    }

    #[inline]
    pub(super) fn allocate(&mut self, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        self.synchronise(Call::Allocate, 0, size, align)?;
        let placed = self.place(size, align);
        self.in_step(placed)
    }

    #[inline]
    pub(super) fn free(&mut self, block: usize) -> Result<(), Error> {
        self.synchronise(Call::Free, block, 0, 0)?;
        if block != 0 && !self.local.heap.try_free(READER, block) {
            self.local.heap.free(READER, block, HOST)?;
        }
        Ok(())
    }

    /// # Safety
    /// Nothing uses the block meanwhile.
    pub(super) unsafe fn reallocate(
        &mut self,
        block: *mut u8,
        size: usize,
        align: usize,
    ) -> Result<NonNull<u8>, Error> {
        self.synchronise(Call::Reallocate, block.addr(), size, align)?;
        let Some(block) = NonNull::new(block) else {
            let placed = self.place(size, align);
            return self.in_step(placed);
        };
        let moved =
            self.local.heap.resize_in_place(block.addr().get(), size, align).and_then(|outcome| {
                let Resized::HasToMove { size: old } = outcome else { return Ok(block) };
                let new = self.place(size, align)?;
                let free = |block: NonNull<u8>| {
                    self.local.heap.free(READER, block.addr().get(), HOST).map(drop)
                };
                // SAFETY: both are blocks of the heap that hold that much, and the caller's promise.
                unsafe { relocate((block, block), (new, new), old.min(size), free) }
            });
        // No peer may write the new block before its old contents are there.
        self.team.barrier()?;
        self.in_step(moved)
    }
}
