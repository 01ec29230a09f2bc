//! A limit on pinned bytes that several caches can share.

use crate::sync::{AtomicUsize, Relaxed};

/// How many bytes may be pinned, and how many are.
#[derive(Debug)]
pub struct Budget {
    limit: usize,
    /// Relaxed throughout: the count guards no memory.
    used: AtomicUsize,
}

impl Budget {
    /// A budget of `limit` bytes, all unused.
    pub const fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    /// The bytes that may be pinned.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes that are pinned, or about to be.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn available(&self) -> usize {
        self.limit - self.used()
    }

    pub(super) fn try_charge(&self, bytes: usize) -> bool {
        let add = |used: usize| (bytes <= self.limit - used).then(|| used + bytes);
        self.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(super) fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
