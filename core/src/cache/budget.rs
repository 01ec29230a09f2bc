//! A limit on pinned bytes that several caches can share.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many bytes may be pinned, and how many are.
#[derive(Debug)]
pub struct Budget {
    /// Relaxed throughout: the counts guard no memory.
    limit: AtomicUsize,
    ceiling: AtomicUsize,
    stride: AtomicUsize,
    used: AtomicUsize,
    /// The part of `used` that stays pinned whatever leases are released.
    lasting: AtomicUsize,
}

impl Budget {
    /// A budget of `limit` bytes, all unused.
    pub const fn new(limit: usize) -> Self {
        let stride = AtomicUsize::new(limit);
        let (limit, ceiling) = (AtomicUsize::new(limit), AtomicUsize::new(limit));
        Self { limit, ceiling, stride, used: AtomicUsize::new(0), lasting: AtomicUsize::new(0) }
    }

    /// The bytes that may be pinned before idle regions are evicted.
    #[inline]
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// The bytes that may be pinned once none is idle. It is the limit, unless the host has set another.
    #[doc(hidden)]
    #[inline]
    pub fn ceiling(&self) -> usize {
        self.ceiling.load(Relaxed)
    }

    /// Changes both, and the `stride`: how many bytes one cache's misses ask for between two reviews.
    #[doc(hidden)]
    pub fn set(&self, limit: usize, ceiling: usize, stride: usize) {
        self.limit.store(limit.min(ceiling), Relaxed);
        self.ceiling.store(ceiling, Relaxed);
        self.stride.store(stride.min(ceiling), Relaxed);
    }

    #[inline]
    pub(super) fn stride(&self) -> usize {
        self.stride.load(Relaxed)
    }

    /// The bytes that are pinned, or about to be.
    #[inline]
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    #[inline]
    pub(super) fn available(&self) -> usize {
        self.limit().saturating_sub(self.used())
    }

    /// Charges `bytes`, unless more than `most` would then be used.
    #[inline]
    pub(super) fn try_charge(&self, bytes: usize, most: usize) -> bool {
        let add = |used: usize| (bytes <= most.saturating_sub(used)).then(|| used + bytes);
        self.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    #[inline]
    pub(super) fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    /// The bytes of pools and of persistent regions.
    #[doc(hidden)]
    pub fn lasting(&self) -> usize {
        self.lasting.load(Relaxed)
    }

    pub(super) fn add_lasting(&self, bytes: usize) {
        self.lasting.fetch_add(bytes, Relaxed);
    }

    pub(super) fn remove_lasting(&self, bytes: usize) {
        self.lasting.fetch_sub(bytes, Relaxed);
    }
}
