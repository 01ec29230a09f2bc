//! Allocating and freeing: each takes effect with one store to the block's mark.
#![allow(unsafe_code, reason = "copies a block that moves")]

use super::hints::{DEPTH, Hints};
use super::layout::DEPOT_DEPTH;
use super::marks::Mark;
use super::metadata::HeapMetadata;
use super::owners::Freeing;
use super::{Attachment, Error, Heap, Owner};
use crate::heap::classes::{CLASSES, class_for, size_of_class};
use crate::heap::extents::Extent;
use crate::heap::relocate::relocate;
use crate::heap::{self, Strategy};
use crate::readers::Reader;
use crate::sync::{Acquire, Relaxed, SeqCst, compiler_fence};

/// What a sweep has done.
pub(super) struct Swept {
    /// How many blocks it has visited.
    pub(super) blocks: u32,
    /// The size of the abandoned ones that it has freed.
    pub(super) freed: usize,
}

impl<A: Attachment> Heap<'_, A> {
    /// `tlsf` keeps spares only where classes round no more than it does.
    #[inline(always)]
    fn class(&self, size: usize, align: usize) -> Option<usize> {
        let granule = self.layout.granule();
        let size = match self.layout.strategy {
            Strategy::Bucket => size,
            Strategy::Tlsf => Some(size).filter(|&size| size <= 16 * granule)?,
            Strategy::Buddy => size.checked_next_power_of_two()?,
        };
        class_for(size, granule).filter(|_| align.is_power_of_two() && align <= granule)
    }

    #[inline(always)]
    fn granules_of(&self, class: usize) -> u32 {
        (size_of_class(class) >> self.layout.shift) as u32
    }

    /// How many hints a thread keeps.
    fn depth(&self, class: usize) -> usize {
        (self.layout.granules / 128 / self.granules_of(class).max(1)).min(DEPTH as u32) as usize
    }

    #[inline(always)]
    fn set_mark(&self, granule: u32, mark: Mark) {
        self.attachment.before_store();
        self.marks.set(granule, mark);
    }

    #[inline(always)]
    pub(super) fn change_mark(&self, granule: u32, old: Mark, new: Mark) -> bool {
        self.attachment.before_store();
        self.marks.change(granule, old, new)
    }

    #[inline]
    fn take_spare(&self, granule: u32, class: usize) -> Option<u64> {
        // An overwritten mark could claim a block that runs past the end.
        let is_inside = self.layout.granules.saturating_sub(granule) >= self.granules_of(class);
        (is_inside
            && self.change_mark(
                granule,
                Mark::spare(class),
                Mark::allocated(Some(class), self.owner),
            ))
        .then(|| self.layout.offset_at(granule))
    }

    /// The lock-free start of [`allocate`](Self::allocate).
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_allocate(&self, reader: Reader, size: usize, align: usize) -> Option<u64> {
        let class = self.class(size, align)?;
        self.take_spare(self.hints.get(reader)?.get(class)?.pop()?, class)
    }

    /// The lock-free start of [`free`](Self::free). Returns whether it did the job.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_free(&self, reader: Reader, offset: u64) -> bool {
        // The rotation moves an offset that is inside a granule past the end.
        let granule =
            offset.wrapping_sub(self.layout.data_offset as u64).rotate_right(self.layout.shift);
        let Ok(granule) = u32::try_from(granule) else { return false };
        let mark = self.marks.get(granule);
        let hints = self.hints.get(reader).and_then(|it| it.get(mark.class()));
        if !hints.is_some_and(|hints| hints.push(granule)) {
            return false;
        }
        self.set_mark(granule, Mark::spare(mark.class()));
        // Keeps the mark before the load; see `full.rs`.
        compiler_fence(SeqCst);
        !self.forbids_spares() || !self.take_back(granule, mark)
    }

    /// Makes a block that should not have become spare the caller's again, unless another has it.
    #[cold]
    #[inline(never)]
    fn take_back(&self, granule: u32, mark: Mark) -> bool {
        self.change_mark(granule, Mark::spare(mark.class()), mark)
    }

    /// The reader's hints for `class`, unless it is to make and take no spares.
    fn open_hints(&self, reader: Reader, class: usize) -> Option<&Hints> {
        (class < CLASSES && !self.forbids_spares()).then_some(())?;
        let hints = match self.hint_source {
            Some(source) => self.hints.get_or_acquire(reader, source),
            None => self.hints.get(reader),
        };
        let hints = hints?.get(class)?;
        // Relaxed: it is read only when the heap is dropped.
        if self.readers.load(Relaxed) <= reader.0 {
            self.readers.fetch_max(reader.0 + 1, Relaxed);
        }
        hints.open(self.depth(class));
        Some(hints)
    }

    /// The offset of a block of at least `size` bytes, which may be 0.
    pub fn allocate(&self, reader: Reader, size: usize, align: usize) -> Result<u64, Error> {
        let attempt = || self.allocate_once(reader, size, align);
        // Asking who has died is slow, and so is done only now, and with no lock. Another may have swept since.
        let may_improve = |outcome: &Result<u64, Error>| {
            matches!(outcome, Err(Error::Heap(heap::Error::OutOfMemory { .. })))
                && (self.note_deaths(), self.is_sweep_due() || self.layout.frees_abandoned).1
        };
        let outcome = attempt();
        if may_improve(&outcome) { attempt() } else { outcome }
    }

    fn allocate_once(&self, reader: Reader, size: usize, align: usize) -> Result<u64, Error> {
        let len = self.checked_len(size, align)?;
        if self.is_surely_full(len) {
            return Err(heap::Error::OutOfMemory { size: self.layout.bytes(len) }.into());
        }
        let Some(class) = self.class(size.max(1), align) else {
            return self.locked(|metadata| self.take_marked(metadata, len, align, None));
        };
        let hints = self.open_hints(reader, class);
        let spare = || {
            core::iter::from_fn(|| hints?.pop()).find_map(|granule| self.take_spare(granule, class))
        };
        if let Some(offset) = spare() {
            return Ok(offset);
        }
        self.locked(|metadata| {
            if let Some(hints) = hints.filter(|_| !self.forbids_spares()) {
                self.withdraw(metadata, class, hints);
                if let Some(offset) = spare() {
                    return Ok(offset);
                }
                self.carve_spares(metadata, class, hints)?;
            }
            spare().map_or_else(
                || self.take_marked(metadata, self.granules_of(class), 1, Some(class)),
                Ok,
            )
        })
    }

    fn checked_len(&self, size: usize, align: usize) -> Result<u32, Error> {
        if !align.is_power_of_two() {
            return Err(heap::Error::Alignment { align }.into());
        }
        if align > self.layout.align {
            return Err(Error::Alignment(self.layout.align));
        }
        match u32::try_from(size.max(1).div_ceil(self.layout.granule())) {
            Ok(len) if len <= self.layout.granules => Ok(len),
            _ if size > isize::MAX as usize / 2 => Err(heap::Error::TooLarge { size }.into()),
            _ => Err(heap::Error::OutOfMemory { size }.into()),
        }
    }

    fn take_marked(
        &self,
        metadata: &HeapMetadata<'_>,
        len: u32,
        align: usize,
        class: Option<usize>,
    ) -> Result<u64, Error> {
        self.count_call();
        let extent = match metadata.take(len, align)? {
            None => self.sweep_for_room(metadata).and_then(|()| metadata.take(len, align))?,
            extent => extent,
        };
        let extent = extent.ok_or(heap::Error::OutOfMemory { size: self.layout.bytes(len) })?;
        self.set_mark(extent.start, Mark::allocated(class, self.owner));
        Ok(self.layout.offset_at(extent.start))
    }

    /// Cuts a run of spare blocks, if there is room for one.
    fn carve_spares(
        &self,
        metadata: &HeapMetadata<'_>,
        class: usize,
        hints: &Hints,
    ) -> Result<(), Error> {
        let (len, Some(shift)) = (self.granules_of(class), (self.depth(class) / 2).checked_ilog2())
        else {
            return Ok(());
        };
        let Some(run) = metadata.take(len << shift, 1)? else { return Ok(()) };
        metadata.slice(run, len)?;
        for start in (run.start..run.end()).step_by(len as usize).rev() {
            self.set_mark(start, Mark::spare(class));
            hints.push(start);
        }
        Ok(())
    }

    /// Frees the block at `offset`, whichever process allocated it.
    pub fn free(&self, reader: Reader, offset: u64) -> Result<(), Error> {
        let class = self.granule_of(offset).map_or(Mark::NONE, |it| self.marks.get(it)).class();
        let hints = self.open_hints(reader, class);
        if hints.is_some() && self.try_free(reader, offset) {
            return Ok(());
        }
        self.locked(|metadata| {
            if !self.count_call()
                && let Some(hints) = hints
            {
                self.unload(metadata, class, hints, self.depth(class).div_ceil(2))?;
                if self.try_free(reader, offset) {
                    return Ok(());
                }
            }
            let extent = self.allocated_at(metadata, offset)?;
            self.set_mark(extent.start, Mark::NONE);
            metadata.give_back(extent)
        })
    }

    /// Moves hints from the class's depot to a thread. Depots need no repair, being only hints.
    fn withdraw(&self, metadata: &HeapMetadata<'_>, class: usize, hints: &Hints) {
        let depot = &self.header.depots[class];
        // Relaxed: the lock is held.
        let len = (depot.len.load(Relaxed) as usize).min(DEPOT_DEPTH);
        let left = len.saturating_sub(self.depth(class).div_ceil(2));
        depot.granules[left..len].iter().for_each(|granule| _ = hints.push(granule.load(Relaxed)));
        metadata.store(&depot.len, left as u32);
    }

    /// Moves up to `count` of a thread's hints to the depot, and frees the blocks of the others.
    fn unload(
        &self,
        metadata: &HeapMetadata<'_>,
        class: usize,
        hints: &Hints,
        count: usize,
    ) -> Result<(), Error> {
        let depot = &self.header.depots[class];
        let room = if self.layout.strategy == Strategy::Bucket { 2 * self.depth(class) } else { 0 };
        // Relaxed: the lock is held.
        let mut len = depot.len.load(Relaxed);
        for granule in core::iter::from_fn(|| hints.pop()).take(count) {
            if let Some(place) = depot.granules.get(len as usize).filter(|_| (len as usize) < room)
            {
                metadata.store(place, granule);
                len += 1;
            } else if self.change_mark(granule, Mark::spare(class), Mark::NONE) {
                metadata.give_back(metadata.extent_at(granule).ok_or(Error::Corrupt)?)?;
            }
        }
        metadata.store(&depot.len, len);
        Ok(())
    }

    /// Passes the reader's spare blocks on, as when its thread ends.
    pub fn drain(&self, reader: Reader) -> Result<(), Error> {
        self.hints.get(reader).map_or(Ok(()), |hints| self.drain_hints(hints))
    }

    pub(super) fn drain_hints(&self, hints: &[Hints; CLASSES]) -> Result<(), Error> {
        // The number's next thread starts on the slow path, where its exit is provided for.
        hints.iter().for_each(|it| it.open(0));
        self.locked(|metadata| {
            hints
                .iter()
                .enumerate()
                .try_for_each(|(class, it)| self.unload(metadata, class, it, DEPTH))
        })
    }

    /// Frees every spare block, whoever has a hint at it, and every block that a dead process had taken but not
    /// marked. It counts the abandoned blocks that it is not `freeing`.
    pub(super) fn sweep(
        &self,
        metadata: &HeapMetadata<'_>,
        freeing: Freeing,
    ) -> Result<Swept, Error> {
        self.attachment.before_store();
        // Acquire: it sees each departure whose notice it takes. If it dies, the next holder of the lock sweeps.
        self.header.is_sweep_due.swap(0, Acquire);
        let (mut granule, mut abandoned, mut swept) = (0, 0, Swept { blocks: 0, freed: 0 });
        while granule < self.layout.granules {
            // Merging may have moved the start of the block that is here.
            let extent =
                metadata.sane(metadata.extent_holding(granule).filter(|it| it.end() > granule));
            let extent = extent.ok_or(Error::Corrupt)?;
            let mark = self.marks.get(extent.start);
            let is_unowned = match mark
                .is_allocated()
                .then(|| self.judge(metadata, extent.start, mark, freeing))
            {
                None => mark == Mark::NONE || self.change_mark(extent.start, mark, Mark::NONE),
                Some(Some(true)) => {
                    (swept.freed = self.layout.bytes(extent.len).saturating_add(swept.freed), true)
                        .1
                }
                Some(Some(false)) => (abandoned = extent.len.saturating_add(abandoned), false).1,
                Some(None) => false,
            };
            if is_unowned && !metadata.is_free(extent.start) {
                metadata.give_back(extent)?;
            }
            (granule, swept.blocks) = (extent.end(), swept.blocks + 1);
        }
        metadata.store(&self.header.abandoned, abandoned);
        Ok(swept)
    }

    pub(super) fn allocated_at(
        &self,
        metadata: &HeapMetadata<'_>,
        offset: u64,
    ) -> Result<Extent, Error> {
        let granule = self.granule_of(offset).ok_or(heap::Error::Foreign)?;
        let extent = metadata.extent_holding(granule).ok_or(Error::Corrupt)?;
        match offset - self.layout.offset_at(extent.start) {
            _ if !self.marks.get(extent.start).is_allocated() => {
                Err(heap::Error::NotAllocated.into())
            }
            0 => Ok(extent),
            into => Err(heap::Error::Interior { into: into as usize }.into()),
        }
    }

    /// The size of the block at `offset`, all of which its owner may use.
    pub fn usable_size(&self, offset: u64) -> Result<usize, Error> {
        self.locked(|metadata| Ok(self.layout.bytes(self.allocated_at(metadata, offset)?.len)))
    }

    /// Changes a block's size, in place if it can, and otherwise moves it with its contents.
    ///
    /// # Safety
    /// Meanwhile nothing else uses the block, and nothing frees a block that is not its own.
    pub unsafe fn reallocate(
        &self,
        reader: Reader,
        offset: u64,
        size: usize,
        align: usize,
    ) -> Result<u64, Error> {
        let len = self.checked_len(size, align)?;
        let must_move = self.locked(|metadata| {
            let extent = self.allocated_at(metadata, offset)?;
            if offset.is_multiple_of(align as u64) {
                if len == extent.len {
                    return Ok(None);
                }
                // First, so that the mark never claims a size that the block does not have.
                self.set_mark(
                    extent.start,
                    Mark::allocated(None, self.marks.get(extent.start).owner()),
                );
                if metadata.stretch(extent, len)?.is_some() {
                    return Ok(None);
                }
            }
            // Otherwise the allocation could sweep it away.
            let owner = self.marks.get(extent.start).owner();
            if owner != Owner::POOL {
                self.give(extent.start, self.owner);
            }
            Ok(Some((self.layout.bytes(extent.len), owner)))
        })?;
        let Some((old_size, owner)) = must_move else { return Ok(offset) };
        let len = old_size.min(size);
        let located =
            |offset| self.address(offset, len).map(|it| (offset, it)).ok_or(Error::Corrupt);
        let outcome = self.allocate(reader, size, align).and_then(|new| {
            // SAFETY: both ranges are in the data, and the caller's promise makes them its own.
            unsafe { relocate(located(offset)?, located(new)?, len, |it| self.free(reader, it)) }
        });
        // Last, so that a death leaves no copy to the pool. The block of an owner who has gone stays the caller's.
        if !owner.has_gone(self.header) {
            let _ = self.transfer(outcome.unwrap_or(offset), self.owner, owner);
        }
        outcome
    }

    /// Whether each mark fits the block that it is on.
    pub(super) fn marks_fit(&self, metadata: &HeapMetadata<'_>) -> bool {
        metadata.extents().all(|extent| {
            let fits = match self.marks.get(extent.start).taken() {
                mark if metadata.is_free(extent.start) => mark == Mark::NONE,
                mark => {
                    mark.is_unclassed()
                        || mark.class() < CLASSES && self.granules_of(mark.class()) == extent.len
                }
            };
            fits && (extent.start + 1..extent.end())
                .all(|inside| self.marks.get(inside) == Mark::NONE)
        })
    }
}
