//! Where each block starts and which are free, recorded outside the blocks.
//!
//! An allocated block costs one bit. A free one has a record, which is on the list for its size
//! and on the short chain for its place.

use core::alloc::Layout;
use core::ptr::NonNull;

use bytemuck::Zeroable;

use super::extents::{Extent, Extents};
use super::lists::{LIST_WORDS, Lists, list_of};
use super::segment::{CELL, Segment};
use super::table::Table;
use super::{Block, Error, Offset, SEGMENT_ALIGN, Statistics};
use crate::base::error::{Violation, require};
use crate::tree::{IntervalTree, Node};
use crate::{Source, Span};

/// A free block. Links are indices of records, and 0 is none.
#[derive(Clone, Copy, Zeroable)]
struct Record {
    extent: Extent,
    previous: u32,
    /// On its list, or among the spare records.
    next: u32,
    next_in_cell: u32,
}

pub(super) struct Blocks {
    pub(super) segments: Table<Segment>,
    /// Every segment below this one is in use.
    first_gap: usize,
    /// A granule is 2 to the power of this many bytes.
    shift: u32,
    records: Table<Record>,
    /// Records past this one were never used.
    last_record: u32,
    spare_record: u32,
    /// Blocks of both kinds. Any may become free, so there is room for a record of each.
    count: usize,
    lists: Lists<[u32; LIST_WORDS]>,
    by_address: IntervalTree<Table<Node>>,
}

/// The most blocks that one call can add: a buddy's splits, or the pieces of its new segment.
const MOST_SPLITS: usize = 33;

impl Blocks {
    pub(super) const fn new(granule: usize) -> Self {
        Self {
            segments: Table::EMPTY,
            first_gap: 0,
            shift: granule.ilog2(),
            records: Table::EMPTY,
            last_record: 0,
            spare_record: 0,
            count: 0,
            lists: Lists([0; _]),
            by_address: IntervalTree::new(Table::EMPTY),
        }
    }

    /// Rounds up. `bytes` fits a segment.
    #[inline]
    pub(super) fn granules(&self, bytes: usize) -> u32 {
        bytes.div_ceil(1 << self.shift) as u32
    }

    #[inline]
    pub(super) fn block(&self, extent: Extent) -> Block {
        let offset = Offset::at(extent.segment, (extent.start as usize) << self.shift);
        Block { offset, size: (extent.len as usize) << self.shift }
    }

    /// Call it before splitting. Then nothing that follows, and no later free, needs memory.
    #[inline]
    pub(super) fn reserve(&mut self, metadata: &dyn Source) -> Result<(), Error> {
        Ok(self.records.reserve(
            metadata,
            self.count + MOST_SPLITS + 1,
            self.last_record as usize + 1,
        )?)
    }

    /// Adds a segment as one allocated block, which the caller then frees in its own way.
    pub(super) fn add_segment(
        &mut self,
        source: &dyn Source,
        metadata: &dyn Source,
        layout: Layout,
        has_slabs: bool,
    ) -> Result<Extent, Error> {
        if layout.size() >> self.shift == 0 {
            return Err(Error::OutOfMemory { size: layout.size() });
        }
        self.reserve(metadata)?;
        let used = self.segments.len();
        let index = (self.first_gap..used).find(|&it| self.segments[it].size == 0).unwrap_or(used);
        self.first_gap = index;
        self.segments.reserve(metadata, (index + 1).max(4), used)?;
        self.by_address.nodes_mut().reserve(metadata, self.segments.len(), used)?;
        let mut segment = Segment::acquire(source, metadata, layout, 1 << self.shift, has_slabs)?;
        segment.span().and_then(|span| self.by_address.insert(index as u32, span).ok());
        let len = self.granules(segment.usable);
        (segment.taken, self.count) = (1, self.count + 1);
        self.segments[index] = segment;
        Ok(Extent { segment: index as u32, start: 0, len })
    }

    /// Stops once `enough` bytes have gone. It starts at the last, since later segments tend to be larger.
    pub(super) fn release_free_segments(
        &mut self,
        source: &dyn Source,
        metadata: &dyn Source,
        enough: usize,
    ) -> usize {
        let mut released = 0;
        for index in (0..self.segments.len() as u32).rev() {
            if released < enough
                && self.segment(index).taken == 0
                && self.by_address.remove(index).is_some()
            {
                let mut start = 0;
                while let Some(extent) = self.claim_at(index, start, |_| true) {
                    (start, self.count) = (extent.end(), self.count - 1);
                }
                released += self.segment(index).size;
                self.first_gap = self.first_gap.min(index as usize);
                self.segments[index as usize].release(source, metadata);
            }
        }
        released
    }

    pub(super) fn release_everything(&mut self, source: &dyn Source, metadata: &dyn Source) {
        self.segments.iter_mut().for_each(|segment| segment.release(source, metadata));
        self.segments.release(metadata);
        self.records.release(metadata);
        self.by_address.nodes_mut().release(metadata);
    }

    #[inline]
    fn segment(&self, index: u32) -> &Segment {
        &self.segments[index as usize]
    }

    /// The record of the free block that starts at `start`, which may be the segment's end.
    #[inline]
    fn record_at(&self, segment: u32, start: u32) -> Option<u32> {
        let mut id = self.segment(segment).chains[(start / CELL) as usize];
        while id != 0 {
            let record = &self.records[id as usize];
            if record.extent.start == start {
                return Some(id);
            }
            id = record.next_in_cell;
        }
        None
    }

    /// The allocated block that starts exactly at `offset`.
    #[inline]
    pub(super) fn taken_at(&self, offset: Offset) -> Option<Extent> {
        let (extent, is_taken) = self.extent_at(offset)?;
        (is_taken && self.block(extent).offset == offset).then_some(extent)
    }

    #[inline]
    fn extent_at(&self, offset: Offset) -> Option<(Extent, bool)> {
        let starts =
            &self.segments.get(offset.segment()).filter(|it| offset.within() < it.usable)?.starts;
        let (segment, granule) = (offset.segment() as u32, (offset.within() >> self.shift) as u32);
        let start = if starts.contains(granule) { granule } else { starts.before(granule)? };
        Some((
            Extent { segment, start, len: starts.after(start)? - start },
            self.record_at(segment, start).is_none(),
        ))
    }

    pub(super) fn piece_at(&self, offset: Offset) -> Option<(Block, bool)> {
        self.extent_at(offset).map(|(extent, is_taken)| (self.block(extent), is_taken))
    }

    /// Marks a free block allocated.
    #[inline]
    fn claim(&mut self, id: u32) -> Extent {
        let Record { extent, previous, next, next_in_cell } = self.records[id as usize];
        self.records[next as usize].previous = previous;
        match previous {
            0 => self.lists.set_head(list_of(extent.len), next),
            _ => self.records[previous as usize].next = next,
        }
        self.records[id as usize].next = core::mem::replace(&mut self.spare_record, id);

        let segment = &mut self.segments[extent.segment as usize];
        segment.taken += 1;
        let mut link = &mut segment.chains[(extent.start / CELL) as usize];
        while *link != id {
            let earlier = *link as usize;
            link = &mut self.records[earlier].next_in_cell;
        }
        *link = next_in_cell;
        extent
    }

    #[inline]
    fn list(&self, list: usize) -> impl Iterator<Item = u32> {
        core::iter::successors(Some(self.lists.head(list)), |&id| {
            Some(self.records[id as usize].next).filter(|&id| id != 0)
        })
    }

    pub(super) fn free_extents(&self) -> impl Iterator<Item = Extent> {
        self.lists
            .iter_from(0)
            .flat_map(|list| self.list(list))
            .map(|id| self.records[id as usize].extent)
    }

    pub(super) fn segment_starts(&self) -> impl Iterator<Item = Offset> {
        (0..self.segments.len() as u32).map(|index| Offset::at(index, 0))
    }

    pub(super) fn is_aligned(&self, offset: Offset, align: usize) -> bool {
        offset.within() & align.wrapping_sub(1) == 0
            && align <= self.segments[offset.segment()].align
    }

    #[inline]
    pub(super) fn address(&self, offset: Offset) -> Option<NonNull<u8>> {
        self.segments.get(offset.segment())?.address(offset.within(), 0)
    }

    pub(super) fn offset_of(&self, address: usize) -> Option<Offset> {
        let (index, span) = self.by_address.covering(Span::new(address, 1)?).next()?;
        Some(Offset::at(index, address - span.start()))
    }

    pub(super) fn statistics(&self) -> Statistics {
        let segments = || self.segments.iter().filter(|segment| segment.size != 0);
        let tables =
            self.records.bytes() + self.segments.bytes() + self.segments.len() * size_of::<Node>();
        Statistics {
            segments: segments().count(),
            segment_bytes: segments().map(|segment| segment.size).sum(),
            book_bytes: tables + segments().map(Segment::metadata_bytes).sum::<usize>(),
            ..Statistics::default()
        }
    }

    pub(super) fn audit(&self) -> Result<(), Violation> {
        for list in self.lists.iter_from(0) {
            let mut previous = 0;
            for id in self.list(list) {
                let record = self.records[id as usize];
                require(
                    id != 0 && record.previous == core::mem::replace(&mut previous, id),
                    "lists are linked both ways",
                )?;
                require(
                    list_of(record.extent.len) == list,
                    "a free block is on the list for its size",
                )?;
                let found = self.extent_at(self.block(record.extent).offset);
                require(
                    found == Some((record.extent, false)),
                    "a record matches the block at its place",
                )?;
            }
        }
        let mut blocks = 0;
        for (start, segment) in self.segment_starts().zip(self.segments.iter()) {
            let next = |(block, _): &(Block, bool)| self.piece_at(block.offset.add(block.size));
            let pieces = core::iter::successors(self.piece_at(start), next);
            let taken = pieces.inspect(|_| blocks += 1).filter(|&(_, is_taken)| is_taken).count();
            require(taken == segment.taken, "a segment counts its allocated blocks")?;
        }
        let taken: usize = self.segments.iter().map(|segment| segment.taken).sum();
        require(
            blocks == self.count && blocks == taken + self.free_extents().count(),
            "every free block is on a list",
        )
    }
}

impl Extents for Blocks {
    #[inline]
    fn free_at(&self, segment: u32, start: u32) -> Option<Extent> {
        self.record_at(segment, start).map(|id| self.records[id as usize].extent)
    }

    #[inline]
    fn start_before(&self, extent: Extent) -> Option<u32> {
        self.segment(extent.segment).starts.before(extent.start)
    }

    #[inline]
    fn split(&mut self, extent: Extent, len: u32) -> [Extent; 2] {
        let segment = &mut self.segments[extent.segment as usize];
        segment.starts.insert(extent.start + len);
        (segment.taken, self.count) = (segment.taken + 1, self.count + 1);
        extent.cut(len)
    }

    #[inline]
    fn join(&mut self, low: Extent, high: Extent) -> Extent {
        let segment = &mut self.segments[low.segment as usize];
        segment.starts.remove(high.start);
        (segment.taken, self.count) = (segment.taken - 1, self.count - 1);
        Extent { len: low.len + high.len, ..low }
    }

    #[inline]
    fn vacate(&mut self, extent: Extent) {
        let id = match self.spare_record {
            0 => self.last_record + 1,
            spare => spare,
        };
        if id == self.spare_record {
            self.spare_record = self.records[id as usize].next;
        }
        self.last_record = self.last_record.max(id);

        let (list, segment) = (list_of(extent.len), &mut self.segments[extent.segment as usize]);
        segment.taken -= 1;
        let next_in_cell =
            core::mem::replace(&mut segment.chains[(extent.start / CELL) as usize], id);
        let next = self.lists.head(list);
        self.records[id as usize] = Record { extent, previous: 0, next, next_in_cell };
        // Record 0 takes the writes that are meant for none.
        self.records[next as usize].previous = id;
        self.lists.set_head(list, id);
    }

    #[inline]
    fn claim_at(
        &mut self,
        segment: u32,
        start: u32,
        accept: impl Fn(Extent) -> bool,
    ) -> Option<Extent> {
        let id = self
            .record_at(segment, start)
            .filter(|&id| accept(self.records[id as usize].extent))?;
        Some(self.claim(id))
    }

    /// Takes a free block that fits off its list. It looks only at the heads of lists, smallest
    /// first. Without padding the second fits, and with it one of a fixed number does. Only an
    /// alignment that some segments lack needs more.
    #[inline]
    fn claim_fitting(&mut self, len: u32, align: usize) -> Option<(Extent, u32)> {
        let padding_in = |id: u32| {
            let extent = self.records[id as usize].extent;
            let mask = u32::try_from((align - 1) >> self.shift).unwrap_or(u32::MAX);
            let padding = extent.padding_for(len, mask)?;
            (align <= SEGMENT_ALIGN || align <= self.segment(extent.segment).align)
                .then_some((id, padding))
        };
        let depth = if align <= SEGMENT_ALIGN { 1 } else { usize::MAX };
        let mut lists = self.lists.iter_from(list_of(len));
        let (id, padding) =
            lists.find_map(|list| self.list(list).take(depth).find_map(padding_in))?;
        drop(lists);
        Some((self.claim(id), padding))
    }
}
