//! Where a cache keeps what a hit uses, for the copy of the hit that C programs inline.
//!
//! `pindown_hit.h` repeats `hit_or_retry` and `release_fast`, and with them the layouts of `Slots`,
//! `Region` and `Gate`, the flags of a region, and the page size of the index. A change to any of
//! those needs a new [`HitLayout::VERSION`], after which older programs call the library.

use core::ptr;

use super::Cache;
use super::region::{CHECKED, CLOSED, EXPOSED, FENCED, LAGGING, RETIRED, Region, UNTOUCHED};
use super::slots::Slots;
use crate::{Lock, Registrar};

/// Addresses in one cache and its storage, which hold for as long as it does not move.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HitLayout {
    readers: usize,
    reader_count: usize,
    gate: usize,
    journal_head: usize,
    canary: usize,
    index: usize,
    index_mask: usize,
    regions: usize,
}

impl HitLayout {
    /// The version that `pindown_hit.h` is written for.
    pub const VERSION: u32 = 1;

    /// The layout of `cache`, whose key is three words.
    pub fn of<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>) -> Self {
        const {
            assert!(size_of::<Slots>() == 256 && size_of::<Region<R::Key>>() == 64);
            assert!(CLOSED | UNTOUCHED | LAGGING | FENCED | CHECKED == 0x9E00);
            assert!(RETIRED | FENCED == 0x3000 && EXPOSED == 0x100);
        }
        let index = cache.index.by_page();
        Self {
            readers: cache.readers.as_ptr().expose_provenance(),
            reader_count: cache.readers.len(),
            gate: ptr::from_ref(&cache.gate).expose_provenance(),
            journal_head: ptr::from_ref(cache.environment.journal.head_word()).expose_provenance(),
            canary: ptr::from_ref(cache.canary).expose_provenance(),
            index: index.as_ptr().expose_provenance(),
            index_mask: index.len() - 1,
            regions: cache.regions.as_ptr().expose_provenance(),
        }
    }
}
