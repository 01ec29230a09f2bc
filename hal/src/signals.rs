//! Keeping the program's signal handlers out.
#![allow(unsafe_code, reason = "sets the thread's signal mask")]

use std::{mem, ptr};

/// Runs `work` with no handler able to interrupt it. A thread that it starts stays that way.
pub(crate) fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid set, and the calls write only to the sets.
    let before = unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let result = work();
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}
