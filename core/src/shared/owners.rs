//! Whose each block is, and what becomes of the blocks of those who have gone.
#![allow(unsafe_code, reason = "looks at a segment without joining it")]

use core::fmt;

use super::layout::Header;
use super::lock::{self, SLOT_BITS};
use super::marks::{Mark, Marks};
use super::metadata::HeapMetadata;
use super::roots::is_root;
use super::{Attachment, Error, Heap, SLOTS};
use crate::heap;
use crate::sync::{Acquire, Relaxed, Release};

/// How many attachments of one slot an owner can tell apart.
const GENERATIONS: u32 = 1 << (24 - SLOT_BITS);

/// Who a block belongs to: one attachment, or the pool. Send it to another process as [bits](Self::to_bits).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner(u32);

impl Owner {
    /// The pool itself, which never goes. It has the roots.
    pub const POOL: Self = Self(0);
    /// It stands for those that went so long ago that their numbers are about to be used again.
    const FORGOTTEN: Self = Self((1 << SLOT_BITS) - 1);

    /// The owner that [`to_bits`](Self::to_bits) gave as `bits`.
    #[inline]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    /// A number for it, which is 0 for the pool.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    pub(super) fn of_token(token: u32) -> Self {
        Self(token % (GENERATIONS << SLOT_BITS))
    }

    fn slot(self) -> u32 {
        (self.0 % (1 << SLOT_BITS)).wrapping_sub(1)
    }

    /// How many attachments its slot has had since, and whether the last is still there, as far as is known.
    fn age(self, header: &Header) -> Option<(u32, bool)> {
        // Acquire: pairs with `lock::enter`.
        let state = header.slots.get(self.slot() as usize)?.load(Acquire);
        Some((
            (state >> 1).wrapping_sub(self.0 >> SLOT_BITS) % GENERATIONS,
            state & lock::ATTACHED != 0,
        ))
    }

    pub(super) fn has_gone(self, header: &Header) -> bool {
        self != Self::POOL && self.age(header) != Some((0, true))
    }

    /// Whether its attachment has to sweep, so that no number is used again while it has blocks.
    pub(super) fn has_to_sweep(self) -> bool {
        (self.0 >> SLOT_BITS).is_multiple_of(GENERATIONS / 8)
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::POOL { f.pad("the pool") } else { self.0.fmt(f) }
    }
}

/// An allocated block of a shared heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Where it starts.
    pub offset: u64,
    /// Its usable size.
    pub size: usize,
    /// Whose it is.
    pub owner: Owner,
    /// Whether that owner has died, or closed its handle.
    pub is_abandoned: bool,
    /// The owner's process id as it saw that itself, until its slot is taken again.
    pub process: Option<u32>,
}

/// Which abandoned blocks a sweep frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freeing {
    None,
    Of(Owner),
    All,
}

/// The allocated blocks. Without the lock, some that change meanwhile may be left out.
fn blocks<'b>(
    metadata: &'b HeapMetadata<'_>,
    marks: &'b Marks<'_>,
) -> impl Iterator<Item = Block> + 'b {
    let (layout, mut next) = (metadata.layout, 0);
    let extents = core::iter::from_fn(move || {
        let start = Some(next).filter(|&it| it < layout.granules)?;
        let extent = metadata.extent_holding(start);
        next = extent.map_or(0, |it| it.end()).max(start + 1);
        Some(extent.filter(|it| it.start == start))
    });
    extents.flatten().filter_map(move |extent| {
        let owner = Some(marks.get(extent.start)).filter(|it| it.is_allocated())?.owner();
        let owner = if is_root(metadata, extent.start) { Owner::POOL } else { owner };
        let is_last = matches!(owner.age(metadata.header), Some((0, _)));
        let process = marks.processes.get(owner.slot() as usize).map(|it| it.load(Relaxed));
        Some(Block {
            offset: layout.offset_at(extent.start),
            size: layout.bytes(extent.len),
            owner,
            is_abandoned: owner.has_gone(metadata.header),
            process: process.filter(|&id| is_last && id != 0),
        })
    })
}

/// Shows `visit` each block of the heap in `memory` without joining it, and returns the bytes in allocated and
/// spare blocks. `is_held` is as for an [`Attachment`].
///
/// # Safety
/// `memory` keeps the promise of an [`Attachment`] during the call.
#[cfg(feature = "unstable")]
pub unsafe fn inspect_pool(
    memory: core::ptr::NonNull<[u8]>,
    is_held: impl Fn(u32) -> bool,
    visit: impl FnMut(Block),
) -> Result<u64, Error> {
    use super::layout::{Layout, TAKEN_AT, header};
    // SAFETY: the caller's promise.
    let header = unsafe { header(memory)? };
    let layout = Layout::read(header, memory.len())?;
    // SAFETY: as above, and the layout is for this memory.
    let (words, marks) = unsafe { layout.arrays(memory) };
    let metadata =
        HeapMetadata { header, words, layout: &layout, observer: None, is_corrupt: false.into() };
    let has_died = |it: &Block| it.owner != Owner::POOL && !is_held(it.owner.slot());
    blocks(&metadata, &marks)
        .map(|it| Block { is_abandoned: it.is_abandoned || has_died(&it), ..it })
        .for_each(visit);
    Ok(layout.bytes(metadata.get(TAKEN_AT)) as u64)
}

impl<A: Attachment> Heap<'_, A> {
    /// The owner of the blocks that this handle allocates. In a segment of version 1, that is the pool.
    #[inline]
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// The granule and the mark of the allocated block at `offset`. It takes no lock.
    #[inline]
    fn marked_at(&self, offset: u64) -> Result<(u32, Mark), Error> {
        let granule = self.granule_of(offset).ok_or(heap::Error::Foreign)?;
        let mark = self.marks.get(granule);
        let is_block = mark.is_allocated() && self.layout.offset_at(granule) == offset;
        Ok(is_block.then_some((granule, mark)).ok_or(heap::Error::NotAllocated)?)
    }

    /// Whose the block at `offset` is.
    pub fn owner_of(&self, offset: u64) -> Result<Owner, Error> {
        self.marked_at(offset).map(|(_, mark)| mark.owner())
    }

    /// Makes the block at `offset` belong `to` another, if it is still `from`'s. It is one store, and any process
    /// may call it. A block that is given to an owner who has gone is abandoned.
    #[inline]
    pub fn transfer(&self, offset: u64, from: Owner, to: Owner) -> Result<(), Error> {
        if to != Owner::POOL
            && !(self.layout.has_owners && to.slot() < SLOTS && Owner::of_token(to.0) == to)
        {
            return Err(Error::Limit(
                "that is no owner in this shared pool; pass what its handle gave",
            ));
        }
        let (granule, mark) = self.marked_at(offset).map_err(|it| match it {
            Error::Heap(heap::Error::NotAllocated) => Error::OtherOwner,
            other => other,
        })?;
        if mark.owner() != from || !self.change_mark(granule, mark, mark.given_to(to)) {
            return Err(Error::OtherOwner);
        }
        if to.has_gone(self.header) {
            self.note_departure();
        }
        Ok(())
    }

    /// Shows `visit` each allocated block, under the lock. O(blocks).
    pub fn for_each_block(&self, visit: impl FnMut(Block)) -> Result<(), Error> {
        self.note_deaths();
        self.locked(|metadata| {
            blocks(metadata, &self.marks).for_each(visit);
            Ok(())
        })
    }

    /// Frees the blocks of `owner` if it has gone, or else those of every owner who has. Returns their size.
    ///
    /// No process may be using one, or about to free one, that it has not [transferred](Self::transfer) to itself.
    pub fn free_abandoned(&self, owner: Option<Owner>) -> Result<usize, Error> {
        self.note_deaths();
        if owner.is_some_and(|it| !it.has_gone(self.header)) {
            return Err(Error::Limit("that owner has not gone; free its blocks one by one"));
        }
        self.locked(|metadata| {
            Ok(self.sweep(metadata, owner.map_or(Freeing::All, Freeing::Of))?.freed)
        })
    }

    /// The size of the blocks whose owners have gone. It is up to date after an allocation has found no room.
    pub fn abandoned_bytes(&self) -> usize {
        // Relaxed: only a figure.
        self.layout.bytes(self.header.abandoned.load(Relaxed).min(self.layout.granules))
    }

    /// Marks the slots of the dead as left. It asks the system about each that is not.
    pub(super) fn note_deaths(&self) {
        for (slot, state) in
            (0..).zip(&self.header.slots).filter(|it| it.0 != self.attachment.slot())
        {
            // Acquire: the slot was held before it had this state. A later holder changes the state.
            let seen = state.load(Acquire);
            if seen & lock::ATTACHED != 0 && !self.attachment.is_held(slot) {
                // Before as well as after, since this process may die too.
                self.note_departure();
                self.attachment.before_store();
                let _ = state.compare_exchange(seen, seen ^ lock::ATTACHED, Release, Relaxed);
                self.note_departure();
            }
        }
    }

    /// Has the next allocation that finds no room sweep again.
    pub(super) fn note_departure(&self) {
        self.attachment.before_store();
        // Release: pairs with the start of a sweep.
        self.header.is_sweep_due.store(1, Release);
    }

    /// What a sweep makes of the allocated block at `granule`: `None` if its owner is there, and otherwise whether
    /// it is now to be freed.
    pub(super) fn judge(
        &self,
        metadata: &HeapMetadata<'_>,
        granule: u32,
        mark: Mark,
        freeing: Freeing,
    ) -> Option<bool> {
        let owner = Some(mark.owner()).filter(|it| it.has_gone(self.header))?;
        if is_root(metadata, granule) {
            // Its owner died while it published or removed the name.
            self.change_mark(granule, mark, mark.given_to(Owner::POOL));
            return None;
        }
        if freeing == Freeing::All || freeing == Freeing::Of(owner) {
            return self.change_mark(granule, mark, Mark::NONE).then_some(true);
        }
        if owner.age(self.header).is_some_and(|(age, _)| age >= GENERATIONS / 2) {
            self.change_mark(granule, mark, mark.given_to(Owner::FORGOTTEN));
        }
        Some(false)
    }

    /// Gives the allocated block at `granule` to `owner`, whoever has it.
    pub(super) fn give(&self, granule: u32, owner: Owner) {
        let marks = core::iter::repeat_with(|| self.marks.get(granule));
        marks
            .take_while(|it| it.is_allocated())
            .any(|it| self.change_mark(granule, it, it.given_to(owner)));
    }
}
