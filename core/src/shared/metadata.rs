//! Where blocks start and which are free, in words that can be rolled back.
//!
//! Nothing that is read here is trusted. What makes no sense sets a flag and gives a harmless
//! answer, and the step is then rolled back and fails.

use core::cell::Cell;

use super::layout::{Header, LISTS_AT, Layout, STARTS_AT, TAKEN_AT};
use super::{Attachment, Error};
use crate::base::error::{Violation, require};
use crate::heap::Strategy;
use crate::heap::bitmap::Bitmap;
use crate::heap::buddy::Buddy;
use crate::heap::extents::{Extent, Extents, Rule};
use crate::heap::lists::{Lists, list_of};
use crate::heap::tlsf::Tlsf;
use crate::heap::words::Words;
use crate::sync::{AtomicU32, Relaxed, Release};

/// The metadata, for the holder of the lock. So every load is relaxed.
pub(super) struct HeapMetadata<'h> {
    pub(super) header: &'h Header,
    pub(super) words: &'h [AtomicU32],
    pub(super) layout: &'h Layout,
    pub(super) observer: Option<&'h dyn Attachment>,
    pub(super) is_corrupt: Cell<bool>,
}

/// The logged words from some index on.
pub(super) struct Logged<'b, 'h>(&'b HeapMetadata<'h>, u32);

impl Words for Logged<'_, '_> {
    const BITS: u32 = 32;

    #[inline]
    fn word(&self, index: u32) -> u64 {
        self.0.get(self.1.saturating_add(index)).into()
    }

    #[inline]
    fn set_word(&mut self, index: u32, value: u64) {
        self.0.set(self.1.saturating_add(index), value as u32);
    }
}

macro_rules! by_rule {
    ($metadata:ident, $call:ident($($argument:expr),*)) => {
        match $metadata.layout.strategy {
            Strategy::Buddy => Buddy::$call($($argument),*),
            _ => Tlsf::$call($($argument),*),
        }
    };
}

impl<'h> HeapMetadata<'h> {
    #[inline]
    pub(super) fn store(&self, word: &AtomicU32, value: u32) {
        self.observer.inspect(|observer| observer.before_store());
        // Release: a process that dies has made its stores in the order of the program.
        word.store(value, Release);
    }

    #[inline]
    pub(super) fn sane<T>(&self, value: Option<T>) -> Option<T> {
        if value.is_none() {
            self.is_corrupt.set(true);
        }
        value
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> u32 {
        self.sane(self.words.get(index as usize)).map_or(0, |word| word.load(Relaxed))
    }

    #[inline]
    pub(super) fn set(&self, index: u32, value: u32) {
        let len = self.header.log_len.load(Relaxed);
        let found = self.words.get(index as usize).zip(self.header.log.get(len as usize));
        let Some((word, entry)) = self.sane(found) else { return };
        let old = word.load(Relaxed);
        if old != value {
            self.store(&entry[0], index);
            self.store(&entry[1], old);
            self.store(&self.header.log_len, len + 1);
            self.store(word, value);
        }
    }

    /// Ends a step, with one store. If the step met nonsense, it undoes it instead.
    #[inline]
    pub(super) fn commit(&self) -> Result<(), Error> {
        if self.is_corrupt.get() {
            return self.roll_back().and(Err(Error::Corrupt));
        }
        self.store(&self.header.log_len, 0);
        Ok(())
    }

    /// Undoes an unfinished step. Whoever dies in here leaves a shorter one.
    pub(super) fn roll_back(&self) -> Result<(), Error> {
        let entries = self.header.log.get(..self.header.log_len.load(Relaxed) as usize);
        for (len, [index, old]) in entries.ok_or(Error::Corrupt)?.iter().enumerate().rev() {
            self.store(
                self.words.get(index.load(Relaxed) as usize).ok_or(Error::Corrupt)?,
                old.load(Relaxed),
            );
            self.store(&self.header.log_len, len as u32);
        }
        Ok(())
    }

    fn starts(&self) -> Bitmap<Logged<'_, 'h>> {
        Bitmap { words: Logged(self, STARTS_AT), levels: self.layout.levels }
    }

    fn lists(&self) -> Lists<Logged<'_, 'h>> {
        Lists(Logged(self, LISTS_AT))
    }

    pub(super) fn is_free(&self, start: u32) -> bool {
        self.get(self.layout.free_bits_at + start / 32) >> (start % 32) & 1 == 1
    }

    fn set_free(&self, extent: Extent, is_free: bool) {
        self.sane((self.is_free(extent.start) != is_free).then_some(()));
        let index = self.layout.free_bits_at + extent.start / 32;
        self.set(index, self.get(index) ^ 1 << (extent.start % 32));
    }

    /// The index of a free block's link to the one before it, which that to the next follows. A
    /// link is one more than a start, and 0 is none. No two free blocks start in one pair of granules.
    fn links(&self, link: u32) -> u32 {
        let start = self.sane(link.checked_sub(1).filter(|&start| start < self.layout.granules));
        self.layout.links_at + (start.unwrap_or(0) & !1)
    }

    /// The block of either kind that starts at `start`.
    pub(super) fn extent_at(&self, start: u32) -> Option<Extent> {
        let (starts, last) = (self.starts(), self.layout.granules);
        let end = (start < last && starts.contains(start)).then(|| starts.after(start)).flatten();
        self.sane(end.filter(|&end| start < end && end <= last)).map(|end| Extent {
            segment: 0,
            start,
            len: end - start,
        })
    }

    /// The block of either kind that holds `granule`.
    pub(super) fn extent_holding(&self, granule: u32) -> Option<Extent> {
        let start = if self.starts().contains(granule) {
            Some(granule)
        } else {
            self.starts().before(granule)
        };
        self.extent_at(self.sane(start.filter(|&start| start <= granule))?)
    }

    pub(super) fn extents(&self) -> impl Iterator<Item = Extent> {
        let next =
            |it: &Extent| (it.end() != self.layout.granules).then(|| self.extent_at(it.end()))?;
        core::iter::successors(self.extent_at(0), next)
    }

    fn count(&self, taken: u32, given: u32) {
        self.set(TAKEN_AT, self.get(TAKEN_AT).wrapping_add(taken).wrapping_sub(given));
    }

    /// Makes all of the data free.
    pub(super) fn format(mut self: &Self) -> Result<(), Error> {
        self.starts().insert(0);
        self.starts().insert(self.layout.granules);
        let whole = Extent { segment: 0, start: 0, len: self.layout.granules };
        by_rule!(self, adopt(&mut self, whole));
        self.commit()
    }

    pub(super) fn take(mut self: &Self, len: u32, align: usize) -> Result<Option<Extent>, Error> {
        let extent = by_rule!(self, take(&mut self, len, align));
        extent.inspect(|extent| self.count(extent.len, 0));
        self.commit().map(|()| extent)
    }

    pub(super) fn give_back(mut self: &Self, extent: Extent) -> Result<(), Error> {
        by_rule!(self, give_back(&mut self, extent));
        self.count(0, extent.len);
        self.commit()
    }

    pub(super) fn stretch(mut self: &Self, old: Extent, len: u32) -> Result<Option<Extent>, Error> {
        let new = by_rule!(self, stretch(&mut self, old, len));
        new.inspect(|new| self.count(new.len, old.len));
        self.commit().map(|()| new)
    }

    /// Cuts `run` into blocks of `len`, in one step, since what is left halfway is no buddy.
    pub(super) fn slice(mut self: &Self, mut run: Extent, len: u32) -> Result<(), Error> {
        while run.len > len {
            run = Extents::split(&mut self, run, len)[1];
        }
        self.commit()
    }

    pub(super) fn audit(&self) -> Result<(), Violation> {
        let (mut free, mut taken) = (0_u32, 0);
        for extent in self.extents() {
            if self.is_free(extent.start) {
                require(by_rule!(self, is_settled(&self, extent)), "free blocks are merged")?;
                free += 1;
            } else {
                taken += extent.len;
            }
        }
        for list in self.lists().iter_from(0) {
            let (mut previous, mut link) = (0, self.lists().head(list));
            while link != 0 {
                let is_right = self.free_at(0, link - 1).is_some_and(|it| list_of(it.len) == list);
                require(is_right && free != 0, "a free block is once on the list for its size")?;
                require(self.get(self.links(link)) == previous, "lists are linked both ways")?;
                (previous, link, free) = (link, self.get(self.links(link) + 1), free - 1);
            }
        }
        require(
            free == 0 && taken == self.get(TAKEN_AT),
            "the lists and the total match the blocks",
        )?;
        require(!self.is_corrupt.get(), "blocks tile the data")
    }

    fn claim(&self, extent: Extent) -> Extent {
        let links = self.links(extent.start + 1);
        let (previous, next) = (self.get(links), self.get(links + 1));
        if next != 0 {
            self.set(self.links(next), previous);
        }
        match previous {
            0 => self.lists().set_head(list_of(extent.len), next),
            _ => self.set(self.links(previous) + 1, next),
        }
        self.set_free(extent, false);
        extent
    }
}

impl Extents for &HeapMetadata<'_> {
    fn free_at(&self, _: u32, start: u32) -> Option<Extent> {
        (start < self.layout.granules && self.is_free(start)).then(|| self.extent_at(start))?
    }

    fn start_before(&self, extent: Extent) -> Option<u32> {
        self.starts().before(extent.start)
    }

    fn split(&mut self, extent: Extent, len: u32) -> [Extent; 2] {
        self.starts().insert(extent.start + len);
        extent.cut(len)
    }

    fn join(&mut self, low: Extent, high: Extent) -> Extent {
        self.sane((low.end() == high.start).then_some(()));
        self.starts().remove(high.start);
        Extent { len: high.end().max(low.end()) - low.start, ..low }
    }

    fn vacate(&mut self, extent: Extent) {
        let (list, link) = (list_of(extent.len), extent.start + 1);
        let next = self.lists().head(list);
        self.set(self.links(link), 0);
        self.set(self.links(link) + 1, next);
        if next != 0 {
            self.set(self.links(next), link);
        }
        self.lists().set_head(list, link);
        self.set_free(extent, true);
    }

    fn claim_at(&mut self, _: u32, start: u32, accept: impl Fn(Extent) -> bool) -> Option<Extent> {
        self.free_at(0, start)
            .filter(|&it| accept(it) && !self.is_corrupt.get())
            .map(|it| self.claim(it))
    }

    /// Takes a free block that fits off its list. It looks only at the heads of lists, so it takes
    /// constant time.
    fn claim_fitting(&mut self, len: u32, align: usize) -> Option<(Extent, u32)> {
        let (lists, mask) = (self.lists(), ((align - 1) >> self.layout.shift) as u32);
        let (extent, padding) = lists.iter_from(list_of(len)).find_map(|list| {
            let extent = self.sane(self.free_at(0, lists.head(list).wrapping_sub(1)))?;
            let is_whole = self.layout.strategy != Strategy::Buddy || extent.len.is_power_of_two();
            Some((self.sane(is_whole.then_some(extent))?, extent.padding_for(len, mask)?))
        })?;
        Some((self.claim(extent), padding))
    }
}
