//! Locks that sleep, and never allocate.
//!
//! They unlock with a load and a plain store, since an atomic exchange would double their cost. A thread
//! that asks to be woken just between those two is not, so no sleep is longer than `LONGEST_SLEEP`.
#![allow(unsafe_code, reason = "implements a raw lock with the futex system call")]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use pindown_core::Lock;

use crate::system::raw::raw;

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// A [`Lock`] for hosts where threads outnumber processors.
///
/// Waiting does not allocate, as it does with `parking_lot`, so an allocator may take it.
#[derive(Debug)]
pub struct FutexLock(AtomicU32);

impl FutexLock {
    #[cold]
    fn wait(&self) {
        for _ in 0..100 {
            // Relaxed: only a hint that trying is worthwhile.
            if self.0.load(Relaxed) == FREE && self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        // Acquire: pairs with `unlock`.
        while self.0.swap(AWAITED, Acquire) != FREE {
            let _ = sleep(&self.0, AWAITED, Some(&after(LONGEST_SLEEP)));
        }
    }
}

/// Sleeps while `word` is `value`, but not past `limit` on the monotonic clock. It may return early.
#[cold]
pub(crate) fn sleep(
    word: &AtomicU32,
    value: u32,
    limit: Option<&libc::timespec>,
) -> io::Result<usize> {
    let wait = (libc::FUTEX_WAIT_BITSET | libc::FUTEX_PRIVATE_FLAG) as usize;
    let limit = limit.map_or(0, |limit| ptr::from_ref(limit).expose_provenance());
    // SAFETY: the word and the limit are alive, and are only read.
    unsafe {
        raw(
            libc::SYS_futex,
            [word.as_ptr().expose_provenance(), wait, value as usize, limit, 0, usize::MAX],
        )
    }
}

/// The time on the monotonic clock when `delay`, which is under a second, will have passed.
pub(crate) fn after(delay: Duration) -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    let arguments = [libc::CLOCK_MONOTONIC as usize, (&raw mut now).expose_provenance()];
    // SAFETY: it only fills `now`.
    let _ = unsafe { raw(libc::SYS_clock_gettime, arguments) };
    let nanoseconds = now.tv_nsec + libc::c_long::from(delay.subsec_nanos() as i32);
    libc::timespec {
        tv_sec: now.tv_sec + nanoseconds / 1_000_000_000,
        tv_nsec: nanoseconds % 1_000_000_000,
    }
}

#[cold]
pub(crate) fn wake_one(word: &AtomicU32) {
    let wake = (libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG) as usize;
    // SAFETY: it touches no memory.
    let _ = unsafe { raw(libc::SYS_futex, [word.as_ptr().expose_provenance(), wake, 1]) };
}

// SAFETY: only the thread that moves the word away from `FREE` holds the lock.
unsafe impl Lock for FutexLock {
    const UNLOCKED: Self = Self(AtomicU32::new(FREE));

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        // Acquire: pairs with `unlock`.
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // Relaxed: only a hint that someone sleeps. Release: publishes the holder's work.
        let held = self.0.load(Relaxed);
        self.0.store(FREE, Release);
        if held == AWAITED {
            wake_one(&self.0);
        }
    }
}

/// A lock for hooks, which may have interrupted its holder, or run while a collector has stopped it.
///
/// `try_lock` gives a holder that is running or runnable the chance to finish, and never sleeps.
#[derive(Debug)]
pub(crate) struct HookLock(FutexLock);

impl HookLock {
    #[cold]
    fn try_again(&self) -> bool {
        const SPINS: u32 = 200;
        const YIELDS: u32 = 4;
        (0..SPINS + YIELDS).any(|round| {
            if round < SPINS {
                std::hint::spin_loop()
            } else {
                std::thread::yield_now()
            }
            // Relaxed: only a hint that trying is worthwhile.
            self.0.0.load(Relaxed) == FREE && self.0.try_lock()
        })
    }
}

// SAFETY: it is the lock inside.
unsafe impl Lock for HookLock {
    const UNLOCKED: Self = Self(FutexLock::UNLOCKED);

    fn lock(&self) {
        self.0.lock();
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock() || self.try_again()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.unlock() };
    }
}

/// Locks a mutex whose holders do not panic, so that poison says nothing.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
