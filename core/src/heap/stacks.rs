//! One thread's free blocks, which another thread can take away when memory is short.
//!
//! The owner raises `is_busy` and then reads `is_open`. A thief lowers `is_open`, runs the host's
//! barrier, and then waits for `is_busy` to fall. So the owner needs no fence.
#![allow(unsafe_code, reason = "keeps a pointer to each block's mark")]

use core::ptr;

use bytemuck::Zeroable;

use super::classes::CLASSES;
use crate::sync::{
    Acquire, AtomicBool, AtomicU16, AtomicUsize, Relaxed, Release, SeqCst, compiler_fence,
};

pub(super) const DEPTH: usize = 128;

/// The free blocks of one size class. Relaxed throughout: one thread at a time has it, by the flags
/// or by the heap's lock.
#[derive(Zeroable)]
#[repr(C)]
pub(super) struct Stack {
    len: AtomicUsize,
    /// How many blocks the refills have taken since it was last emptied.
    refilled: AtomicUsize,
    /// The address of each block, and of its mark, which spares an allocation the search for it.
    blocks: [[AtomicUsize; 2]; DEPTH],
}

impl Stack {
    #[inline]
    pub(super) fn pop(&self) -> Option<(usize, &AtomicU16)> {
        let top = self.len.load(Relaxed).wrapping_sub(1);
        let [address, mark] = self.blocks.get(top)?.each_ref().map(|word| word.load(Relaxed));
        self.len.store(top, Relaxed);
        // SAFETY: `push` stored it, and its caller's promise.
        Some((address, unsafe { &*ptr::with_exposed_provenance(mark) }))
    }

    /// Returns whether there was room, and `claim` then agreed.
    ///
    /// # Safety
    /// `mark` lasts as long as the stack.
    #[inline]
    pub(super) unsafe fn push(
        &self,
        (address, mark): (usize, &AtomicU16),
        depth: usize,
        claim: impl FnOnce() -> bool,
    ) -> bool {
        let len = self.len.load(Relaxed);
        let is_taken = len < depth && claim();
        if is_taken {
            let [first, second] = &self.blocks[len % DEPTH];
            first.store(address, Relaxed);
            second.store(ptr::from_ref(mark).expose_provenance(), Relaxed);
            self.len.store(len + 1, Relaxed);
        }
        is_taken
    }

    /// How many blocks to take ahead of need. It starts at 0 and doubles, so that a thread
    /// takes no more than it has used.
    pub(super) fn next_refill(&self) -> usize {
        let refilled = self.refilled.load(Relaxed);
        self.refilled.store((2 * refilled + 1).min(DEPTH), Relaxed);
        refilled
    }

    /// Takes all blocks but `kept`, and starts the refills afresh.
    pub(super) fn drain(&self, kept: usize) -> impl Iterator<Item = usize> {
        // Looking first leaves an unused stack untouched.
        if self.refilled.load(Relaxed) > kept {
            self.refilled.store(0, Relaxed);
        }
        let surplus = self.len.load(Relaxed).saturating_sub(kept);
        core::iter::from_fn(|| self.pop()).take(surplus).map(|(address, _)| address)
    }
}

/// One reader's stacks. It starts closed, so that its first use takes the lock.
#[derive(Zeroable)]
#[repr(C, align(128))]
pub(super) struct Stacks {
    is_open: AtomicBool,
    is_busy: AtomicBool,
    /// What its reader puts in the marks of the blocks that it allocates. Relaxed, like the next: only
    /// that reader uses it.
    pub(super) tag: AtomicU16,
    /// The tag of the blocks that it may free without an atomic instruction, or 0.
    pub(super) bias: AtomicU16,
    pub(super) by_class: [Stack; CLASSES],
}

impl Stacks {
    /// Lends a stack to its owner, without the lock.
    #[inline]
    pub(super) fn with<'s, T>(
        &'s self,
        class: usize,
        work: impl FnOnce(&'s Stack) -> Option<T>,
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
