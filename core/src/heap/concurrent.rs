//! A heap for many threads, whose fast path shares no lock.

use core::fmt;
use core::num::NonZero;

use super::classes::{CLASSES, class_for, size_of_class};
use super::stacks::{DEPTH, Stack, Stacks};
use super::{Error, Heap};
use crate::base::lock::Mutex;
use crate::readers::{Host, Reader};
use crate::sync::{AtomicU8, Relaxed};
use crate::{Lock, Source, Span, Storage};

/// Blocks are whole cache lines, so that a device and the processor never share one.
const LINE: usize = 64;
/// The most that a reader takes ahead of need.
const REFILL_BYTES: usize = 128 << 10;

// What a mark says of the block that starts at its line. From 1 to `CLASSES`: allocated, of the
// class below that number.
const NO_BLOCK: u8 = 0;
const UNCLASSED: u8 = 254;
const STACKED: u8 = 255;

/// The outcome of [`Concurrent::resize_in_place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resized {
    /// The block now holds the new size.
    InPlace,
    /// The block is unchanged.
    HasToMove {
        /// Its usable size.
        size: usize,
    },
}

struct Locked<S: Source, B: Source> {
    heap: Heap<S, B>,
    /// One more than the highest reader that has opened its stacks.
    readers: usize,
}

/// A [`Heap`] behind a lock, with a stack of free blocks for each [`Reader`] and size class.
///
/// It deals in addresses, and all its segments have to lie in one window. Blocks are multiples of
/// 64 bytes. Any thread may free any block. Misuse is an error as it is for the heap, except that
/// two frees of one block that race with each other may both pass.
pub struct Concurrent<'s, S: Source, B: Source, L: Lock> {
    window: usize,
    /// One for each line of the window. Relaxed: a block's mark belongs to whoever has the block.
    marks: &'s [AtomicU8],
    stacks: &'s [Stacks],
    depths: [u8; CLASSES],
    locked: Mutex<L, Locked<S, B>>,
}

impl<'s, S: Source, B: Source, L: Lock> Concurrent<'s, S, B, L> {
    /// The storage for a window of `window_bytes` and `readers` numbered readers.
    pub const fn storage_bytes(window_bytes: usize, readers: usize) -> usize {
        Storage::bytes_for::<Stacks>(readers).saturating_add(window_bytes / LINE)
    }

    /// Wraps a heap that has no block yet. Each reader keeps up to `class_bytes` of each class.
    /// `None` if the storage is too small.
    pub fn new(
        heap: Heap<S, B>,
        window: Span,
        readers: usize,
        class_bytes: usize,
        mut storage: Storage<'s>,
    ) -> Option<Self> {
        Some(Self {
            window: window.start(),
            stacks: storage.take(readers)?,
            marks: storage.take(window.len() / LINE)?,
            depths: core::array::from_fn(|class| {
                (class_bytes / size_of_class(class)).min(DEPTH) as u8
            }),
            locked: Mutex::new(Locked { heap, readers: 0 }),
        })
    }

    #[inline]
    fn mark(&self, address: usize) -> Option<&AtomicU8> {
        // The rotation moves an address that is inside a line past the end.
        self.marks.get(address.wrapping_sub(self.window).rotate_right(LINE.ilog2()))
    }

    #[inline]
    fn class(size: usize, align: usize) -> Option<usize> {
        class_for(size, LINE).filter(|_| align.is_power_of_two() && align <= LINE)
    }

    /// The lock-free start of [`allocate`](Self::allocate).
    #[inline]
    pub fn try_allocate(
        &self,
        reader: Reader,
        size: usize,
        align: usize,
    ) -> Option<NonZero<usize>> {
        let class = Self::class(size, align)?;
        let address = self.stacks.get(reader.0)?.with(class, Stack::pop)?;
        self.mark(address)?.store(class as u8 + 1, Relaxed);
        NonZero::new(address)
    }

    /// The lock-free start of [`free`](Self::free). Returns whether it did the job.
    #[inline]
    pub fn try_free(&self, reader: Reader, address: usize) -> bool {
        let (Some(mark), Some(stacks)) = (self.mark(address), self.stacks.get(reader.0)) else {
            return false;
        };
        let class = usize::from(mark.load(Relaxed)).wrapping_sub(1);
        let push = |stack: &Stack| {
            stack.push(address, self.depths[class].into()).then(|| mark.store(STACKED, Relaxed))
        };
        stacks.with(class, push).is_some()
    }

    /// The address of a block of at least `size` bytes.
    pub fn allocate(
        &self,
        reader: Reader,
        size: usize,
        align: usize,
    ) -> Result<NonZero<usize>, Error> {
        if let Some(address) = self.try_allocate(reader, size, align) {
            return Ok(address);
        }
        let locked = &mut *self.locked.lock();
        let Some(class) = Self::class(size.max(1), align) else {
            let align = if align.is_power_of_two() { align.max(LINE) } else { align };
            let size =
                size.max(1).checked_next_multiple_of(LINE).ok_or(Error::TooLarge { size })?;
            return self.take(&mut locked.heap, size, align, UNCLASSED);
        };
        let address = self.take(&mut locked.heap, size_of_class(class), LINE, class as u8 + 1)?;
        if let Some(stack) = self.open(locked, reader, class) {
            for _ in 0..usize::from(self.depths[class] / 2).min(REFILL_BYTES / size_of_class(class))
            {
                let Ok(spare) = self.take(&mut locked.heap, size_of_class(class), LINE, STACKED)
                else {
                    break;
                };
                if !stack.push(spare.get(), self.depths[class].into()) {
                    self.give_back(&mut locked.heap, spare.get());
                    break;
                }
            }
        }
        Ok(address)
    }

    /// Frees the block that starts at `address`.
    pub fn free(&self, reader: Reader, address: usize) -> Result<(), Error> {
        if self.try_free(reader, address) {
            return Ok(());
        }
        let locked = &mut *self.locked.lock();
        self.starting_at(&locked.heap, address)?;
        let class = usize::from(self.mark(address).map_or(NO_BLOCK, |mark| mark.load(Relaxed)))
            .wrapping_sub(1);
        if let Some(stack) = self.open(locked, reader, class) {
            let surplus =
                core::iter::from_fn(|| stack.pop()).take(usize::from(self.depths[class] / 2));
            surplus.for_each(|spare| self.give_back(&mut locked.heap, spare));
        }
        self.give_back(&mut locked.heap, address);
        Ok(())
    }

    /// Makes the block at `address` hold `size` bytes without moving it, if it can.
    pub fn resize_in_place(
        &self,
        address: usize,
        size: usize,
        align: usize,
    ) -> Result<Resized, Error> {
        let heap = &mut self.locked.lock().heap;
        let old = self.starting_at(heap, address)?.len();
        let size = size.max(1).checked_next_multiple_of(LINE).ok_or(Error::TooLarge { size })?;
        let offset = heap.offset_of(address).ok_or(Error::Foreign)?;
        if !heap.resize_in_place(offset, size, align)? {
            return Ok(Resized::HasToMove { size: old });
        }
        let new = heap.usable_size(offset)?;
        self.mark(address).filter(|_| new != old).inspect(|mark| mark.store(UNCLASSED, Relaxed));
        Ok(Resized::InPlace)
    }

    /// The allocated block that holds the byte at `address`.
    pub fn block_at(&self, address: usize) -> Result<Span, Error> {
        self.holding(&self.locked.lock().heap, address)
    }

    /// Shows `visit` each allocated block, under the lock.
    pub fn for_each_block(&self, visit: impl FnMut(Span)) {
        let heap = &self.locked.lock().heap;
        let starts = heap.blocks().filter_map(|block| heap.address(block.offset));
        starts.filter_map(|start| self.holding(heap, start.addr().get()).ok()).for_each(visit);
    }

    /// Returns the reader's stacked blocks to the heap, as when its thread ends.
    pub fn drain(&self, reader: Reader) {
        let heap = &mut self.locked.lock().heap;
        if let Some(stacks) = self.stacks.get(reader.0) {
            // The number's next thread starts on the slow path, where its exit is provided for.
            stacks.set_open(false);
            self.empty(heap, stacks);
        }
    }

    /// Returns every reader's stacked blocks to the heap, or only `reader`'s if `host` has no barrier.
    pub fn drain_all(&self, reader: Reader, host: &dyn Host) {
        let Locked { heap, readers } = &mut *self.locked.lock();
        self.stacks.get(reader.0).inspect(|stacks| self.empty(heap, stacks));
        let used = &self.stacks[..*readers];
        used.iter().for_each(|stacks| stacks.set_open(false));
        if !used.is_empty() && host.barrier() {
            for stacks in used {
                (0..=u32::MAX)
                    .cycle()
                    .take_while(|_| stacks.is_busy())
                    .for_each(|round| host.pause(round));
                self.empty(heap, stacks);
            }
            *readers = 0;
        }
    }

    /// Lends the heap, under the lock, to grow, trim or inspect it. Stacked blocks count as
    /// allocated there, and blocks must not be allocated or freed through it.
    pub fn with_heap<T>(&self, work: impl FnOnce(&mut Heap<S, B>) -> T) -> T {
        work(&mut self.locked.lock().heap)
    }

    fn open(&self, locked: &mut Locked<S, B>, reader: Reader, class: usize) -> Option<&Stack> {
        let stacks = self.stacks.get(reader.0)?;
        stacks.set_open(true);
        locked.readers = locked.readers.max(reader.0 + 1);
        stacks.by_class.get(class)
    }

    fn empty(&self, heap: &mut Heap<S, B>, stacks: &Stacks) {
        for stack in &stacks.by_class {
            core::iter::from_fn(|| stack.pop()).for_each(|address| self.give_back(heap, address));
        }
    }

    fn take(
        &self,
        heap: &mut Heap<S, B>,
        size: usize,
        align: usize,
        state: u8,
    ) -> Result<NonZero<usize>, Error> {
        let offset = heap.allocate(size, align)?;
        let address = heap
            .address(offset)
            .map(|start| start.as_ptr().expose_provenance())
            .and_then(NonZero::new);
        match address.and_then(|address| Some((address, self.mark(address.get())?))) {
            Some((address, mark)) => {
                mark.store(state, Relaxed);
                Ok(address)
            }
            // The source strayed from the window.
            None => heap.free(offset).and(Err(Error::OutOfMemory { size })),
        }
    }

    fn give_back(&self, heap: &mut Heap<S, B>, address: usize) {
        self.mark(address).inspect(|mark| mark.store(NO_BLOCK, Relaxed));
        // It fails only after two frees raced, and then the block is free already.
        let _ = heap.offset_of(address).map(|offset| heap.free(offset));
    }

    fn holding(&self, heap: &Heap<S, B>, address: usize) -> Result<Span, Error> {
        let offset = heap.offset_of(address).ok_or(Error::Foreign)?;
        let block = heap.block_at(offset).ok_or(Error::NotAllocated)?;
        let start = address - (offset.get() - block.offset.get()) as usize;
        let is_live = self.mark(start).is_some_and(|mark| mark.load(Relaxed) != STACKED);
        Span::new(start, block.size).filter(|_| is_live).ok_or(Error::NotAllocated)
    }

    fn starting_at(&self, heap: &Heap<S, B>, address: usize) -> Result<Span, Error> {
        let block = self.holding(heap, address)?;
        if block.start() == address {
            Ok(block)
        } else {
            Err(Error::Interior { into: address - block.start() })
        }
    }
}

impl<S: Source, B: Source, L: Lock> fmt::Debug for Concurrent<'_, S, B, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Concurrent").finish_non_exhaustive()
    }
}
