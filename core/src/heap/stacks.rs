//! One thread's free blocks, which another thread can take away when memory is short.
//!
//! The owner raises `is_busy` and then reads `is_open`. A thief lowers `is_open`, runs the host's
//! barrier, and then waits for `is_busy` to fall. So the owner needs no fence.

use bytemuck::Zeroable;

use super::classes::CLASSES;
use crate::sync::{Acquire, AtomicBool, AtomicUsize, Relaxed, Release, SeqCst, compiler_fence};

pub(super) const DEPTH: usize = 128;

/// The free blocks of one size class. Relaxed throughout: one thread at a time has it, by the flags
/// or by the heap's lock.
#[derive(Zeroable)]
#[repr(C)]
pub(super) struct Stack {
    len: AtomicUsize,
    addresses: [AtomicUsize; DEPTH],
}

impl Stack {
    #[inline]
    pub(super) fn pop(&self) -> Option<usize> {
        let top = self.len.load(Relaxed).wrapping_sub(1);
        let address = self.addresses.get(top)?.load(Relaxed);
        self.len.store(top, Relaxed);
        Some(address)
    }

    #[inline]
    pub(super) fn push(&self, address: usize, depth: usize) -> bool {
        let len = self.len.load(Relaxed);
        if len < depth {
            self.addresses[len % DEPTH].store(address, Relaxed);
            self.len.store(len + 1, Relaxed);
        }
        len < depth
    }
}

/// One reader's stacks. It starts closed, so that its first use takes the lock.
#[derive(Zeroable)]
#[repr(C, align(128))]
pub(super) struct Stacks {
    is_open: AtomicBool,
    is_busy: AtomicBool,
    pub(super) by_class: [Stack; CLASSES],
}

impl Stacks {
    /// Lends a stack to its owner, without the lock.
    #[inline]
    pub(super) fn with<T>(
        &self,
        class: usize,
        work: impl FnOnce(&Stack) -> Option<T>,
    ) -> Option<T> {
        let stack = self.by_class.get(class)?;
        // Relaxed: the thief's barrier orders these two; see the top of this file. Only the owner
        // opens, and under the lock.
        self.is_busy.store(true, Relaxed);
        compiler_fence(SeqCst);
        let result = if self.is_open.load(Acquire) { work(stack) } else { None };
        // Release: hands the stacks to a thief.
        self.is_busy.store(false, Release);
        result
    }

    pub(super) fn set_open(&self, is_open: bool) {
        // Relaxed: the lock orders it. Looking first leaves unused stacks untouched.
        if self.is_open.load(Relaxed) != is_open {
            self.is_open.store(is_open, Relaxed);
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        // Acquire: pairs with the end of `with`.
        self.is_busy.load(Acquire)
    }
}
