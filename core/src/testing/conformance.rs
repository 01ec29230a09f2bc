//! Checks that an implementation of one of the core's traits behaves as the core expects.
//!
//! They need no test harness, so they also run on bare metal.
#![allow(unsafe_code, reason = "exercises the traits' unsafe methods")]

use core::alloc::Layout;

pub use crate::base::error::Violation;
use crate::base::error::require;
use crate::shared::{Attachment, SLOTS};
use crate::sync::{AtomicU8, Relaxed};
use crate::{Access, DeviceError, Lock, PageSize, Registrar, Source, Span};

/// Checks a [`Registrar`] that can hold three more regions. `memory` is at least four whole
/// writable pages, and `hole` is whole pages that are not mapped.
pub fn registrar<R: Registrar>(
    registrar: &R,
    page_size: PageSize,
    memory: Span,
    hole: Span,
) -> Result<(), Violation> {
    let page = page_size.bytes();
    let is_usable = memory.len() / page >= 4 && memory.to_pages(page_size) == Some(memory);
    require(is_usable, "the suite is given four whole pages")?;
    let pages = |first, count| {
        Span::stored(memory.start() + first * page, memory.start() + (first + count) * page)
    };
    let register = |pages, access| {
        let key = registrar.register(pages, access);
        key.map(|key| (key, pages)).or(Err(Violation("mapped pages can be registered")))
    };
    let deregister = |(key, pages)| {
        // SAFETY: each pair comes from `register`, and is passed here once.
        require(unsafe { registrar.deregister(key, pages) }.is_ok(), "a key can be deregistered")
    };

    let limits = registrar.limits();
    require(
        limits.max_regions >= 3 && limits.max_region_bytes >= 4 * page,
        "the limits leave room",
    )?;
    require(registrar.check(memory).is_ok(), "`check` passes mapped pages")?;
    for bits in 0..=Access::all().bits() {
        deregister(register(pages(0, 4), Access::from_bits_retain(bits).with_implied())?)?;
    }

    for first_to_go in 0..3 {
        let mut regions = [
            register(pages(0, 3), Access::LOCAL_WRITE)?,
            register(pages(0, 3), Access::LOCAL_WRITE)?,
            register(pages(2, 2), Access::REMOTE_READ)?,
        ];
        regions.rotate_left(first_to_go);
        regions.into_iter().try_for_each(deregister)?;
    }

    // More rounds than a small table has keys, so that neither path can leak one.
    for _ in 0..limits.max_regions.min(256) + 1 {
        match registrar.register(hole, Access::LOCAL_WRITE) {
            Ok(key) => return deregister((key, hole)).and(Err(Violation("a hole is refused"))),
            Err(error) => require(error == DeviceError::BadAddress, "a hole is a bad address")?,
        }
        deregister(register(pages(1, 1), Access::LOCAL_WRITE)?)?;
    }
    Ok(())
}

/// Checks a [`Source`] that has 32 pages to spare.
pub fn source<S: Source>(source: &S, page_size: PageSize) -> Result<(), Violation> {
    let page = page_size.bytes();
    let layout = |size, align| {
        Layout::from_size_align(size, align).or(Err(Violation("the page size is sane")))
    };
    let layouts = [layout(1, 1)?, layout(3 * page + 1, page)?, layout(page, 8 * page)?];
    // The second round sees whether memory that was used comes back zeroed.
    for _ in 0..2 {
        let mut pieces = [core::ptr::NonNull::dangling(); 3];
        for (piece, layout) in pieces.iter_mut().zip(layouts) {
            *piece = source.acquire(layout).or(Err(Violation("a small piece can be had")))?;
            require(piece.addr().get() % layout.align() == 0, "a piece is aligned")?;
            // SAFETY: the source promises that the piece is ours, and initialised.
            let bytes = unsafe { core::slice::from_raw_parts_mut(piece.as_ptr(), layout.size()) };
            require(
                bytes.iter().all(|&byte| byte == 0),
                "a piece is zeroed and overlaps no other",
            )?;
            bytes.fill(0xA5);
        }
        for (piece, layout) in pieces.into_iter().zip(layouts) {
            // SAFETY: acquired above with this layout, and not used again.
            unsafe { source.release(piece, layout) };
        }
    }
    require(source.acquire(layout(0, 1)?).is_err(), "an empty piece is an error")?;
    let absurd = layout(isize::MAX as usize - 8 * page, page)?;
    require(source.acquire(absurd).is_err(), "an impossible size is an error")
}

/// Checks an [`Attachment`]. `attach` makes another of the same memory each time that it is called.
pub fn attachment<A: Attachment>(mut attach: impl FnMut() -> A) -> Result<(), Violation> {
    let (first, second) = (attach(), attach());
    let (slot, len) = (second.slot(), first.memory().len());
    require(len != 0 && second.memory().len() == len, "each attachment has all of the memory")?;
    require(
        first.memory().addr().get().is_multiple_of(first.alignment()),
        "the memory is aligned",
    )?;
    require(first.slot() != slot && first.slot().max(slot) < SLOTS, "each has a slot of its own")?;
    // SAFETY: the byte is inside the memory, which is used only through atomics.
    let [mine, theirs] = [&first, &second]
        .map(|it| unsafe { AtomicU8::from_ptr(it.memory().cast::<u8>().add(len - 1).as_ptr()) });
    // Relaxed: there is one thread.
    let old = mine.fetch_xor(1, Relaxed);
    require(theirs.swap(old, Relaxed) == old ^ 1, "one sees what another writes")?;
    require(first.is_held(slot) && second.is_held(first.slot()), "a slot is seen to be held")?;
    drop(second);
    require(!first.is_held(slot), "a slot is given up with its attachment")?;
    require(first.wait(0), "a wait does not end at once")
}

/// Checks a [`Lock`]. `run` calls its argument once on each of as many threads as it likes, waits
/// for them, and returns how many there were.
pub fn lock<L: Lock>(run: impl FnOnce(&(dyn Fn() + Sync)) -> usize) -> Result<(), Violation> {
    const ROUNDS: usize = 20_000;
    let counter = crate::base::lock::Mutex::<L, usize>::new(0);
    let guard = counter.try_lock();
    require(guard.is_some(), "a new lock is free")?;
    require(counter.try_lock().is_none(), "a held lock cannot be taken")?;
    drop(guard);

    let threads = run(&|| {
        for _ in 0..ROUNDS {
            let mut guard = counter.lock();
            let seen = core::hint::black_box(*guard);
            core::hint::spin_loop();
            *guard = seen + 1;
        }
    });
    let total = counter.try_lock().map(|guard| *guard);
    require(total == Some(threads * ROUNDS), "threads exclude each other and leave the lock free")
}
