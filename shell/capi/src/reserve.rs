//! Memory for when `malloc` has none, since Rust would abort the program.
//!
//! A call that has begun finishes on a reserve. A call that would keep memory first asks whether
//! there is any, and otherwise fails with `ENOMEM`, so the reserve does not run out.
#![allow(unsafe_code, reason = "is the library's allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pindown_core::heap::{Heap, Strategy};
use pindown_core::{Arena, OutOfMemory, Source};
use pindown_hal::{Anonymous, locked};

use crate::boundary::{Failure, Outcome, failure};

/// Below glibc's threshold for a mapping of its own, which freeing a larger block would raise.
const PIECE: usize = 64 << 10;

static mut BYTES: [MaybeUninit<u8>; 4 * PIECE] = [MaybeUninit::uninit(); _];
// SAFETY: nothing else names the array.
static ARENA: Arena<'static> = Arena::new(unsafe { (&raw mut BYTES).as_mut_unchecked() });
static HEAP: Mutex<Heap<Spare, Spare>> =
    Mutex::new(Heap::new(Strategy::Tlsf, Spare, Spare, PIECE / 2));

/// The bytes that the heap has lent, and the bounds of all that it ever has. They change under its
/// lock. Relaxed: whoever frees a block has it from after they took it in.
static LENT: AtomicUsize = AtomicUsize::new(0);
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

/// The static array, and after that the kernel, which may have memory when `malloc` does not.
struct Spare;

// SAFETY: every call goes to a source that keeps the promise, and a piece goes back to its own.
unsafe impl Source for Spare {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        ARENA.acquire(layout).or_else(|_| Anonymous.acquire(layout))
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        let is_static = piece.addr().get().wrapping_sub((&raw const BYTES).addr()) < 4 * PIECE;
        // SAFETY: the caller's promise.
        unsafe {
            if is_static { ARENA.release(piece, layout) } else { Anonymous.release(piece, layout) }
        }
    }
}

#[cold]
fn borrow(layout: Layout) -> Option<NonNull<u8>> {
    let mut heap = locked(&HEAP);
    let offset = heap.allocate(layout.size(), layout.align()).ok()?;
    let block = heap.address(offset)?;
    LOWEST.fetch_min(block.addr().get(), Relaxed);
    HIGHEST.fetch_max(block.addr().get(), Relaxed);
    LENT.fetch_add(layout.size(), Relaxed);
    Some(block)
}

/// Whether the reserve may have lent `block`. It takes no lock, which a forked child may find held.
#[inline]
fn may_have_lent(block: *mut u8) -> bool {
    LENT.load(Relaxed) != 0
        && (LOWEST.load(Relaxed)..=HIGHEST.load(Relaxed)).contains(&block.addr())
}

/// Returns whether the block was the reserve's.
#[cold]
fn give_back(block: *mut u8, layout: Layout) -> bool {
    let mut heap = locked(&HEAP);
    heap.offset_of(block.addr()).is_some_and(|offset| heap.free(offset).is_ok()) && {
        LENT.fetch_sub(layout.size(), Relaxed);
        heap.trim();
        true
    }
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: each block is `malloc`'s or the heap's, fits its layout, and goes back where it came from.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = NonNull::new(unsafe { System.alloc(layout) });
        block.or_else(|| borrow(layout)).map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !(may_have_lent(block) && give_back(block, layout)) {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(block, layout) }
        }
    }
}

/// Fails unless `malloc` has `bytes`, for a call that needs about that much.
pub(crate) fn require(bytes: usize) -> Outcome {
    /// Holds each piece while it asks for the next.
    fn has(pieces: usize) -> bool {
        // SAFETY: the block is only freed. The hint keeps the compiler from leaving the pair out.
        unsafe {
            let piece = std::hint::black_box(libc::malloc(PIECE));
            let has_all = !piece.is_null() && (pieces <= 1 || has(pieces - 1));
            libc::free(piece);
            has_all
        }
    }
    if has(bytes.div_ceil(PIECE)) { Ok(()) } else { Err(shortage()) }
}

/// Fails if the reserve is in use and `malloc` is still short, for a call that keeps a little.
#[inline]
pub(crate) fn require_a_little() -> Outcome {
    if LENT.load(Relaxed) < PIECE / 4 { Ok(()) } else { require(1) }
}

#[cold]
fn shortage() -> Failure {
    failure(libc::ENOMEM, "malloc has no memory; free some, or raise ulimit -v")
}
