//! What a test needs of its host, and saying so where the host forbids it.
//!
//! Tests in other crates include this file by its path, so it uses only `libc` and `std`.

use std::io::{self, Write};
use std::{env, thread};

/// Where this variable is set, a test that cannot run fails.
const REQUIRE_ALL: &str = "TEST_REQUIRE_ALL";

/// Ends the calling test with a visible notice, unless the host allows each [`Need`] that is listed.
#[macro_export]
macro_rules! needs {
    ($($need:ident),+) => {
        if !$crate::needs::can_run(&[$($crate::needs::Need::$need),+]) {
            return;
        }
    };
}

/// Something that a container may forbid.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Making an io_uring.
    IoUring,
    /// Making a userfaultfd.
    Userfaultfd,
    /// Binding memory to a NUMA node.
    Mbind,
    /// Listening to a thread's system calls through seccomp.
    SeccompListener,
}

impl Need {
    /// Asks the kernel directly, so that no fault in pindown can keep its own tests from running.
    pub fn probe(self) -> io::Result<()> {
        const UFFD_USER_MODE_ONLY: usize = 1;
        // SAFETY: each call makes a new descriptor or acts on no memory, and the ring's
        // parameters have room for the kernel's answer.
        unsafe {
            match self {
                Self::IoUring => {
                    closed(libc::syscall(libc::SYS_io_uring_setup, 1, &mut [0_u64; 15]))
                }
                // Kernels before 5.11 do not know the flag.
                Self::Userfaultfd => {
                    closed(libc::syscall(libc::SYS_userfaultfd, UFFD_USER_MODE_ONLY))
                        .or_else(|_| closed(libc::syscall(libc::SYS_userfaultfd, 0)))
                }
                Self::Mbind => {
                    let none = 0_usize;
                    checked(libc::syscall(libc::SYS_mbind, none, none, none, none, none, none))
                        .map(drop)
                }
                // A filter cannot be removed, so it goes on a thread that ends at once.
                Self::SeccompListener => {
                    thread::spawn(|| closed(listen(libc::SECCOMP_RET_ALLOW))).join().unwrap()
                }
            }
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Userfaultfd => "userfaultfd",
            Self::Mbind => "mbind",
            Self::SeccompListener => "a seccomp listener",
        }
    }
}

/// Gives `action` to every system call of this thread, and returns the filter's listener or -1.
pub(crate) fn listen(action: u32) -> libc::c_long {
    let mut filter = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: action };
    let program = libc::sock_fprog { len: 1, filter: &raw mut filter };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is alive during the call.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(libc::SYS_seccomp, mode, flags, &program)
    }
}

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Closes the descriptor that a call has just made, or gives the call's error.
fn closed(result: libc::c_long) -> io::Result<()> {
    // SAFETY: nothing else has the descriptor.
    checked(result).map(|descriptor| _ = unsafe { libc::close(descriptor as i32) })
}

/// Whether the host allows all of `needs`. If it does not, the test is reported as not run.
pub fn can_run(needs: &[Need]) -> bool {
    let refusal =
        |need: &Need| need.probe().err().map(|error| format!("{} ({error})", need.name()));
    let refusals: Vec<_> = needs.iter().filter_map(refusal).collect();
    if !refusals.is_empty() {
        report_not_run(&refusals.join(" and "));
    }
    refusals.is_empty()
}

/// Says that the calling test lacks `what` on this host, or fails it if every test has to run.
pub fn report_not_run(what: &str) {
    // The test harness names each thread after its test.
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(env::var_os(REQUIRE_ALL).is_none(), "{REQUIRE_ALL} is set, and {test} needs {what}");
    // The harness captures what `eprintln!` writes, and hides it when the test passes.
    io::stderr().write_all(format!("NOT RUN: {test} needs {what}\n").as_bytes()).unwrap();
}
