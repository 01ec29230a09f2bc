//! The buffers of all leases, for `check_leases`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Mutex;

use pindown_hal::locked;

use crate::Span;

/// How many leases each address and length has.
#[derive(Debug, Default)]
pub(crate) struct LeasedRanges(Mutex<BTreeMap<(usize, usize), usize>>);

impl LeasedRanges {
    #[cold]
    pub(crate) fn add(&self, address: usize, len: usize) {
        *locked(&self.0).entry((address, len)).or_default() += 1;
    }

    #[cold]
    pub(crate) fn remove(&self, address: usize, len: usize) {
        if let Entry::Occupied(mut entry) = locked(&self.0).entry((address, len)) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }

    /// How many leases start inside `block`.
    pub(crate) fn within(&self, block: Span) -> usize {
        locked(&self.0).range((block.start(), 1)..(block.end(), 0)).map(|(_, count)| count).sum()
    }
}
