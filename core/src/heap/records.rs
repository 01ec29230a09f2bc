//! The records of free blocks. Each is on the list for its size and on the short chain for its place.
//!
//! Record 0 stands for none. It takes the writes that are meant for none, which saves a branch that
//! would be a coin toss.

use core::hint::select_unpredictable;

use bytemuck::Zeroable;

use super::extents::Extent;
use super::lists::{LIST_WORDS, Lists, list_of};
use super::segment::CELL;
use super::table::Table;
use crate::{OutOfMemory, Source};

/// A free block. Links are indices of records.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Record {
    pub(super) extent: Extent,
    pub(super) previous: u32,
    /// On its list, or among the spare records.
    pub(super) next: u32,
    next_in_cell: u32,
}

pub(super) struct Records {
    pub(super) table: Table<Record>,
    /// Records past this one were never used.
    last: u32,
    spare: u32,
    pub(super) lists: Lists<[u32; LIST_WORDS]>,
}

impl Records {
    pub(super) const EMPTY: Self =
        Self { table: Table::EMPTY, last: 0, spare: 0, lists: Lists([0; _]) };

    #[inline]
    pub(super) fn reserve(&mut self, metadata: &dyn Source, len: usize) -> Result<(), OutOfMemory> {
        self.table.reserve(metadata, len + 1, self.last as usize + 1)
    }

    #[inline(always)]
    pub(super) fn extent(&self, id: u32) -> Extent {
        self.table[id as usize].extent
    }

    /// The record of the block that starts at `start` in the segment of these `chains`, or 0.
    #[inline(always)]
    pub(super) fn find(&self, chains: &[u32], start: u32) -> u32 {
        let mut id = chains[(start / CELL) as usize];
        loop {
            let record = &self.table[id as usize];
            let is_match = record.extent.start == start;
            match select_unpredictable(is_match, 0, record.next_in_cell) {
                0 => return select_unpredictable(is_match, id, 0),
                next => id = next,
            }
        }
    }

    #[inline]
    pub(super) fn list(&self, list: usize) -> impl Iterator<Item = u32> {
        core::iter::successors(Some(self.lists.head(list)), |&id| {
            Some(self.table[id as usize].next).filter(|&id| id != 0)
        })
    }

    /// A record that is on no list or chain.
    #[inline(always)]
    pub(super) fn take_spare(&mut self) -> u32 {
        if self.spare == 0 {
            self.last += 1;
            return self.last;
        }
        let next = self.table[self.spare as usize].next;
        core::mem::replace(&mut self.spare, next)
    }

    #[inline(always)]
    pub(super) fn add_spare(&mut self, id: u32) {
        self.table[id as usize].next = core::mem::replace(&mut self.spare, id);
    }

    /// Makes `id` the record of `extent`, and the first on its list.
    #[inline(always)]
    pub(super) fn enlist(&mut self, id: u32, extent: Extent) {
        let next = self.lists.push(list_of(extent.len), id);
        let record = &mut self.table[id as usize];
        (record.extent, record.previous, record.next) = (extent, 0, next);
        self.table[next as usize].previous = id;
    }

    /// Takes the first record off a list that has one.
    #[inline(always)]
    pub(super) fn pop(&mut self, list: usize) -> (u32, Extent) {
        let id = self.lists.head(list);
        let Record { extent, next, .. } = self.table[id as usize];
        self.table[next as usize].previous = 0;
        self.lists.set_head(list, next);
        (id, extent)
    }

    #[inline(always)]
    pub(super) fn unlist(&mut self, id: u32) -> Extent {
        let Record { extent, previous, next, .. } = self.table[id as usize];
        self.table[next as usize].previous = previous;
        self.table[previous as usize].next = next;
        if previous == 0 {
            self.lists.set_head(list_of(extent.len), next);
        }
        extent
    }

    #[inline(always)]
    pub(super) fn chain(&mut self, chains: &mut [u32], id: u32, start: u32) {
        self.table[id as usize].next_in_cell =
            core::mem::replace(&mut chains[(start / CELL) as usize], id);
    }

    #[inline(always)]
    pub(super) fn unchain(&mut self, chains: &mut [u32], id: u32, start: u32) {
        let next = self.table[id as usize].next_in_cell;
        let mut link = &mut chains[(start / CELL) as usize];
        while *link != id {
            let earlier = *link as usize;
            link = &mut self.table[earlier].next_in_cell;
        }
        *link = next;
    }
}
