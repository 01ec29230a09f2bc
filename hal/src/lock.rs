//! A lock that sleeps, and never allocates.
#![allow(unsafe_code, reason = "implements a raw lock with the futex system call")]

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pindown_core::Lock;

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;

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
            self.futex(libc::FUTEX_WAIT, AWAITED);
        }
    }

    #[cold]
    fn futex(&self, operation: i32, value: u32) {
        let (operation, forever) =
            (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<libc::timespec>());
        // SAFETY: the word is alive, and is only read. Every failure means "look again".
        unsafe { libc::syscall(libc::SYS_futex, self.0.as_ptr(), operation, value, forever) };
    }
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
        // Release: publishes the holder's work.
        if self.0.swap(FREE, Release) == AWAITED {
            self.futex(libc::FUTEX_WAKE, 1);
        }
    }
}

/// Locks a mutex whose holders do not panic, so that poison says nothing.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
