//! Forked children.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A forked process, which is killed when this is dropped or the thread that forked it ends.
#[derive(Debug)]
pub struct Child(libc::pid_t);

impl Child {
    /// Runs `body` in a child, which has two minutes.
    pub fn fork(body: impl FnOnce()) -> Self {
        // SAFETY: glibc keeps its allocator usable in a child, and the child never returns.
        unsafe {
            let child = libc::fork();
            assert!(child >= 0);
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::alarm(120);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
            }
            Self(child)
        }
    }

    fn status(&self, options: i32) -> i32 {
        let mut status = -1;
        // SAFETY: it writes only `status`.
        unsafe { libc::waitpid(self.0, &mut status, options) };
        status
    }

    /// Sends it `signal`. After `SIGSTOP`, it waits until the child has stopped.
    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe { libc::kill(self.0, signal) };
        assert!(signal != libc::SIGSTOP || libc::WIFSTOPPED(self.status(libc::WUNTRACED)));
    }

    /// Waits for it, and returns whether it ended without a panic.
    pub fn succeeds(self) -> bool {
        std::mem::ManuallyDrop::new(self).status(0) == 0
    }

    /// Kills it, and checks that it had not ended by itself.
    pub fn kill(self) {
        self.signal(libc::SIGKILL);
        assert_eq!(std::mem::ManuallyDrop::new(self).status(0), libc::SIGKILL);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        self.status(0);
    }
}

/// Runs `body` in a forked child, and returns whether it ended without a panic.
pub fn in_child(body: impl FnOnce()) -> bool {
    Child::fork(body).succeeds()
}
