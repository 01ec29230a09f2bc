//! Locks that sleep, and never allocate.
//!
//! They unlock with a load and a plain store, since an atomic exchange would double their cost. A thread
//! that asks to be woken just between those two is not, so no sleep is longer than `LONGEST_SLEEP`.
#![allow(unsafe_code, reason = "implements a raw lock with the futex system call")]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use pindown_core::Lock;

use crate::host;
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

/// Frees a lock's word, and returns what it was a moment before.
#[inline]
fn release(word: &AtomicU32) -> u32 {
    // Relaxed: only a hint that someone sleeps. Release: publishes the holder's work.
    let held = word.load(Relaxed);
    word.store(FREE, Release);
    held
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
        if release(&self.0) == AWAITED {
            wake_one(&self.0);
        }
    }
}

/// A lock for hooks, which may run in a signal handler or while other threads are stopped.
///
/// `try_lock` waits, but fails at once if the calling thread holds the lock, and after a quarter of a
/// second if another does. From then until that one lets go, nobody waits.
#[derive(Debug)]
pub(crate) struct BoundedLock {
    /// `FREE`, or the holder's tag. Its lowest bit says that a thread may be asleep.
    word: AtomicU32,
    /// Relaxed: it guards no memory.
    is_stuck: AtomicBool,
}

impl BoundedLock {
    const SLEEPER: u32 = 1;
    const PATIENCE: Duration = Duration::from_millis(250);

    /// Threads lie much further apart than 64 bytes. Two with one tag only fail to wait.
    #[inline]
    fn own_tag() -> u32 {
        ((host::thread_identity() >> 6) as u32) << 2 | 2
    }

    #[cold]
    fn wait(&self, tag: u32) -> bool {
        let (mut claim, mut deadline) = (tag, None);
        for round in 0_u64.. {
            // Acquire: pairs with `unlock`.
            let Err(held) = self.word.compare_exchange(FREE, claim, Acquire, Relaxed) else {
                return true;
            };
            if held & !Self::SLEEPER == tag || self.is_stuck.load(Relaxed) {
                break;
            }
            let awaited = held | Self::SLEEPER;
            if round < 100 {
                std::hint::spin_loop();
            // Relaxed: the flag guards no memory.
            } else if self.word.compare_exchange(held, awaited, Relaxed, Relaxed).is_ok() {
                // Having slept, it may have been woken in the place of others who still sleep.
                claim |= Self::SLEEPER;
                let (limit, end) =
                    (after(LONGEST_SLEEP), deadline.get_or_insert_with(|| after(Self::PATIENCE)));
                let _ = sleep(&self.word, awaited, Some(&limit));
                if (limit.tv_sec, limit.tv_nsec) >= (end.tv_sec, end.tv_nsec) {
                    self.is_stuck.store(self.word.load(Relaxed) == awaited, Relaxed);
                    // In the place of a wake-up that this thread may have used up.
                    wake_one(&self.word);
                    break;
                }
            }
        }
        false
    }
}

// SAFETY: only the thread that moves the word away from `FREE` holds the lock.
unsafe impl Lock for BoundedLock {
    const UNLOCKED: Self = Self { word: AtomicU32::new(FREE), is_stuck: AtomicBool::new(false) };

    fn lock(&self) {
        (0..).take_while(|_| !self.try_lock()).for_each(host::pause);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        let tag = Self::own_tag();
        // Acquire: pairs with `unlock`.
        self.word.compare_exchange(FREE, tag, Acquire, Relaxed).is_ok() || self.wait(tag)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.is_stuck.store(false, Relaxed);
        if release(&self.word) & Self::SLEEPER != 0 {
            wake_one(&self.word);
        }
    }
}

/// Locks a mutex whose holders do not panic, so that poison says nothing.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
