//! Gives each thread a small number, which names its slots in every cache.
#![allow(unsafe_code, reason = "vouches that a number has one thread")]

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicUsize};
use std::sync::{Arc, Weak};

use pindown_core::cache::Reader;
use pindown_hal::host;

/// Further threads count their leases, which is slower.
pub(crate) const MAX_READERS: usize = 1024;

const UNASSIGNED: usize = usize::MAX;
const GOES_WITHOUT: usize = usize::MAX - 1;

/// The identity of the thread that has each number, or 0.
static OWNERS: [AtomicUsize; MAX_READERS] = [const { AtomicUsize::new(0) }; _];
/// By a hash of a thread's identity, the number that it probably has. Relaxed: it is only a hint.
static GUESSES: [AtomicU16; 1 << 12] = [const { AtomicU16::new(0) }; _];

thread_local! {
    /// It has no destructor, so that reading it is one instruction.
    static NUMBER: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static AT_EXIT: ReturnNumber = const { ReturnNumber(RefCell::new(Vec::new())) };
}

/// Keeps free blocks for each thread.
pub(crate) trait KeepsBlocks {
    /// Takes back those of the calling thread, which is about to exit.
    fn take_back(&self);
}

struct ReturnNumber(RefCell<Vec<Weak<dyn KeepsBlocks>>>);

impl Drop for ReturnNumber {
    fn drop(&mut self) {
        self.0.take().iter().filter_map(Weak::upgrade).for_each(|keeper| keeper.take_back());
        if let Some(owner) = OWNERS.get(NUMBER.replace(GOES_WITHOUT)) {
            // Release: this thread's use of the slots comes before the next owner's.
            owner.store(0, Release);
        }
    }
}

/// The calling thread's number, which is past the end of any cache's slots if it has none.
#[inline(always)]
fn number() -> usize {
    NUMBER.get()
}

/// The calling thread's reader.
#[inline(always)]
pub(crate) fn current() -> Reader {
    // SAFETY: a number that names slots is this thread's alone until it exits.
    unsafe { Reader::new(number()) }
}

#[inline(always)]
fn guess_for(identity: usize) -> &'static AtomicU16 {
    &GUESSES[((identity as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 52) as usize]
}

/// The same or no reader, for a shared library, where reading a thread-local is a call.
#[inline(always)]
pub(crate) fn current_in_library() -> Reader {
    let identity = host::thread_identity();
    let number = usize::from(guess_for(identity).load(Relaxed)) % MAX_READERS;
    // Relaxed: no other living thread stores this identity.
    match OWNERS[number].load(Relaxed) == identity {
        // SAFETY: as in `current`.
        true => unsafe { Reader::new(number) },
        false => Reader::SHARED,
    }
}

/// The same as `current`, after giving the thread a number if it is due one.
#[inline]
pub(crate) fn assigned() -> Reader {
    if number() == UNASSIGNED {
        assign();
    }
    current()
}

/// The same, and has `keeper` told when the thread exits.
pub(crate) fn assigned_for<K: KeepsBlocks + 'static>(keeper: &Arc<K>) -> Reader {
    let reader = assigned();
    let _ = AT_EXIT.try_with(|at_exit| {
        let Ok(mut keepers) = at_exit.0.try_borrow_mut() else { return };
        if !keepers.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(keeper))) {
            keepers.retain(|known| known.strong_count() != 0);
            keepers.push(Arc::<K>::downgrade(keeper));
        }
    });
    reader
}

#[cold]
fn assign() {
    // First, because arranging for the destructor allocates, and the allocator may call back.
    NUMBER.set(GOES_WITHOUT);
    if AT_EXIT.try_with(|_| ()).is_ok() {
        let identity = host::thread_identity();
        // Acquire: pairs with `ReturnNumber`. The relaxed load only saves a write.
        let claim = |owner: &AtomicUsize| {
            owner.load(Relaxed) == 0
                && owner.compare_exchange(0, identity, Acquire, Relaxed).is_ok()
        };
        NUMBER.set(OWNERS.iter().position(claim).unwrap_or(GOES_WITHOUT));
        guess_for(identity).store(number() as u16, Relaxed);
    }
}
