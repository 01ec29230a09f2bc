//! Slabs of equal blocks for each size class, carved from a coalescing heap.

use core::alloc::Layout;

use bytemuck::Zeroable;

use super::allocator::Allocator;
use super::blocks::Blocks;
use super::classes::{CLASSES, class_for, size_of_class};
use super::extents::Extents;
use super::table::Table;
use super::tlsf::Tlsf;
use super::{Block, Error, Offset};
use crate::Source;
use crate::base::error::{Violation, require};

/// Slabs and large blocks are whole granules, so each granule belongs to at most one slab.
pub(super) const GRANULE: usize = 1024;

/// About 16 KiB of blocks, in whole granules, and no more than a word has bits.
fn blocks_per_slab(size: usize) -> usize {
    let whole = GRANULE >> size.trailing_zeros().min(GRANULE.ilog2());
    (16 * GRANULE / size).max(1).next_multiple_of(whole).min(64)
}

/// Links are indices of slabs, and 0 is none.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
struct Slab {
    /// A bit for each free block. While any is set, the slab is on its class's list.
    free: u64,
    /// `free` when the slab is empty.
    all: u64,
    start: Offset,
    /// 2^32 / `size`, rounded up, which divides exactly below 2^16 blocks' worth of bytes.
    reciprocal: u32,
    size: u32,
    previous: u32,
    /// On its class's list, or among the spare slabs.
    next: u32,
    next_candidate: u32,
    class: u8,
    /// 1 while it is among the candidates.
    is_candidate: u8,
}

impl Slab {
    #[inline]
    fn block(&self, index: u32) -> Block {
        Block { offset: self.start.add((index * self.size) as usize), size: self.size as usize }
    }

    /// The number of the block that holds `offset`, which is in this slab.
    #[inline]
    fn index_of(&self, offset: Offset) -> u32 {
        (((offset.get() - self.start.get()) * u64::from(self.reciprocal)) >> 32) as u32
    }
}

/// The block that a slab gave out last. Scratch buffers are freed and wanted again at once, and
/// then the slab need not hear of either.
#[derive(Clone, Copy)]
struct Latest {
    block: Block,
    class: usize,
    /// Whether it has been freed, which its slab does not know yet.
    is_free: bool,
}

impl Latest {
    const NONE: Self = Self {
        block: Block { offset: Offset::new(u64::MAX), size: 0 },
        class: usize::MAX,
        is_free: true,
    };
}

pub(super) struct Bucket {
    latest: Latest,
    /// Slab 0 is never on a list and has no free block. It takes the writes that are meant for none.
    slabs: Table<Slab>,
    /// For each class, the first slab with a free block. A power of two, to spare a bounds check.
    heads: [u32; CLASSES.next_power_of_two()],
    /// Slabs that have been empty since the last `tidy`, and may still be.
    candidates: u32,
    spare: u32,
    /// Slabs past this one were never used.
    last: u32,
}

impl Bucket {
    pub(super) const fn new() -> Self {
        Self {
            latest: Latest::NONE,
            slabs: Table::EMPTY,
            heads: [0; _],
            candidates: 0,
            spare: 0,
            last: 0,
        }
    }

    #[inline(always)]
    pub(super) fn try_allocate(
        &mut self,
        blocks: &mut Blocks,
        size: usize,
        align: usize,
    ) -> Option<Block> {
        let class =
            class_for(size, align).filter(|_| align.is_power_of_two() && align <= GRANULE)?;
        if self.latest.is_free {
            if self.latest.class == class {
                self.latest.is_free = false;
                return Some(self.latest.block);
            }
            self.settle(blocks);
        }
        let head = &mut self.heads[class % CLASSES.next_power_of_two()];
        let slab = self.slabs.entry(*head as usize).filter(|slab| slab.free != 0)?;
        let block = slab.block(slab.free.trailing_zeros());
        slab.free &= slab.free - 1;
        // No branch: whether the slab is now full is a coin toss. A head's `previous` is never read.
        *head = core::hint::select_unpredictable(slab.free == 0, slab.next, *head);
        self.latest = Latest { block, class, is_free: false };
        Some(block)
    }

    /// Lets the latest block's slab know that it is free, if it is.
    #[inline(never)]
    fn settle(&mut self, blocks: &mut Blocks) {
        if self.latest.is_free {
            let latest = core::mem::replace(&mut self.latest, Latest::NONE);
            self.free_in_place(blocks, latest.block.offset);
        }
    }

    #[inline(always)]
    fn free_in_place(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize> {
        let id =
            *blocks.segments.entry(offset.segment())?.slabs.entry(offset.within() / GRANULE)?;
        if id == 0 {
            return Tlsf.free(blocks, offset);
        }
        let slab = self.slabs.entry(id as usize)?;
        let (index, was_free) = (slab.index_of(offset), slab.free);
        let (block, bit) = (slab.block(index), 1 << (index % 64));
        if block.offset != offset || was_free & bit != 0 {
            return None;
        }
        slab.free |= bit;
        if (slab.free ^ slab.all) | u64::from(slab.is_candidate) == 0 {
            core::hint::cold_path();
            (slab.is_candidate, slab.next_candidate) =
                (1, core::mem::replace(&mut self.candidates, id));
        }
        // A slab that was full goes to the front of its list. No branch, as in `try_allocate`.
        let pick = |if_was_full, otherwise| {
            core::hint::select_unpredictable(was_free == 0, if_was_full, otherwise)
        };
        let head = &mut self.heads[usize::from(slab.class) % CLASSES.next_power_of_two()];
        let displaced = pick(*head, 0);
        (slab.next, *head) = (pick(*head, slab.next), pick(id, *head));
        if let Some(displaced) = self.slabs.entry(displaced as usize) {
            displaced.previous = id;
        }
        Some(block.size)
    }

    /// Returns whether there was room.
    fn add_slab(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        class: usize,
    ) -> Result<bool, Error> {
        self.slabs.reserve(metadata, (self.last as usize + 2).max(16), self.last as usize + 1)?;
        let (size, count) = (size_of_class(class), blocks_per_slab(size_of_class(class)));
        let Some(whole) = self.carve(blocks, metadata, size * count, 1)? else { return Ok(false) };
        let id = if self.spare == 0 { self.last + 1 } else { self.spare };
        if id == self.spare {
            self.spare = self.slabs[id as usize].next;
        }
        self.last = self.last.max(id);

        let (all, reciprocal) =
            (u64::MAX >> (64 - count), (1_u64 << 32).div_ceil(size as u64) as u32);
        let (start, size, class) = (whole.offset, size as u32, class as u8);
        self.slabs[id as usize] = Slab {
            free: all,
            all,
            start,
            reciprocal,
            size,
            previous: 0,
            next: 0,
            next_candidate: 0,
            class,
            is_candidate: 0,
        };
        self.heads[usize::from(class)] = id;
        map(blocks, whole, id);
        Ok(true)
    }

    /// Takes from the heap below, and before giving up lets it have the empty slabs back.
    fn carve(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error> {
        match Tlsf.allocate(blocks, metadata, size, align)? {
            None if self.candidates != 0 => {
                self.tidy(blocks);
                Tlsf.allocate(blocks, metadata, size, align)
            }
            block => Ok(block),
        }
    }

    fn slab_at(&self, blocks: &Blocks, offset: Offset) -> Option<&Slab> {
        let id = *blocks.segments.get(offset.segment())?.slabs.get(offset.within() / GRANULE)?;
        self.slabs.get(id as usize).filter(|_| id != 0)
    }
}

fn map(blocks: &mut Blocks, whole: Block, id: u32) {
    let first = whole.offset.within() / GRANULE;
    blocks.segments[whole.offset.segment()].slabs.as_mut()[first..first + whole.size / GRANULE]
        .fill(id);
}

impl Allocator for Bucket {
    /// The class has no free block, or `try_allocate` refused the request.
    fn allocate(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        size: usize,
        align: usize,
    ) -> Result<Option<Block>, Error> {
        self.settle(blocks);
        if let Some(class) = class_for(size, align).filter(|_| align <= GRANULE)
            && (self.heads[class] != 0 || self.add_slab(blocks, metadata, class)?)
        {
            return Ok(self.try_allocate(blocks, size, align));
        }
        // Where a whole slab does not fit, one block still may.
        self.carve(blocks, metadata, size, align)
    }

    #[inline(always)]
    fn free(&mut self, blocks: &mut Blocks, offset: Offset) -> Option<usize> {
        if offset == self.latest.block.offset {
            return (!core::mem::replace(&mut self.latest.is_free, true))
                .then_some(self.latest.block.size);
        }
        self.free_in_place(blocks, offset)
    }

    fn resize(
        &mut self,
        blocks: &mut Blocks,
        metadata: &dyn Source,
        block: Block,
        size: usize,
    ) -> Option<usize> {
        match self.slab_at(blocks, block.offset) {
            Some(_) => (size <= block.size && (size > block.size / 2 || block.size <= 64))
                .then_some(block.size),
            None => Tlsf.resize(blocks, metadata, block, size),
        }
    }

    fn add_segment(
        &mut self,
        blocks: &mut Blocks,
        source: &dyn Source,
        metadata: &dyn Source,
        layout: Layout,
    ) -> Result<(), Error> {
        blocks.add_segment(source, metadata, layout, true).map(|whole| blocks.vacate(whole))
    }

    fn piece_at(&self, blocks: &Blocks, offset: Offset) -> Option<(Block, bool)> {
        let Some(slab) = self.slab_at(blocks, offset) else { return blocks.piece_at(offset) };
        let index = slab.index_of(offset);
        let is_latest_and_free = self.latest.is_free && self.latest.block == slab.block(index);
        Some((slab.block(index), slab.free >> index & 1 == 0 && !is_latest_and_free))
    }

    fn tidy(&mut self, blocks: &mut Blocks) {
        self.settle(blocks);
        while self.candidates != 0 {
            let id = self.candidates;
            let slab = self.slabs[id as usize];
            (self.candidates, self.slabs[id as usize].is_candidate) = (slab.next_candidate, 0);
            if slab.free == slab.all {
                match &mut self.heads[usize::from(slab.class)] {
                    head if *head == id => *head = slab.next,
                    _ => self.slabs[slab.previous as usize].next = slab.next,
                }
                self.slabs[slab.next as usize].previous = slab.previous;
                self.slabs[id as usize].next = core::mem::replace(&mut self.spare, id);
                let size = Tlsf.free(blocks, slab.start).unwrap_or(0);
                map(blocks, Block { offset: slab.start, size }, 0);
            }
        }
    }

    fn metadata_bytes(&self) -> usize {
        self.slabs.bytes()
    }

    fn release_metadata(&mut self, metadata: &dyn Source) {
        self.slabs.release(metadata);
    }

    fn audit(&self, blocks: &Blocks) -> Result<(), Violation> {
        let mut listed = 0;
        for (class, &head) in self.heads.iter().enumerate() {
            let (mut previous, mut id) = (0, head);
            while let Some(slab) = self.slabs.get(id as usize).filter(|_| id != 0) {
                require(
                    usize::from(slab.class) == class && slab.free != 0,
                    "a listed slab has a free block of its class",
                )?;
                require(previous == 0 || slab.previous == previous, "slabs are linked both ways")?;
                require(
                    slab.free != slab.all || slab.is_candidate == 1,
                    "an empty slab is a candidate",
                )?;
                (previous, id, listed) = (id, slab.next, listed + 1);
            }
        }
        let is_in_use = |slab: &&Slab| {
            self.slab_at(blocks, slab.start).is_some_and(|found| core::ptr::eq(found, *slab))
        };
        let with_room = self.slabs.iter().filter(is_in_use).filter(|slab| slab.free != 0).count();
        require(listed == with_room, "every slab with a free block is listed")?;
        Tlsf.audit(blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slab_of_every_class_finds_the_block_that_holds_each_of_its_bytes() {
        extern crate std;
        let mut memory = std::vec![core::mem::MaybeUninit::uninit(); 4 << 20];
        for size in (0..CLASSES).map(size_of_class) {
            let arena = crate::Arena::new(&mut memory);
            let mut heap =
                crate::heap::Heap::new(crate::heap::Strategy::Bucket, &arena, &arena, 1 << 20);
            assert!((size * blocks_per_slab(size)).is_multiple_of(GRANULE));
            for _ in 0..blocks_per_slab(size) {
                let block = heap.allocate(size, 1).ok().map(|offset| Block { offset, size });
                let holder = |byte| heap.block_at(block?.offset.add(byte));
                assert!(block.is_some() && (0..size).all(|byte| holder(byte) == block), "{size}");
            }
        }
    }
}
