//! Hints from a page to the region that probably holds it.
#![allow(unsafe_code, reason = "the hit skips a bounds check that the mask makes")]

use super::Config;
use crate::sync::{Acquire, AtomicU32, Release};
use crate::{Access, PageSize, Span, Storage};

/// The index has pages of one size, whatever the cache's are, so that the hit shifts by a constant.
const PAGE: PageSize = PageSize::KIB_4;
/// Pages of a new region that get their hint at once. The rest get it on first use.
const EAGER_PAGES: usize = 1 << 16;
const LAZY_PAGES: usize = 512;

/// Two tables of region ids. A hint is never removed, and may be stale: the hit validates it.
///
/// Stores release and loads acquire, so that a region is initialised before it is looked at.
pub(super) struct Index<'s> {
    /// By page number modulo the length, so that neighbours share cache lines and resident pages.
    by_page: &'s [AtomicU32],
    /// One less than its length.
    mask: usize,
    /// By a hash of the request, for those whose page's hint is taken: by the same buffer under
    /// other rights, by an overlapping region, or by a distant page.
    by_request: &'s [AtomicU32],
}

impl<'s> Index<'s> {
    const fn request_entries(config: &Config) -> usize {
        if config.index_pages < 1 << 18 { config.index_pages.div_ceil(4) } else { 1 << 16 }
    }

    pub(super) const fn storage_bytes(config: &Config) -> usize {
        let by_request = Storage::bytes_for::<AtomicU32>(Self::request_entries(config));
        Storage::bytes_for::<AtomicU32>(config.index_pages).saturating_add(by_request)
    }

    /// An empty index, for a `config` that has been validated.
    pub(super) fn new(config: &Config, storage: &mut Storage<'s>) -> Option<Self> {
        Some(Self {
            by_page: storage.take(config.index_pages)?,
            mask: config.index_pages - 1,
            by_request: storage.take(Self::request_entries(config))?,
        })
    }

    #[cfg(all(feature = "unstable", not(loom)))]
    pub(super) fn by_page(&self) -> &[AtomicU32] {
        self.by_page
    }

    #[inline]
    fn page_entry(&self, page: usize) -> &AtomicU32 {
        // SAFETY: the length is a power of two, so the masked number is below it.
        unsafe { self.by_page.get_unchecked(page & self.mask) }
    }

    #[inline]
    fn request_entry(&self, pages: Span, access: Access) -> &AtomicU32 {
        const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
        let [start, len] = [pages.start(), pages.len()].map(|n| (n as u64).rotate_right(12));
        let hash =
            (start ^ len.rotate_left(36) ^ u64::from(access.bits()) << 31).wrapping_mul(GOLDEN);
        &self.by_request[(hash >> 48) as usize & (self.by_request.len() - 1)]
    }

    #[inline]
    pub(super) fn for_address(&self, address: usize) -> u32 {
        self.page_entry(PAGE.number(address)).load(Acquire)
    }

    #[inline]
    pub(super) fn for_request(&self, pages: Span, access: Access) -> u32 {
        self.request_entry(pages, access).load(Acquire)
    }

    #[inline]
    pub(super) fn add_region(&self, id: u32, region: Span) {
        self.fill(id, region.start(), region.end(), EAGER_PAGES);
    }

    /// Points the pages of `region` from `address` on at it.
    pub(super) fn add_part(&self, id: u32, region: Span, address: usize) {
        self.fill(id, address, region.end(), LAZY_PAGES);
    }

    pub(super) fn add_request(&self, id: u32, pages: Span, access: Access) {
        self.request_entry(pages, access).store(id, Release);
    }

    #[inline]
    fn fill(&self, id: u32, start: usize, end: usize, most: usize) {
        let pages = PAGE.number(start)..end.div_ceil(PAGE.bytes());
        for page in pages.take(most.min(self.by_page.len())) {
            self.page_entry(page).store(id, Release);
        }
    }
}
