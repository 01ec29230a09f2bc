//! One thread's guesses at where spare blocks are, in its process's own memory.

use bytemuck::Zeroable;

use crate::sync::{AtomicU32, Relaxed};

pub(super) const DEPTH: usize = 126;

/// A thread's stack of granules for one size class. Relaxed throughout: one thread uses it.
#[derive(Zeroable)]
#[repr(C, align(128))]
pub(super) struct Hints {
    len: AtomicU32,
    /// 0 until the thread's first slow call, and in a forked child if the host wipes it.
    depth: AtomicU32,
    granules: [AtomicU32; DEPTH],
}

impl Hints {
    pub(super) fn open(&self, depth: usize) {
        self.depth.store(depth as u32, Relaxed);
    }

    #[inline(always)]
    pub(super) fn pop(&self) -> Option<u32> {
        let top = self.len.load(Relaxed).wrapping_sub(1);
        let granule = self.granules.get(top as usize)?.load(Relaxed);
        self.len.store(top, Relaxed);
        Some(granule)
    }

    /// Returns whether there was room.
    #[inline(always)]
    pub(super) fn push(&self, granule: u32) -> bool {
        let len = self.len.load(Relaxed);
        let Some(place) =
            self.granules.get(len as usize).filter(|_| len < self.depth.load(Relaxed))
        else {
            return false;
        };
        place.store(granule, Relaxed);
        self.len.store(len + 1, Relaxed);
        true
    }
}
