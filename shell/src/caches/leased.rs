//! The buffers of all leases, for `check_leases`.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pindown_core::cache::hit::RawLease;
use pindown_hal::locked;

use crate::Span;

#[derive(Debug, Default)]
pub(crate) struct LeasedRanges {
    /// How many leases each address and length has.
    counts: Mutex<BTreeMap<(usize, usize), usize>>,
    /// Those of the raw leases, which have no room for them.
    raw: Mutex<BTreeMap<[u64; 3], (usize, usize)>>,
}

impl LeasedRanges {
    #[cold]
    pub(crate) fn add(&self, address: usize, len: usize) {
        *locked(&self.counts).entry((address, len)).or_default() += 1;
    }

    #[cold]
    pub(crate) fn remove(&self, address: usize, len: usize) {
        let mut counts = locked(&self.counts);
        if let Some(count @ 2..) = counts.remove(&(address, len)) {
            counts.insert((address, len), count - 1);
        }
    }

    #[cold]
    pub(crate) fn keep(&self, lease: RawLease, address: usize, len: usize) {
        locked(&self.raw).insert(lease.0, (address, len));
    }

    #[cold]
    pub(crate) fn remove_kept(&self, lease: RawLease) {
        locked(&self.raw).remove(&lease.0).inspect(|&(address, len)| self.remove(address, len));
    }

    /// How many leases start inside `block`.
    pub(crate) fn within(&self, block: Span) -> usize {
        locked(&self.counts)
            .range((block.start(), 1)..(block.end(), 0))
            .map(|(_, count)| count)
            .sum()
    }
}
