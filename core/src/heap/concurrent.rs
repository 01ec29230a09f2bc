//! A heap for many threads, whose fast path shares no lock.
//!
//! Of two frees that race, one has to fail. While each block is freed by the reader that allocated it, there
//! is no race, and a plain store will do. The first free of another reader's block closes every reader's
//! stacks, and from then on each free claims its mark with an atomic instruction.
#![allow(unsafe_code, reason = "its stacks point at its marks, and it frees both")]

use core::fmt;
use core::num::NonZero;

use super::classes::{CLASSES, class_for, size_of_class};
use super::marks::{LINE, Marks};
use super::stacks::{DEPTH, Stack, Stacks};
use super::{Block, Error, Heap};
use crate::base::lock::Mutex;
use crate::readers::{Host, PerReader, Reader};
use crate::sync::Relaxed;
use crate::{Lock, Source, Span, Storage};

/// The most that a reader takes ahead of need.
const REFILL_BYTES: usize = 128 << 10;

// What a mark's low bits say of the block that starts at its line. From 1 to `CLASSES`: allocated, of the
// class below that number. Such a mark has its reader's tag in the other bits.
const STATE: u16 = 0x7F;
const NO_BLOCK: u16 = 0;
const UNCLASSED: u16 = 0x7E;
const STACKED: u16 = 0x7F;
/// The tag of all the readers that have none of their own.
const ANYBODY: u16 = !STATE;

fn tag_of(reader: Reader) -> u16 {
    let own = reader.0.saturating_add(1).saturating_mul(usize::from(STATE) + 1);
    own.try_into().unwrap_or(ANYBODY)
}

#[inline(always)]
fn class_of(mark: u16) -> usize {
    usize::from(mark & STATE).wrapping_sub(1)
}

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

/// What a free that took the lock has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Freed {
    /// The size of the blocks that are allocated or on a stack.
    pub taken: usize,
    /// Whether some stretch of memory has lost its last block, so that a segment may be empty.
    pub has_cleared: bool,
}

struct Locked<S: Source, B: Source> {
    heap: Heap<S, B>,
    /// One more than the highest reader that has opened its stacks.
    readers: usize,
    taken: usize,
    /// The highest `taken` since it was last asked for.
    peak: usize,
    /// Whether a reader has freed another's block.
    is_shared: bool,
    /// Freed blocks go past the stacks, where they would hold their segments, until one is allocated.
    is_shrinking: bool,
}

/// A [`Heap`] behind a lock, with a stack of free blocks for each [`Reader`] and size class.
///
/// It deals in addresses. Blocks are multiples of 64 bytes, and any thread may free any. Misuse is an
/// error as it is for the heap.
pub struct Concurrent<'s, S: Source, B: Source, L: Lock> {
    /// Relaxed: a block's mark belongs to whoever has the block. These and the stacks are in memory
    /// from the heap's source of metadata.
    marks: Marks<'s>,
    stacks: PerReader<'s, Stacks>,
    depths: [u8; CLASSES],
    locked: Mutex<L, Locked<S, B>>,
}

impl<'s, S: Source, B: Source, L: Lock> Concurrent<'s, S, B, L> {
    /// The storage for `readers` numbered readers.
    pub const fn storage_bytes(readers: usize) -> usize {
        PerReader::<Stacks>::storage_bytes(readers).saturating_add(Marks::STORAGE_BYTES)
    }

    /// Wraps a heap that has no block yet. `None` if the storage is too small.
    ///
    /// Each of the numbered `readers` keeps at most `class_bytes` of free blocks in each size class.
    pub fn new(
        heap: Heap<S, B>,
        readers: usize,
        class_bytes: usize,
        mut storage: Storage<'s>,
    ) -> Option<Self> {
        Some(Self {
            stacks: PerReader::empty(readers, &mut storage)?,
            marks: Marks::new(&mut storage)?,
            depths: core::array::from_fn(|class| {
                (class_bytes / size_of_class(class)).min(DEPTH) as u8
            }),
            locked: Mutex::new(Locked {
                heap,
                readers: 0,
                taken: 0,
                peak: 0,
                is_shared: false,
                is_shrinking: false,
            }),
        })
    }

    #[inline]
    fn depth(&self, class: usize) -> usize {
        self.depths[class].into()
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
        let stacks = self.stacks.get(reader)?;
        let (address, mark) = stacks.with(class, Stack::pop)?;
        mark.store(stacks.tag.load(Relaxed) + class as u16 + 1, Relaxed);
        NonZero::new(address)
    }

    /// The lock-free start of [`free`](Self::free). Returns whether it did the job.
    #[inline(always)]
    pub fn try_free(&self, reader: Reader, address: usize) -> bool {
        let (Some(mark), Some(stacks)) = (self.marks.get(address), self.stacks.get(reader)) else {
            return false;
        };
        let (seen, bias) = (mark.load(Relaxed), stacks.bias.load(Relaxed));
        let claim = || match seen ^ bias <= STATE {
            true => (mark.store(STACKED, Relaxed), true).1,
            false => bias == 0 && mark.compare_exchange(seen, STACKED, Relaxed, Relaxed).is_ok(),
        };
        let class = class_of(seen);
        let push = |stack: &Stack| {
            // SAFETY: the marks and the stacks are freed together.
            unsafe { stack.push((address, mark), self.depth(class), claim) }.then_some(())
        };
        stacks.with(class, push).is_some()
    }

    /// Whether `address` is in one of the heap's segments.
    pub fn has(&self, address: usize) -> bool {
        self.locked.lock().heap.offset_of(address).is_some()
    }

    /// Whether an allocated block is known to start at `address`. It takes no lock, and so may miss one.
    #[inline]
    pub fn has_block_at(&self, address: usize) -> bool {
        self.marks.get(address).is_some_and(|mark| mark.load(Relaxed) != NO_BLOCK)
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
        locked.is_shrinking = false;
        let Some(class) = Self::class(size.max(1), align) else {
            let align = if align.is_power_of_two() { align.max(LINE) } else { align };
            let size =
                size.max(1).checked_next_multiple_of(LINE).ok_or(Error::TooLarge { size })?;
            return self.take(locked, size, align, UNCLASSED);
        };
        let (size, depth) = (size_of_class(class), self.depth(class));
        let address = self.take(locked, size, LINE, tag_of(reader) + class as u16 + 1)?;
        if let Some(stack) = self.open(locked, reader, class) {
            let most = (depth / 2).min(REFILL_BYTES / size);
            for _ in 0..stack.next_refill().min(most) {
                let Ok(spare) = self.take(locked, size, LINE, STACKED) else { break };
                // SAFETY: as in `try_free`.
                let push = |mark| unsafe { stack.push((spare.get(), mark), depth, || true) };
                if !self.marks.get(spare.get()).is_some_and(push) {
                    self.give_back(locked, spare.get());
                    break;
                }
            }
        }
        Ok(address)
    }

    /// Frees the block that starts at `address`. `None` if that took no lock.
    pub fn free(
        &self,
        reader: Reader,
        address: usize,
        host: &dyn Host,
    ) -> Result<Option<Freed>, Error> {
        if self.try_free(reader, address) {
            return Ok(None);
        }
        let locked = &mut *self.locked.lock();
        self.starting_at(&locked.heap, address)?;
        let mark = self.marks.get(address).ok_or(Error::NotAllocated)?;
        let seen = mark.load(Relaxed);
        let (class, mut has_cleared) = (class_of(seen), false);
        if class < CLASSES && seen & !STATE != tag_of(reader) && !locked.is_shared {
            locked.is_shared = true;
            self.close_all(locked, host, usize::MAX);
        }
        let claim = |now| (now == seen && now != STACKED).then_some(STACKED);
        mark.fetch_update(Relaxed, Relaxed, claim).or(Err(Error::NotAllocated))?;
        if !locked.is_shrinking
            && let Some(stack) = self.open(locked, reader, class)
        {
            let surplus = core::iter::from_fn(|| stack.pop()).take(self.depth(class) / 2);
            surplus.for_each(|(spare, _)| has_cleared |= self.give_back(locked, spare));
        }
        has_cleared |= self.give_back(locked, address);
        Ok(Some(Freed { taken: locked.taken, has_cleared }))
    }

    /// Makes the block at `address` hold `size` bytes without moving it, if it can.
    pub fn resize_in_place(
        &self,
        address: usize,
        size: usize,
        align: usize,
    ) -> Result<Resized, Error> {
        let Locked { heap, taken, .. } = &mut *self.locked.lock();
        let old = self.starting_at(heap, address)?.len();
        let size = size.max(1).checked_next_multiple_of(LINE).ok_or(Error::TooLarge { size })?;
        let offset = heap.offset_of(address).ok_or(Error::Foreign)?;
        if !heap.resize_in_place(offset, size, align)? {
            return Ok(Resized::HasToMove { size: old });
        }
        let new = heap.usable_size(offset)?;
        *taken = *taken - old + new;
        self.marks.get(address).filter(|_| new != old).inspect(|it| it.store(UNCLASSED, Relaxed));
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
        let locked = &mut *self.locked.lock();
        if let Some(stacks) = self.stacks.get(reader) {
            // The number's next thread starts on the slow path, where its exit is provided for.
            stacks.set_open(false);
            self.empty(locked, stacks, 0);
        }
    }

    /// Returns every reader's stacked blocks to the heap, or only `reader`'s if `host` has no barrier.
    ///
    /// If it `is_shrinking`, no block is stacked again until one has been allocated. Otherwise the stacks keep up to
    /// a 64th of what is taken, which is most of the small blocks. Returns the size of the blocks left.
    pub fn drain_all(&self, reader: Reader, host: &dyn Host, is_shrinking: bool) -> usize {
        let locked = &mut *self.locked.lock();
        let kept =
            if is_shrinking { 0 } else { locked.taken / 64 / CLASSES / locked.readers.max(1) };
        self.stacks.get(reader).inspect(|stacks| self.empty(locked, stacks, kept));
        self.close_all(locked, host, kept);
        locked.is_shrinking = is_shrinking;
        locked.taken
    }

    /// Each stack is left with at most `kept` bytes.
    fn close_all(&self, locked: &mut Locked<S, B>, host: &dyn Host, kept: usize) {
        self.stacks.iter(locked.readers).for_each(|stacks| stacks.set_open(false));
        if locked.readers != 0 && host.barrier() {
            for stacks in self.stacks.iter(locked.readers) {
                (0..=u32::MAX)
                    .cycle()
                    .take_while(|_| stacks.is_busy())
                    .for_each(|round| host.pause(round));
                self.empty(locked, stacks, kept);
            }
            locked.readers = if kept == 0 { 0 } else { locked.readers };
        }
    }

    /// The size of the blocks that are allocated or on a stack.
    pub fn taken(&self) -> usize {
        self.locked.lock().taken
    }

    /// By how much that has been higher since the last call.
    pub fn take_swing(&self) -> usize {
        let Locked { taken, peak, .. } = &mut *self.locked.lock();
        core::mem::replace(peak, *taken).saturating_sub(*taken)
    }

    /// Shows `visit` each free stretch of a segment, under the lock. Returns `false` if that is taken.
    pub fn try_for_each_free(&self, mut visit: impl FnMut(Span)) -> bool {
        let Some(locked) = self.locked.try_lock() else { return false };
        let mut pieces = locked.heap.pieces().filter(|&(_, is_live)| !is_live).peekable();
        while let Some((Block { offset, mut size }, _)) = pieces.next() {
            while let Some((next, _)) = pieces.next_if(|it| it.0.offset == offset.add(size)) {
                size += next.size;
            }
            let start = locked.heap.address(offset);
            start.and_then(|it| Span::new(it.addr().get(), size)).into_iter().for_each(&mut visit);
        }
        true
    }

    /// Gives free segments back to the source, and then lends `work` the source. `bytes` are enough, and
    /// the most.
    pub fn trim<T>(&self, bytes: [usize; 2], work: impl FnOnce(&S) -> T) -> T {
        let heap = &mut self.locked.lock().heap;
        heap.trim_until(bytes);
        work(heap.source())
    }

    /// Lends the heap, under the lock, to grow or inspect it. Stacked blocks count as
    /// allocated there, and blocks must not be allocated or freed through it.
    pub fn with_heap<T>(&self, work: impl FnOnce(&mut Heap<S, B>) -> T) -> T {
        work(&mut self.locked.lock().heap)
    }

    fn open(&self, locked: &mut Locked<S, B>, reader: Reader, class: usize) -> Option<&Stack> {
        (class < CLASSES).then_some(())?;
        let stacks = self.stacks.get_or_acquire(reader, &locked.heap.metadata)?;
        let tag = tag_of(reader);
        stacks.tag.store(tag, Relaxed);
        // Without a tag of its own, it frees under the lock until the heap is shared. No block has the tag 0.
        let bias = if tag == ANYBODY { 1 } else { tag };
        stacks.bias.store(if locked.is_shared { 0 } else { bias }, Relaxed);
        stacks.set_open(true);
        locked.readers = locked.readers.max(reader.0 + 1);
        stacks.by_class.get(class)
    }

    fn empty(&self, locked: &mut Locked<S, B>, stacks: &Stacks, kept: usize) {
        for (class, stack) in stacks.by_class.iter().enumerate() {
            stack.drain(kept / size_of_class(class)).for_each(|it| _ = self.give_back(locked, it));
        }
    }

    fn take(
        &self,
        Locked { heap, taken, peak, .. }: &mut Locked<S, B>,
        size: usize,
        align: usize,
        state: u16,
    ) -> Result<NonZero<usize>, Error> {
        let block = heap.allocate_block(size, align)?;
        let address = heap.address(block.offset).ok_or(Error::Foreign)?.expose_provenance();
        let mark = self.marks.enter(address.get(), &heap.metadata);
        mark.inspect_err(|_| _ = heap.free(block.offset))?.store(state, Relaxed);
        *taken += block.size;
        *peak = (*peak).max(*taken);
        Ok(address)
    }

    /// Returns whether the block was the last in its stretch of memory.
    fn give_back(&self, Locked { heap, taken, .. }: &mut Locked<S, B>, address: usize) -> bool {
        let size = heap.offset_of(address).and_then(|offset| heap.free_block(offset));
        size.inspect(|size| *taken -= size).is_some() && self.marks.leave(address)
    }

    fn holding(&self, heap: &Heap<S, B>, address: usize) -> Result<Span, Error> {
        let offset = heap.offset_of(address).ok_or(Error::Foreign)?;
        let block = heap.block_at(offset).ok_or(Error::NotAllocated)?;
        let start = address - (offset.get() - block.offset.get()) as usize;
        let is_live = self.marks.get(start).is_some_and(|mark| mark.load(Relaxed) != STACKED);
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

impl<S: Source, B: Source, L: Lock> Drop for Concurrent<'_, S, B, L> {
    fn drop(&mut self) {
        let metadata = &self.locked.get_mut().heap.metadata;
        // SAFETY: that is where both got their memory.
        unsafe {
            self.stacks.release(metadata);
            self.marks.release(metadata);
        }
    }
}

impl<S: Source, B: Source, L: Lock> fmt::Debug for Concurrent<'_, S, B, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Concurrent").finish_non_exhaustive()
    }
}
