//! The allocator that every PE runs in step.
#![allow(unsafe_code, reason = "the heap borrows its storage, and is given raw memory")]

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use pindown_core::cache::Reader;
use pindown_core::heap::{self, Concurrent, Heap, Strategy};
use pindown_core::{OutOfMemory, Source, Span, SpinLock, Storage};
use pindown_hal::{Anonymous, Pages};

use super::team::Team;
use crate::Error;
use crate::settings::invalid;

// SAFETY: it is used only behind `&mut`.
const READER: Reader = unsafe { Reader::new(0) };

struct Whole(Span);

// SAFETY: its heap never grows by itself, and is given the fresh mapping once.
unsafe impl Source for Whole {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.0.start()))
            .ok_or(OutOfMemory { bytes: layout.size() })
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}

type Carver = Concurrent<'static, Whole, Anonymous, SpinLock>;

/// A call, as every PE has to make it.
#[derive(Clone, Copy)]
pub(super) enum Call {
    Allocate = 1,
    Free,
    Reallocate,
    Barrier,
    Register,
}

/// One reader's stacks depend only on the calls, so the offsets do too.
#[derive(Debug)]
pub(super) struct Collective {
    /// It borrows `_storage`, so it comes first and is dropped first.
    heap: Carver,
    pub(super) team: Team,
    base: usize,
    checks: bool,
    _storage: Pages,
}

/// The parts of a [`Collective`] that can fail to be made.
pub(super) struct Books(Carver, Pages);

impl Books {
    /// `align` divides every PE's base.
    pub(super) fn new(memory: Span, align: usize, strategy: Strategy) -> Result<Self, Error> {
        let mut heap = Heap::new(strategy, Whole(memory), Anonymous, 0);
        heap.grow(memory.len(), align)?;
        let bytes = Carver::storage_bytes(memory.len(), 1);
        let pages = Pages::new(bytes)?;
        // SAFETY: the pages are fresh, do not move, and are dropped after the heap.
        let storage = unsafe { Storage::from_zeroed(pages.start(), bytes) };
        let heap = Carver::new(heap, memory, 1, memory.len() / 256, storage)
            .ok_or(OutOfMemory { bytes })?;
        Ok(Self(heap, pages))
    }
}

impl Collective {
    pub(super) fn new(Books(heap, _storage): Books, team: Team, base: usize, checks: bool) -> Self {
        Self { heap, team, base, checks, _storage }
    }

    #[inline]
    fn place(&mut self, size: usize, align: usize) -> Result<NonNull<u8>, heap::Error> {
        let address = match self.heap.try_allocate(READER, size, align) {
            Some(address) => address,
            None => self.heap.allocate(READER, size, align).or_else(|_| {
                self.heap.drain(READER);
                self.heap.allocate(READER, size, align)
            })?,
        };
        Ok(NonNull::with_exposed_provenance(address))
    }

    /// The barrier of a call, which under `check_collectives` also compares the PEs' arguments.
    #[inline]
    pub(super) fn meet(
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
        Err(invalid(format_args!(
            "PE 0 called {usual}, but PE {first} called {other}; {} PEs differ from PE 0, starting with {:?}; make the same calls in all",
            differing.len(),
            &differing[..differing.len().min(8)]
        )))
    }

    #[inline]
    pub(super) fn allocate(&mut self, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        self.meet(Call::Allocate, 0, size, align)?;
        Ok(self.place(size, align)?)
    }

    #[inline]
    pub(super) fn free(&mut self, block: usize) -> Result<(), Error> {
        self.meet(Call::Free, block, 0, 0)?;
        if block != 0 && !self.heap.try_free(READER, block) {
            self.heap.free(READER, block)?;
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
        self.meet(Call::Reallocate, block.addr(), size, align)?;
        let Some(block) = NonNull::new(block) else { return Ok(self.place(size, align)?) };
        let moved =
            self.heap.resize_in_place(block.addr().get(), size, align).and_then(|outcome| {
                let Err(old_size) = outcome else { return Ok(block) };
                let new = self.place(size, align)?;
                // SAFETY: both are blocks of the heap that hold that much, and the caller's promise.
                unsafe { new.copy_from_nonoverlapping(block, old_size.min(size)) };
                self.heap.free(READER, block.addr().get()).map(|()| new)
            });
        // No peer may write the new block before its old contents are there.
        self.team.barrier()?;
        Ok(moved?)
    }
}
