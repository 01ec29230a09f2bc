//! What the lock guards: the tree, and the phase of every region.
//!
//! Inlining is forced only in hosted builds, since on bare metal size matters more than the time of a miss.

use bytemuck::Zeroable;

use super::loops::Loops;
use super::{Pin, Statistics};
use crate::journal::Cursor;
use crate::tree::{IntervalTree, Node};
use crate::{Span, Storage};

/// The id of no region. Its entry stays closed, so that a zeroed hint fails like a stale one.
pub(super) const NONE: u32 = 0;

/// Where a region is in its life, which decides the list that it is on and if it is in the tree.
///
/// ```text
///                  ┌▶ Cached ⇄ Parked ─┐
/// Free ─┬▶ Pending ┼▶ Transient ───────┤ invalidated, merged
///       │     │    └▶ Lasting ─────────┤ or revoked
///       │     │ invalidated            ▼
///       │     │                     Garbage ◀────────────┐ collect
///       │     ▼              leased ▼ ▲   │ idle         │
///       └▶ SingleUse ─────────────▶ Held ─┴▶ Leaving ─┬▶ Stuck
///                               last release          └▶ Free
/// ```
///
/// Three short cuts are not drawn. A registration that fails goes straight back to `Free`, and
/// one that no monitor vouches for becomes `SingleUse` as well. An evicted region goes from
/// `Cached` to `Leaving`, as a `Transient` one does at its last release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Zeroable)]
#[repr(u8)]
pub(super) enum Phase {
    #[expect(dead_code, reason = "it is what zeroed storage reads as")]
    Unused = 0,
    Free,
    /// Being registered. It is in the tree already, so that an invalidation finds it.
    Pending,
    /// Being registered for one use: a bypass, or invalidated meanwhile.
    SingleUse,
    /// Valid, and may be evicted.
    Cached,
    /// Valid, but set aside while leased, so that the clock need not pass it on every turn.
    Parked,
    /// Valid until its last lease ends, because `leave_pinned` is off.
    Transient,
    /// Valid and never evicted: persistent, or owned.
    Lasting,
    /// Invalid, and not yet checked for leases.
    Garbage,
    /// Invalid and leased.
    Held,
    /// Being deregistered.
    Leaving,
    /// The registrar refused to deregister it.
    Stuck,
}

/// What is behind a region's key.
#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
#[repr(u8)]
pub(super) enum Backing {
    /// The host's pages, which it pins.
    Pinned = 0,
    /// Whichever of the host's pages are mapped there.
    OnDemand,
    /// A device's memory, or a dma-buf.
    Device,
}

impl Backing {
    /// What a region of `pages` costs the budget.
    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn charge(self, pages: Span) -> usize {
        if self == Self::Pinned { pages.len() } else { 0 }
    }
}

/// On whose word regions are invalidated, from the weakest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Zeroable)]
#[repr(u8)]
pub(super) enum Authority {
    Suspicion = 0,
    Flush,
    Report,
    Caller,
    Owner,
    /// The same, for private pages. A report closes such a region, since some of them may have moved.
    PrivateOwner,
}

#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
#[repr(u8)]
pub(super) enum List {
    Free = 0,
    /// Eviction takes from the front.
    Clock,
    /// The clock of the regions that cost the budget nothing.
    UnpinnedClock,
    /// The clock of the regions that take turns, while the program loops over more than fits.
    Surplus,
    Garbage,
    /// Out of the tree, but the registrar holds it or soon will.
    Detached,
}

impl Phase {
    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn is_valid(self) -> bool {
        matches!(self, Self::Cached | Self::Parked | Self::Transient | Self::Lasting)
    }

    /// Whether it stays registered when nothing leases it and room is short.
    pub(super) fn is_lasting(self) -> bool {
        matches!(self, Self::Lasting | Self::Stuck)
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn is_in_tree(self) -> bool {
        self.is_valid() || self == Self::Pending
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn list(self, clock: List) -> Option<List> {
        const LISTS: [Option<List>; 12] = {
            use Phase::*;
            let (mut lists, detached) = ([None; _], Some(List::Detached));
            [lists[Free as usize], lists[Garbage as usize]] =
                [Some(List::Free), Some(List::Garbage)];
            [
                lists[SingleUse as usize],
                lists[Held as usize],
                lists[Leaving as usize],
                lists[Stuck as usize],
            ] = [detached; 4];
            lists
        };
        if self == Self::Cached { Some(clock) } else { LISTS[self as usize] }
    }
}

/// The part of a region that is used only under the lock.
#[derive(Zeroable)]
pub(super) struct Record {
    previous: u32,
    next: u32,
    /// The epoch in which slots must last be assumed to have changed unseen; 0 if it was never hit.
    pub(super) marked_in: u32,
    /// The first and the last slot that held it at some barrier, and may do so still. Otherwise zeros.
    pub(super) holders: [u32; 2],
    pub(super) phase: Phase,
    pub(super) backing: Backing,
    /// What it takes to invalidate it.
    pub(super) yields_to: Authority,
    /// The list that it is on while it is `Cached`.
    pub(super) clock: List,
}

#[derive(Clone, Copy, Default)]
struct Ends {
    first: u32,
    last: u32,
    len: usize,
}

pub(super) struct CacheMetadata<'s> {
    pub(super) tree: IntervalTree<&'s mut [Node]>,
    pub(super) records: &'s mut [Record],
    lists: [Ends; 6],
    /// The first id that was never used. Storage from there on is untouched.
    pub(super) unused: u32,
    /// Regions that count against `max_regions`: the registered, and those about to be.
    pub(super) charged: usize,
    /// Those of them whose phase is lasting.
    pub(super) lasting: usize,
    /// How many bytes merges may still register beyond what was asked for.
    pub(super) merge_credit: usize,
    /// How many bytes misses have asked for since the host last reviewed the budget.
    pub(super) unreviewed: usize,
    /// The size of the regions that were invalidated since there last was no garbage.
    pub(super) garbage_bytes: usize,
    /// The size of the regions that some thread is in the middle of deregistering.
    pub(super) leaving: usize,
    /// Counts the regions that have given up their charge, and wraps.
    pub(super) freed: usize,
    /// Counts barriers, and is never 0.
    pub(super) epoch: u32,
    /// The latest range that the classifier has vouched for whole, which spares misses there the question.
    pub(super) vouched: Option<Span>,
    /// Counts what may have ended such a range, and wraps.
    pub(super) events: usize,
    /// It covers every region that has a check.
    pub(super) checked_hull: Option<Span>,
    /// It covers every region of device memory.
    pub(super) device_hull: Option<Span>,
    /// It covers every page that may have been taken from under an owned region.
    pub(super) detached_hull: Option<Span>,
    /// Where the next review of device memory starts.
    pub(super) reviewed_to: usize,
    pub(super) cursor: Cursor,
    pub(super) statistics: Statistics,
    pub(super) loops: Loops,
}

impl<'s> CacheMetadata<'s> {
    pub(super) const fn storage_bytes(entries: usize) -> usize {
        Storage::bytes_for::<Node>(entries).saturating_add(Storage::bytes_for::<Record>(entries))
    }

    pub(super) fn new(entries: usize, cursor: Cursor, storage: &mut Storage<'s>) -> Option<Self> {
        Some(Self {
            tree: IntervalTree::new(storage.take(entries)?),
            records: storage.take(entries)?,
            lists: Default::default(),
            unused: NONE + 1,
            charged: 0,
            lasting: 0,
            merge_credit: 0,
            unreviewed: 0,
            garbage_bytes: 0,
            leaving: 0,
            freed: 0,
            epoch: 1,
            vouched: None,
            events: 0,
            checked_hull: None,
            device_hull: None,
            detached_hull: None,
            reviewed_to: 0,
            cursor,
            statistics: Statistics::default(),
            loops: Loops::NONE,
        })
    }

    #[inline]
    pub(super) fn record(&mut self, id: u32) -> &mut Record {
        &mut self.records[id as usize]
    }

    #[inline]
    pub(super) fn phase(&self, id: u32) -> Phase {
        self.records[id as usize].phase
    }

    /// How many pauses to wait for other threads' deregistrations, which take longer the more pages they have.
    pub(super) fn patience(&self) -> u32 {
        (self.leaving / 4096).try_into().unwrap_or(u32::MAX).saturating_add(50_000)
    }

    /// Whether a merge may take its place.
    pub(super) fn is_replaceable(&self, id: u32) -> bool {
        let Record { phase, backing, .. } = self.records[id as usize];
        matches!(phase, Phase::Cached | Phase::Parked) && backing == Backing::Pinned
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn vouches_for(&self, pages: Span) -> bool {
        self.vouched.is_some_and(|vouched| vouched.covers(pages))
    }

    /// Has the next miss ask the classifier again, unless `span` does not concern what that vouched for.
    pub(super) fn doubt(&mut self, span: Span) {
        self.vouched.take_if(|vouched| vouched.overlaps(span));
        self.events = self.events.wrapping_add(1);
    }

    /// Starts the life of a region of `pages`, if an id is free.
    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn reserve(&mut self, pages: Span, pin: &Pin, backing: Backing) -> Option<u32> {
        let id = self.first(List::Free).unwrap_or(self.unused);
        let record = self.records.get_mut(id as usize)?;
        (record.marked_in, record.holders, record.backing) = (0, [0; 2], backing);
        record.clock = if backing == Backing::Pinned { List::Clock } else { List::UnpinnedClock };
        record.yields_to = match (pin, backing) {
            (Pin::Owned { is_private: true, .. }, Backing::Pinned) => Authority::PrivateOwner,
            (Pin::Owned { .. }, _) => Authority::Owner,
            (Pin::Dedicated, _) => Authority::Report,
            (Pin::Persistent, _) => Authority::Flush,
            _ => Authority::Suspicion,
        };
        self.unused = self.unused.max(id + 1);
        if matches!(pin, Pin::Uncached | Pin::DmaBuf(_)) {
            self.set_phase(id, Phase::SingleUse);
        } else {
            self.tree.insert(id, pages).ok()?;
            self.set_phase(id, Phase::Pending);
        }
        Some(id)
    }

    /// Moves `id` to the back of the list for `phase`, and out of the tree if it has to leave.
    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn set_phase(&mut self, id: u32, phase: Phase) {
        let record = self.record(id);
        let (old, list) = (core::mem::replace(&mut record.phase, phase), phase.list(record.clock));
        if let Some(list) = old.list(record.clock) {
            self.unlink(list, id);
        }
        if !phase.is_in_tree() && old.is_in_tree() {
            self.tree.remove(id);
        }
        list.inspect(|&list| self.append(list, id));
    }

    /// Moves a region from the surplus to the back of the ordinary clock.
    pub(super) fn settle(&mut self, id: u32) {
        self.unlink(List::Surplus, id);
        self.record(id).clock = List::Clock;
        self.append(List::Clock, id);
    }

    /// How many regions that pin memory could be evicted.
    #[cfg_attr(feature = "unstable", inline(always))]
    pub(super) fn evictable(&self) -> usize {
        self.len(List::Clock) + self.len(List::Surplus)
    }

    #[inline]
    pub(super) fn first(&self, list: List) -> Option<u32> {
        Some(self.lists[list as usize].first).filter(|&id| id != NONE)
    }

    #[inline]
    pub(super) fn len(&self, list: List) -> usize {
        self.lists[list as usize].len
    }

    pub(super) fn iter(&self, list: List) -> impl Iterator<Item = u32> {
        let next = |&id: &u32| Some(self.records[id as usize].next).filter(|&id| id != NONE);
        core::iter::successors(self.first(list), next)
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn unlink(&mut self, list: List, id: u32) {
        let Record { previous, next, .. } = *self.record(id);
        let ends = &mut self.lists[list as usize];
        ends.len -= 1;
        match previous {
            NONE => ends.first = next,
            _ => self.records[previous as usize].next = next,
        }
        match next {
            NONE => ends.last = previous,
            _ => self.records[next as usize].previous = previous,
        }
    }

    #[cfg_attr(feature = "unstable", inline(always))]
    fn append(&mut self, list: List, id: u32) {
        let ends = &mut self.lists[list as usize];
        ends.len += 1;
        let previous = core::mem::replace(&mut ends.last, id);
        match previous {
            NONE => ends.first = id,
            _ => self.records[previous as usize].next = id,
        }
        let record = self.record(id);
        (record.previous, record.next) = (previous, NONE);
    }
}
