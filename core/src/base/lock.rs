//! The lock, as a type that the embedder chooses.
#![allow(unsafe_code, reason = "a raw lock is trusted to exclude")]

use spin::mutex::SpinMutex;

/// Mutual exclusion without the data.
///
/// The core holds a lock only to update its own metadata, never across a call to a
/// [`Registrar`](crate::Registrar). [`conformance::lock`](crate::conformance::lock) checks an
/// implementation.
///
/// # Safety
/// At most one thread holds it at a time, and each `unlock` happens before the next holder's start.
pub unsafe trait Lock: Send + Sync {
    /// A lock that nobody holds.
    const UNLOCKED: Self;

    /// Waits for the lock and takes it.
    fn lock(&self);

    /// Takes the lock if it is free, and returns whether it did.
    fn try_lock(&self) -> bool;

    /// Gives the lock up.
    ///
    /// # Safety
    /// The calling thread holds it.
    unsafe fn unlock(&self);
}

/// The default [`Lock`]. Where threads outnumber processors, use one that sleeps.
#[derive(Debug)]
pub struct SpinLock(SpinMutex<()>);

// SAFETY: the spin mutex excludes, and stays locked while its guard is forgotten.
unsafe impl Lock for SpinLock {
    const UNLOCKED: Self = Self(SpinMutex::new(()));

    #[inline]
    fn lock(&self) {
        core::mem::forget(self.0.lock());
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock().map(core::mem::forget).is_some()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller holds the lock, through a guard that was forgotten.
        unsafe { self.0.force_unlock() }
    }
}

pub(crate) type Mutex<L, T> = lock_api::Mutex<Raw<L>, T>;
pub(crate) type MutexGuard<'m, L, T> = lock_api::MutexGuard<'m, Raw<L>, T>;

/// Keeps `lock_api` and its version out of the public interface.
pub(crate) struct Raw<L>(L);

// SAFETY: `Lock` makes the same promise.
unsafe impl<L: Lock> lock_api::RawMutex for Raw<L> {
    const INIT: Self = Self(L::UNLOCKED);
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        self.0.lock();
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}
