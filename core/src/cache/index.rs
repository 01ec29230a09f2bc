//! Hints from a page and a set of remote rights to the region that probably serves them.
#![allow(unsafe_code, reason = "the hit skips a bounds check that the mask makes")]

use crate::sync::{AcqRel, Acquire, AtomicU32, Release};
use crate::{Access, PageSize, Span, Storage};

/// The index has pages of one size, whatever the cache's are, so that the hit shifts by a constant.
const PAGE: PageSize = PageSize::KIB_4;
/// How far apart the entries of one page lie for different rights. Its multiples spread out in a
/// table of any size.
const STRIDE: usize = 0x9E_3779;

/// A table of region ids by page number, modulo its length, so that neighbours share cache lines and
/// resident pages. A hint is never removed, and may be stale: the hit validates it.
///
/// Each page has two *ways*. The second is for a request whose first is taken, by an overlapping
/// region or by a distant page.
///
/// Stores release and loads acquire, so that a region is initialised before it is looked at.
pub(super) struct Index<'s> {
    pub(super) entries: &'s [AtomicU32],
    /// One less than its length.
    mask: usize,
}

impl<'s> Index<'s> {
    /// An empty index. `len` is a power of two.
    pub(super) fn new(len: usize, storage: &mut Storage<'s>) -> Option<Self> {
        Some(Self { entries: storage.take(len)?, mask: len.checked_sub(1)? })
    }

    #[inline(always)]
    fn entry(&self, page: usize, access: Access, way: usize) -> &AtomicU32 {
        // The remote rights leave the lowest bit to the way.
        let place = page.wrapping_add((access.remote().bits() as usize | way) * STRIDE);
        // SAFETY: the mask is below the length.
        unsafe { self.entries.get_unchecked(place & self.mask) }
    }

    #[inline(always)]
    pub(super) fn get(&self, address: usize, access: Access, way: usize) -> u32 {
        self.entry(PAGE.number(address), access, way).load(Acquire)
    }

    pub(super) fn swap_ways(&self, address: usize, access: Access) {
        let [first, second] = [0, 1].map(|way| self.entry(PAGE.number(address), access, way));
        second.store(first.swap(second.load(Acquire), AcqRel), Release);
    }

    /// Where the page of `address` starts.
    #[inline(always)]
    pub(super) fn page_of(address: usize) -> usize {
        address & !(PAGE.bytes() - 1)
    }

    /// Points the first way of the first `most` pages of `span` at `id`.
    #[inline(always)]
    pub(super) fn set(&self, span: Span, most: usize, access: Access, id: u32) {
        let (first, last) = (PAGE.number(span.start()), PAGE.number(span.end() - 1));
        for page in first..first + (last - first).min(most.min(self.mask)) + 1 {
            self.entry(page, access, 0).store(id, Release);
        }
    }
}
