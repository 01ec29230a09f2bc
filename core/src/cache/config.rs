//! The choices that shape one cache.

use super::Error;
use super::metadata::CacheMetadata;
use super::region::Region;
use super::slots::Slots;
use crate::{PageSize, Storage};

/// Limits and policy of a [`Cache`](super::Cache).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Requests are rounded outward to this.
    pub page_size: PageSize,
    /// Regions at one time, from 1 to [`Config::MAX_REGIONS`]. The registrar's limit applies too.
    pub max_regions: usize,
    /// Bytes pinned at one time. Pages in two regions count twice, as they do for the kernel.
    pub max_bytes: usize,
    /// Whether a region stays cached after its last lease. Default: true.
    pub leave_pinned: bool,
    /// Whether a key may carry remote rights that were not asked for, or for all of a GPU's allocation. Default: false.
    pub widen_rights: bool,
    /// Whether [`Event::Forked`](crate::journal::Event) invalidates, as it must where a fork can
    /// take pinned pages from the parent. Default: false.
    pub fork_invalidates: bool,
    /// How many numbered [`Reader`](super::Reader)s get 16 slots, at 384 bytes each. Default: 4.
    pub max_readers: usize,
    /// Pages of 4 KiB that the index tells apart, at 4 bytes each: a power of two. Pages that
    /// collide hit more slowly. Default: 16 for each region.
    pub index_pages: usize,
    /// Further slots, at 16 bytes each, for the readers that keep more than 8 leases in flight.
    /// Those take up to four for each lease. A quarter is kept for raw leases. At most 2^30. Default: 0.
    pub spare_slots: usize,
}

impl Config {
    /// The highest `max_regions`.
    pub const MAX_REGIONS: usize = 1 << 26;

    /// These limits, and the defaults for the rest.
    pub const fn new(page_size: PageSize, max_regions: usize, max_bytes: usize) -> Self {
        let indexed = if max_regions < 1 << 20 { max_regions } else { 1 << 20 };
        Self {
            page_size,
            max_regions,
            max_bytes,
            leave_pinned: true,
            widen_rights: false,
            fork_invalidates: false,
            max_readers: 4,
            index_pages: (indexed * 16).next_power_of_two(),
            spare_slots: 0,
        }
    }

    /// The size of the [`Storage`] for a cache whose registrar's key is `K`.
    pub const fn storage_bytes<K>(&self) -> usize {
        Slots::storage_bytes(self)
            .saturating_add(Storage::bytes_for::<Region<K>>(self.entries()))
            .saturating_add(Storage::bytes_for::<u32>(self.index_pages))
            .saturating_add(CacheMetadata::storage_bytes(self.entries()))
    }

    /// How many records there are: one that means "none", the regions, and a few for misses that
    /// are still making room.
    pub(super) const fn entries(&self) -> usize {
        self.max_regions.saturating_add(1 + 8)
    }

    /// Refuses values that [`Cache::new`](super::Cache::new) would refuse.
    pub fn validate(&self) -> Result<(), Error> {
        if !(1..=Self::MAX_REGIONS).contains(&self.max_regions) {
            return Err(Error::Config("max_regions must be from 1 to 67108864"));
        }
        if !self.index_pages.is_power_of_two() {
            return Err(Error::Config("index_pages must be a power of two"));
        }
        if self.spare_slots > 1 << 30 || self.max_readers > 1 << 24 {
            return Err(Error::Config("spare_slots must be at most 2^30, and max_readers 2^24"));
        }
        Ok(())
    }
}
