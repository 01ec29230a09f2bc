//! Counting the system calls that some code makes.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::{mem, thread};

use crate::needs::listen;
use crate::until;

/// The number of each system call that `work` makes, in order. It needs a seccomp listener.
///
/// It runs `work` twice on a new thread and lists only the second run, which leaves out what a
/// thread does once, such as getting its own heap from `malloc`.
pub fn system_calls_of(work: impl Fn() + Sync) -> Vec<libc::c_long> {
    const NOT_YET: i64 = i64::MIN;
    let (listener, is_counting) = (AtomicI64::new(NOT_YET), AtomicBool::new(false));
    // The worker may be stopped while it holds a lock of `malloc`, so the list gets its room now.
    let mut calls = Vec::with_capacity(100_000);
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            work();
            // From here on, each of this thread's calls waits until it has been let through.
            listener.store(listen(libc::SECCOMP_RET_USER_NOTIF), SeqCst);
            is_counting.store(true, SeqCst);
            work();
            is_counting.store(false, SeqCst);
        });
        until(|| listener.load(SeqCst) != NOT_YET || worker.is_finished());
        let listener = i32::try_from(listener.load(SeqCst)).expect("the first run failed");
        assert!(listener >= 0, "there is no seccomp listener");
        while let Some(call) = next_call(listener) {
            if is_counting.load(SeqCst) {
                calls.push(call.data.nr.into());
            }
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
            // SAFETY: the request reads one answer.
            unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
        }
        // SAFETY: the descriptor is ours.
        unsafe { libc::close(listener) };
    });
    calls
}

/// Waits for the filtered thread's next call. It gives `None` once that thread has ended.
fn next_call(listener: i32) -> Option<libc::seccomp_notif> {
    let mut waiting = libc::pollfd { fd: listener, events: libc::POLLIN, revents: 0 };
    // SAFETY: a notification is only integers, and each call writes only what it is given.
    unsafe {
        assert_eq!(libc::poll(&mut waiting, 1, 60_000), 1);
        let mut call = mem::zeroed();
        (waiting.revents & libc::POLLIN != 0).then(|| {
            assert_eq!(libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call), 0);
            call
        })
    }
}
