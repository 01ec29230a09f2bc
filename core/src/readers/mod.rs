//! Per-thread state without atomic instructions: who the thread is, and how to make it fence.
//!
//! The cache and the heaps give each [`Reader`] memory that only it writes. Whoever needs to see
//! that memory first runs the [`Host`]'s barrier, so the reader itself never fences.
#![allow(unsafe_code, reason = "only the embedder knows that a number has one user")]

mod per_reader;

pub(crate) use per_reader::PerReader;

use crate::base::error::Limit;
use crate::{Access, DeviceError, Span};

/// Names the slots that the calling thread may use, in any cache.
///
/// A numbered reader's hit writes only to its own cache lines. If the cache has no
/// [slots to spare](crate::cache::Config) for it, or its number is past `max_readers`, leases are counted in the
/// region instead, which is slower and has no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reader(pub(crate) usize);

impl Reader {
    /// A reader without slots, which any number of threads may use.
    pub const SHARED: Self = Self(usize::MAX);

    /// Reader `number`, counting from 0: a thread's or a processor's.
    ///
    /// # Safety
    /// One thread at a time passes this number to a cache or a heap, and does not interrupt itself
    /// with a signal or interrupt handler that does. Any thread may hold and drop the leases.
    #[inline]
    pub const unsafe fn new(number: usize) -> Self {
        Self(number)
    }
}

/// Services of an operating system. The defaults suit bare metal.
///
/// # Safety
/// `barrier` does what it says whenever it returns `true`.
pub unsafe trait Host: Sync {
    /// Makes every other thread pass a full memory fence, which spares each hit its own.
    ///
    /// The cache calls it once when it is made, and on `false` never again. If it fails later,
    /// regions that were hit stay registered until it succeeds.
    #[doc(alias = "membarrier")]
    fn barrier(&self) -> bool {
        false
    }

    /// Lets other threads run. `round` counts the calls of one wait, from 0.
    fn pause(&self, round: u32) {
        let _ = round;
        core::hint::spin_loop();
    }

    /// Whether this is a forked child, whose copy of the cache must do nothing. The host also
    /// has to move the journal's head in the child, which stops the lock-free hits.
    fn is_inherited(&self) -> bool {
        false
    }

    /// Hears that a cache is about to register. A host with several caches can have the others
    /// [`collect`](crate::cache::Cache::collect), so that freed memory does not stay pinned there.
    fn before_registering(&self) {}

    /// Whether released memory will be unpinned without a miss, by a thread that calls
    /// [`collect`](crate::cache::Cache::collect). If not, the next pin of any kind does that.
    #[doc(hidden)]
    fn has_collector(&self) -> bool {
        true
    }

    /// Hears that regions of `bytes` in all wait for that thread. The caller may be an allocator or a
    /// signal handler, and has the cache's lock.
    #[doc(hidden)]
    fn note_garbage(&self, bytes: usize) {
        let _ = bytes;
    }

    /// May change the budget before `pages` are registered.
    #[doc(hidden)]
    fn review_budget(&self, pages: Span) {
        let _ = pages;
    }

    /// Whether a registrar that has refused `pages` for `cause` may really be full. `None` stands for
    /// a device's memory.
    #[doc(hidden)]
    fn may_mean_full(&self, cause: DeviceError, pages: Option<Span>, access: Access) -> bool {
        let _ = (cause, pages, access);
        false
    }

    /// Unpins something else for a cache that has met `limit` and has nothing left to evict.
    /// Returns whether it did.
    fn relieve(&self, limit: Limit) -> bool {
        let _ = limit;
        false
    }

    /// Hears of each failed deregistration, also of those that no call can return.
    fn deregistration_failed(&self, pages: Span, cause: DeviceError) {
        let _ = (pages, cause);
    }
}
