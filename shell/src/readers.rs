//! Gives each thread a small number, which names its slots in every cache.
#![allow(unsafe_code, reason = "vouches that a number has one thread")]

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use pindown_core::cache::Reader;
use pindown_hal::{AtThreadExit, host};

/// Further threads count their leases, which is slower.
pub(crate) const MAX_READERS: usize = 1024;

const UNASSIGNED: usize = usize::MAX;
const GOES_WITHOUT: usize = usize::MAX - 1;

/// For each number, the identity of the thread that has it, or 0.
static OWNERS: [AtomicUsize; MAX_READERS] = [const { AtomicUsize::new(0) }; _];
/// For each number, who keeps blocks for it. Only its thread locks the list, and it never waits.
static KEEPERS: [Mutex<Vec<Weak<dyn KeepsBlocks>>>; MAX_READERS] =
    [const { Mutex::new(Vec::new()) }; _];
static AT_EXIT: AtThreadExit = AtThreadExit::new(return_number);
/// By a hash of a thread's identity, its `base` plus its number, unless another's entry is there.
/// Relaxed: a thread can use only an entry that it stored itself.
static DIRECTORY: [AtomicUsize; 1 << 12] = [const { AtomicUsize::new(0) }; _];

thread_local! {
    /// It has no destructor, so that reading it is one instruction.
    static NUMBER: Cell<usize> = const { Cell::new(UNASSIGNED) };
}

/// Keeps free blocks for each thread.
pub(crate) trait KeepsBlocks: Send + Sync {
    /// Takes back those of the calling thread, which is about to exit.
    fn take_back(&self);
}

fn return_number() {
    let Some((owner, keepers)) = OWNERS.get(number()).zip(KEEPERS.get(number())) else { return };
    let keepers = keepers.try_lock().map(|mut it| std::mem::take(&mut *it)).unwrap_or_default();
    keepers.iter().filter_map(Weak::upgrade).for_each(|keeper| keeper.take_back());
    let (entry, base) = own_entry();
    let _ = entry.compare_exchange(base + NUMBER.replace(GOES_WITHOUT), 0, Relaxed, Relaxed);
    // Release: this thread's use of the slots comes before the next owner's.
    owner.store(0, Release);
}

/// The calling thread's number, which is past the end of any cache's slots if it has none.
#[inline]
fn number() -> usize {
    NUMBER.get()
}

/// The calling thread's reader.
#[inline]
pub(crate) fn current() -> Reader {
    // SAFETY: a number that names slots is this thread's alone until it exits.
    unsafe { Reader::new(number()) }
}

/// The calling thread's place in the directory, and its base. Identities are multiples of 8, so the
/// bases of two living threads are at least `MAX_READERS` apart.
#[inline]
fn own_entry() -> (&'static AtomicUsize, usize) {
    let identity = host::thread_identity();
    let hash = (identity as u32).wrapping_mul(0x9E37_79B9) >> 20;
    (&DIRECTORY[hash as usize], identity.wrapping_mul(MAX_READERS / 8))
}

/// The directory's address. `pindown_hit.h` repeats `current_in_library`, so see `HitLayout::VERSION`.
pub(crate) fn directory() -> usize {
    DIRECTORY.as_ptr().expose_provenance()
}

/// The calling thread's reader or none, for a shared library, where reading a thread-local is a
/// call.
#[inline]
pub(crate) fn current_in_library() -> Reader {
    let (entry, base) = own_entry();
    // SAFETY: as in `current`. Any other thread's entry gives a number that names no slots.
    unsafe { Reader::new(entry.load(Relaxed).wrapping_sub(base)) }
}

/// The calling thread's reader, after giving the thread a number if it is due one.
#[inline]
pub(crate) fn assigned() -> Reader {
    if number() == UNASSIGNED {
        assign();
    }
    current()
}

/// Assigns the calling thread its reader, and has `keeper` told when the thread exits.
pub(crate) fn assigned_for<K: KeepsBlocks + 'static>(keeper: &Arc<K>) -> Reader {
    let reader = assigned();
    if let Some(mut keepers) = KEEPERS.get(number()).and_then(|it| it.try_lock().ok())
        && !keepers.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(keeper)))
    {
        keepers.retain(|known| known.strong_count() != 0);
        // Otherwise its blocks stay until the keeper runs short.
        if keepers.try_reserve(1).is_ok() {
            keepers.push(Arc::<K>::downgrade(keeper));
        }
    }
    reader
}

#[cold]
fn assign() {
    // First, because arranging for the destructor may allocate, and the allocator may call back.
    NUMBER.set(GOES_WITHOUT);
    if !AT_EXIT.arm() {
        return NUMBER.set(UNASSIGNED);
    }
    // A thread whose first call is in libc's last round of destructors never returns its number. The
    // next with its identity takes it over. Relaxed: libc orders the threads that share an identity.
    let me = host::thread_identity();
    let inherited = OWNERS.iter().position(|owner| owner.load(Relaxed) == me);
    // Acquire: pairs with `return_number`. The relaxed load only saves a write.
    let claim = |owner: &AtomicUsize| {
        owner.load(Relaxed) == 0 && owner.compare_exchange(0, me, Acquire, Relaxed).is_ok()
    };
    if let Some(number) = inherited.or_else(|| OWNERS.iter().position(claim)) {
        NUMBER.set(number);
        let (entry, base) = own_entry();
        entry.store(base + number, Relaxed);
    }
}
