//! Atomics for loom that keep their layout and can start as zeroed storage.
//!
//! Each stands for one of loom's, which it finds by its address. So it starts at 0, and does not
//! move once it has been used.
#![allow(unsafe_code, dead_code, clippy::unwrap_used, reason = "it mirrors the real atomics")]

extern crate std;

use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::vec::Vec;

pub(crate) use loom::sync::atomic::fence;

type Word = Rc<loom::sync::atomic::AtomicU64>;

// loom runs all its threads on this one.
std::thread_local! {
    static SPARE: RefCell<Vec<Word>> = const { RefCell::new(Vec::new()) };
    static BY_ADDRESS: RefCell<BTreeMap<usize, Word>> = const { RefCell::new(BTreeMap::new()) };
    static HAS_BARRIER: Cell<bool> = const { Cell::new(false) };
}

/// Starts an execution. The words are made first, since loom orders each one's use after that.
pub(crate) fn reset(words: usize, has_barrier: bool) {
    SPARE.set((0..words).map(|_| Word::default()).collect());
    BY_ADDRESS.take();
    HAS_BARRIER.set(has_barrier);
}

/// The host's barrier makes this a full fence, wherever it falls.
pub(crate) fn compiler_fence(order: Ordering) {
    if HAS_BARRIER.get() {
        fence(order);
    }
}

macro_rules! atomic {
    ($name:ident, $type:ty, $from:expr) => {
        #[derive(Debug, Default, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub(crate) struct $name(core::sync::atomic::$name);

        impl $name {
            pub(crate) const fn new(value: $type) -> Self {
                assert!(value as u64 == 0);
                Self(core::sync::atomic::$name::new(value))
            }

            pub(crate) unsafe fn from_ptr<'a>(pointer: *mut $type) -> &'a Self {
                // SAFETY: the caller's promise, as for the real one.
                unsafe { &*pointer.cast() }
            }

            fn word(&self) -> Word {
                let spare = || SPARE.with_borrow_mut(Vec::pop).unwrap();
                BY_ADDRESS.with_borrow_mut(|all| Rc::clone(all.entry(self.0.as_ptr().addr()).or_insert_with(spare)))
            }

            pub(crate) fn load(&self, order: Ordering) -> $type {
                $from(self.word().load(order))
            }

            pub(crate) fn store(&self, value: $type, order: Ordering) {
                self.word().store(value as u64, order);
            }

            pub(crate) fn compare_exchange(&self, old: $type, new: $type, success: Ordering, failure: Ordering) -> Result<$type, $type> {
                self.word().compare_exchange(old as u64, new as u64, success, failure).map($from).map_err($from)
            }

            pub(crate) fn fetch_update(&self, set: Ordering, get: Ordering, mut change: impl FnMut($type) -> Option<$type>) -> Result<$type, $type> {
                let change = |old| change($from(old)).map(|new| new as u64);
                self.word().fetch_update(set, get, change).map($from).map_err($from)
            }

            atomic!(@changes $type, $from, swap fetch_add fetch_sub fetch_or fetch_and fetch_xor fetch_max);
        }
    };
    (@changes $type:ty, $from:expr, $($change:ident)*) => {
        $(pub(crate) fn $change(&self, value: $type, order: Ordering) -> $type {
            $from(self.word().$change(value as u64, order))
        })*
    };
}

atomic!(AtomicBool, bool, |word: u64| word != 0);
atomic!(AtomicU8, u8, |word: u64| word as u8);
atomic!(AtomicU16, u16, |word: u64| word as u16);
atomic!(AtomicU32, u32, |word: u64| word as u32);
atomic!(AtomicUsize, usize, |word: u64| word as usize);
