//! Gives each thread a small number, which names its slots in every cache.
#![allow(unsafe_code, reason = "vouches that a number has one thread")]

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};

use pindown_core::cache::Reader;
use pindown_hal::{AtThreadExit, host};

/// Further threads count their leases, which is slower.
pub(crate) const MAX_READERS: usize = 1024;

const UNASSIGNED: usize = usize::MAX;
const GOES_WITHOUT: usize = usize::MAX - 1;

static IS_TAKEN: [AtomicBool; MAX_READERS] = [const { AtomicBool::new(false) }; _];
/// For each number, who keeps blocks for it. Only its thread locks the list, and it never waits.
static KEEPERS: [Mutex<Vec<Weak<dyn KeepsBlocks>>>; MAX_READERS] =
    [const { Mutex::new(Vec::new()) }; _];
static AT_EXIT: AtThreadExit = AtThreadExit::new(return_number);

/// The identity of each thread that has a number, and that number, for code in which reading a
/// thread-local is a call. A thread's entry is the first from its hash on that was free, so there is one
/// for each, and the last stays `UNUSED`. `pindown_hit.h` repeats `own_entry`.
pub(crate) static DIRECTORY: [[AtomicUsize; 2]; (1 << HASH_BITS) + MAX_READERS] =
    [const { [const { AtomicUsize::new(UNUSED) }; 2] }; _];
const HASH_BITS: u32 = 12;
/// What an entry may hold in place of an identity. A search goes on past all but the first.
const UNUSED: usize = 0;
const VACATED: usize = 1;
const CLAIMED: usize = 2;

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
    let number = NUMBER.get();
    let Some((is_taken, keepers)) = IS_TAKEN.get(number).zip(KEEPERS.get(number)) else { return };
    let keepers = keepers.try_lock().map(|mut it| std::mem::take(&mut *it)).unwrap_or_default();
    keepers.iter().filter_map(Weak::upgrade).for_each(|keeper| keeper.take_back());
    NUMBER.set(GOES_WITHOUT);
    // Release, twice: this thread's use of the entry and of the slots comes before the next owner's.
    own_entry().inspect(|[thread, _]| thread.store(VACATED, Release));
    is_taken.store(false, Release);
}

/// The calling thread's reader.
#[inline]
pub(crate) fn current() -> Reader {
    // SAFETY: a number that names slots is this thread's alone until it exits.
    unsafe { Reader::new(NUMBER.get()) }
}

/// Whether the calling thread has pinned or allocated.
pub(crate) fn has_number() -> bool {
    NUMBER.get() != UNASSIGNED
}

#[inline(always)]
fn hash(identity: usize) -> usize {
    identity.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - HASH_BITS)
}

#[inline(always)]
fn own_entry() -> Option<&'static [AtomicUsize; 2]> {
    let me = host::thread_identity();
    let mut place = hash(me);
    loop {
        // Relaxed: a thread finds only what it stored, or what one with the same identity did, which libc orders before it.
        match DIRECTORY.get(place)?[0].load(Relaxed) {
            found if found == me => return DIRECTORY.get(place),
            UNUSED => return None,
            _ => (place, ()) = (place + 1, std::hint::cold_path()),
        }
    }
}

/// The calling thread's reader or none, for a shared library.
#[inline(always)]
pub(crate) fn current_in_library() -> Reader {
    // SAFETY: as in `current`. Relaxed: as in `own_entry`.
    own_entry().map_or(Reader::SHARED, |[_, number]| unsafe { Reader::new(number.load(Relaxed)) })
}

/// The calling thread's reader, after giving the thread a number if it is due one.
#[inline]
pub(crate) fn assigned() -> Reader {
    if NUMBER.get() == UNASSIGNED {
        assign();
    }
    current()
}

/// Assigns the calling thread its reader, and has `keeper` told when the thread exits.
pub(crate) fn assigned_for<K: KeepsBlocks + 'static>(keeper: &Arc<K>) -> Reader {
    let reader = assigned();
    if let Some(mut keepers) = KEEPERS.get(NUMBER.get()).and_then(|it| it.try_lock().ok())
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
    // next with its identity takes it over. Relaxed: as in `own_entry`.
    if let Some([_, number]) = own_entry() {
        return NUMBER.set(number.load(Relaxed));
    }
    // Acquire, twice: pairs with `return_number`. The relaxed load only saves a write.
    let take = |it: &AtomicBool| !it.load(Relaxed) && !it.swap(true, Acquire);
    let claim = |[thread, _]: &&[AtomicUsize; 2]| {
        thread.fetch_update(Acquire, Relaxed, |it| (it <= VACATED).then_some(CLAIMED)).is_ok()
    };
    let (Some(number), me) = (IS_TAKEN.iter().position(take), host::thread_identity()) else {
        return;
    };
    NUMBER.set(number);
    if let Some([thread, place]) = DIRECTORY.iter().skip(hash(me)).take(MAX_READERS).find(claim) {
        place.store(number, Relaxed);
        // Release: a child that is forked meanwhile never finds the identity beside an older number.
        thread.store(me, Release);
    }
}
