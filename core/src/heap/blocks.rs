//! Where each block starts and which are free, recorded outside the blocks.
//!
//! An allocated block costs one bit. A free one has a record.

use core::alloc::Layout;
use core::ptr::NonNull;

use super::extents::{Extent, Extents};
use super::lists::list_of;
use super::records::Records;
use super::segment::{MAX_SEGMENTS, MAX_SHIFT, Segment, can_hold};
use super::table::Table;
use super::{Block, Error, MIN_ALIGN, Offset, SEGMENT_ALIGN, Statistics};
use crate::base::error::{Violation, require};
use crate::tree::{IntervalTree, Node};
use crate::{Source, Span};

pub(super) struct Blocks {
    pub(super) segments: Table<Segment>,
    /// Every segment below this one is in use.
    first_gap: usize,
    /// A granule is 2 to the power of this many bytes.
    shift: u32,
    records: Records,
    /// Blocks of both kinds. Any may become free, so there is room for a record of each.
    count: usize,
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
            records: Records::EMPTY,
            count: 0,
            by_address: IntervalTree::new(Table::EMPTY),
        }
    }

    #[inline]
    pub(super) fn can_hold(&self, size: usize) -> bool {
        can_hold(size, self.shift)
    }

    /// Whether its granules are the smallest, which the single passes are written for.
    #[inline]
    pub(super) fn is_fine(&self) -> bool {
        self.shift == MIN_ALIGN.ilog2()
    }

    /// Makes the granules large enough for a segment of `size`, if it has never had a segment.
    pub(super) fn coarsen_for(&mut self, size: usize) {
        let shift = (self.shift..=MAX_SHIFT).find(|&shift| can_hold(size, shift));
        self.shift = shift.filter(|_| self.segments.is_empty()).unwrap_or(self.shift);
    }

    /// Rounds up. `bytes` fits a segment.
    #[inline]
    pub(super) fn granules(&self, bytes: usize) -> u32 {
        ((bytes + (1 << self.shift) - 1) >> self.shift) as u32
    }

    #[inline]
    pub(super) fn block(&self, extent: Extent) -> Block {
        let offset = Offset::at(extent.segment, (extent.start as usize) << self.shift);
        Block { offset, size: (extent.len as usize) << self.shift }
    }

    /// Call it before splitting. Then nothing that follows, and no later free, needs memory.
    #[inline]
    pub(super) fn reserve(&mut self, metadata: &dyn Source) -> Result<(), Error> {
        Ok(self.records.reserve(metadata, self.count + MOST_SPLITS)?)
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
        if index >= MAX_SEGMENTS {
            return Err(Error::OutOfMemory { size: layout.size() });
        }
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
        [enough, most]: [usize; 2],
    ) -> usize {
        let mut released = 0;
        for index in (0..self.segments.len() as u32).rev() {
            if released < enough
                && self.segment(index).taken == 0
                && self.segment(index).size <= most - released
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
        self.records.table.release(metadata);
        self.by_address.nodes_mut().release(metadata);
    }

    #[inline]
    fn segment(&self, index: u32) -> &Segment {
        &self.segments[index as usize]
    }

    /// The record of the free block that starts at `start`, which may be the segment's end.
    #[inline]
    fn record_at(&self, segment: u32, start: u32) -> Option<u32> {
        Some(self.records.find(&self.segment(segment).chains, start)).filter(|&id| id != 0)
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
        let extent = self.records.unlist(id);
        let segment = &mut self.segments[extent.segment as usize];
        segment.taken += 1;
        self.records.unchain(&mut segment.chains, id, extent.start);
        self.records.add_spare(id);
        extent
    }

    /// Does `Tlsf::take` in one pass, for an alignment that every block has. It leaves odd sizes and
    /// growing the metadata to the general way.
    #[inline(never)]
    pub(super) fn try_carve(&mut self, size: usize) -> Option<Block> {
        if size == 0
            || !can_hold(size, MIN_ALIGN.ilog2())
            || self.count + MOST_SPLITS >= self.records.table.len()
        {
            return None;
        }
        let len = size.div_ceil(MIN_ALIGN) as u32;
        let (records, own) = (&mut self.records, list_of(len));
        let is_short = records.extent(records.lists.head(own)).len < len;
        let (id, extent) = records.pop(records.lists.first_from(own + usize::from(is_short))?);
        let [block, rest] = extent.cut(len);
        let segment = &mut self.segments[block.segment as usize];
        let chains = &mut *segment.chains;
        segment.taken += 1;
        records.unchain(chains, id, block.start);
        if rest.len == 0 {
            records.add_spare(id);
        } else {
            records.chain(chains, id, rest.start);
            records.enlist(id, rest);
            segment.starts.insert(rest.start);
            self.count += 1;
        }
        let offset = Offset::at(block.segment, block.start as usize * MIN_ALIGN);
        Some(Block { offset, size: len as usize * MIN_ALIGN })
    }

    /// Does `taken_at` and `Tlsf::give_back` in one pass, and returns the block's size.
    #[inline(never)]
    pub(super) fn free_and_merge(&mut self, offset: Offset) -> Option<usize> {
        let (within, records) = (offset.within(), &mut self.records);
        let segment = self.segments.entry(offset.segment()).filter(|it| within < it.usable)?;
        let (chains, starts) = (&mut *segment.chains, &mut segment.starts);
        let start = (within / MIN_ALIGN) as u32;
        if within % MIN_ALIGN != 0 || !starts.contains(start) {
            return None;
        }
        let (earlier, end) = starts.around(start)?;
        let before = records.find(chains, earlier);
        let after = records.find(chains, end);
        if records.find(chains, start) != 0 {
            return None;
        }

        let mut merged = Extent { segment: offset.segment() as u32, start, len: end - start };
        if after != 0 {
            merged.len += records.unlist(after).len;
            records.unchain(chains, after, end);
            records.add_spare(after);
            starts.remove(end);
            self.count -= 1;
        }
        let id = if before == 0 {
            let id = records.take_spare();
            records.chain(chains, id, start);
            id
        } else {
            let before_extent = records.unlist(before);
            merged = Extent { len: before_extent.len + merged.len, ..before_extent };
            starts.remove(start);
            self.count -= 1;
            before
        };
        records.enlist(id, merged);
        segment.taken -= 1;
        Some((end - start) as usize * MIN_ALIGN)
    }

    pub(super) fn free_extents(&self) -> impl Iterator<Item = Extent> {
        self.records
            .lists
            .iter_from(0)
            .flat_map(|list| self.records.list(list))
            .map(|id| self.records.extent(id))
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
        let tables = self.records.table.bytes()
            + self.segments.bytes()
            + self.segments.len() * size_of::<Node>();
        Statistics {
            segments: segments().count(),
            segment_bytes: segments().map(|segment| segment.size).sum(),
            book_bytes: tables + segments().map(Segment::metadata_bytes).sum::<usize>(),
            ..Statistics::default()
        }
    }

    pub(super) fn audit(&self) -> Result<(), Violation> {
        for list in self.records.lists.iter_from(0) {
            let mut previous = 0;
            for id in self.records.list(list) {
                let record = self.records.table[id as usize];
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
        self.record_at(segment, start).map(|id| self.records.extent(id))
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
        let (id, segment) =
            (self.records.take_spare(), &mut self.segments[extent.segment as usize]);
        segment.taken -= 1;
        self.records.chain(&mut segment.chains, id, extent.start);
        self.records.enlist(id, extent);
    }

    #[inline]
    fn claim_at(
        &mut self,
        segment: u32,
        start: u32,
        accept: impl Fn(Extent) -> bool,
    ) -> Option<Extent> {
        let id = self.record_at(segment, start).filter(|&id| accept(self.records.extent(id)))?;
        Some(self.claim(id))
    }

    /// Takes a free block that fits off its list. It looks only at the heads of lists, smallest
    /// first. Without padding the second fits, and with it one of a fixed number does. Only an
    /// alignment that some segments lack needs more.
    #[inline]
    fn claim_fitting(&mut self, len: u32, align: usize) -> Option<(Extent, u32)> {
        let padding_in = |id: u32| {
            let extent = self.records.extent(id);
            let mask = u32::try_from((align - 1) >> self.shift).unwrap_or(u32::MAX);
            let padding = extent.padding_for(len, mask)?;
            (align <= SEGMENT_ALIGN || align <= self.segment(extent.segment).align)
                .then_some((id, padding))
        };
        let depth = if align <= SEGMENT_ALIGN { 1 } else { usize::MAX };
        let mut lists = self.records.lists.iter_from(list_of(len));
        let (id, padding) =
            lists.find_map(|list| self.records.list(list).take(depth).find_map(padding_in))?;
        drop(lists);
        Some((self.claim(id), padding))
    }
}
