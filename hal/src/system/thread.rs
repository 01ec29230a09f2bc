//! What `std`'s threads lack.
#![allow(unsafe_code, reason = "calls pthreads")]

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, mem, ptr};

/// A thread that can be started in a forked child. Dropping it lets the thread run on.
///
/// One of `std`'s cannot: it takes a lock as it starts, which a thread of the parent may have held.
#[derive(Debug)]
pub(crate) struct Thread(libc::pthread_t);

impl Thread {
    /// Starts a thread. `name` has at most 15 bytes.
    pub(crate) fn spawn<F: FnOnce() + Send + 'static>(
        name: &'static CStr,
        work: F,
    ) -> io::Result<Self> {
        extern "C" fn start<F: FnOnce()>(given: *mut c_void) -> *mut c_void {
            // SAFETY: it is the box from below, and the name ends in a zero.
            let work = unsafe {
                let (name, work) = *Box::from_raw(given.cast::<(&CStr, F)>());
                libc::pthread_setname_np(libc::pthread_self(), name.as_ptr());
                work
            };
            let _ = catch_unwind(AssertUnwindSafe(work));
            ptr::null_mut()
        }
        let (given, mut thread) = (Box::into_raw(Box::new((name, work))), MaybeUninit::uninit());
        // SAFETY: on success the thread owns the box and the id is set. Otherwise the box is ours.
        unsafe {
            match libc::pthread_create(thread.as_mut_ptr(), ptr::null(), start::<F>, given.cast()) {
                0 => Ok(Self(thread.assume_init())),
                code => {
                    drop(Box::from_raw(given));
                    Err(io::Error::from_raw_os_error(code))
                }
            }
        }
    }

    pub(crate) fn join(self) {
        // SAFETY: the thread has been neither joined nor detached, and will not be again.
        unsafe { libc::pthread_join(ManuallyDrop::new(self).0, ptr::null_mut()) };
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: as in `join`.
        unsafe { libc::pthread_detach(self.0) };
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
}

/// A guard that makes `pthread_cancel` of the calling thread wait. Unwinding through Rust would
/// abort.
pub(crate) struct Uncancellable(i32);

impl Uncancellable {
    pub(crate) fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: i32 = 1;
        let mut before = 0;
        // SAFETY: it writes only `before`.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
        Self(before)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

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
