//! A limit on pinned bytes that several caches can share.

use crate::sync::{AtomicUsize, Relaxed};

/// How many bytes may be pinned, and how many are.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    /// Relaxed throughout: the counts guard no memory.
    used: AtomicUsize,
    /// The part of `used` that stays pinned whatever leases are released.
    lasting: AtomicUsize,
}

impl Budget {
    /// A budget of `limit` bytes, all unused.
    pub const fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0), lasting: AtomicUsize::new(0) }
    }

    /// The bytes that may be pinned.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes that are pinned, or about to be.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    #[inline]
    pub(super) fn available(&self) -> usize {
        self.limit - self.used()
    }

    #[inline]
    pub(super) fn try_charge(&self, bytes: usize) -> bool {
        let add = |used: usize| (bytes <= self.limit - used).then(|| used + bytes);
        self.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    #[inline]
    pub(super) fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn lasting(&self) -> usize {
        self.lasting.load(Relaxed)
    }

    pub(super) fn add_lasting(&self, bytes: usize) {
        self.lasting.fetch_add(bytes, Relaxed);
    }

    pub(super) fn remove_lasting(&self, bytes: usize) {
        self.lasting.fetch_sub(bytes, Relaxed);
    }
}
