//! Proof that the program's calls reach the hooks.

use std::ffi::c_long;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::system::raw::Call;

/// How often the hooks have seen a test make each system call. Relaxed: the test's own thread will do.
static SEEN: [AtomicU32; 256] = [const { AtomicU32::new(0) }; _];
/// No mapping is this high, so every call fails and changes nothing.
const NOWHERE: usize = usize::MAX << 16;

#[inline]
pub(super) fn observe(number: c_long, call: &Call) {
    // The address tells the test's calls from those of other threads.
    if call.arguments.contains(&NOWHERE) {
        SEEN.get(number as usize).map(|seen| seen.fetch_add(1, Relaxed));
    }
}

/// Calls each function as the program would, so that a sanitizer or a preloaded library that goes
/// round libc is found out. `brk` is left out, since any call of it would race with `malloc`.
/// The error is the function that failed.
pub(super) fn run() -> Result<(), &'static str> {
    let nowhere = ptr::without_provenance_mut(NOWHERE);
    // SAFETY: see `NOWHERE`. With a length, or as `mmap`'s address, a sanitizer would act on it.
    let calls: [(_, _, &dyn Fn()); 7] = unsafe {
        [
            ("munmap", libc::SYS_munmap, &|| _ = libc::munmap(nowhere, 0)),
            ("mmap", libc::SYS_mmap, &|| {
                _ = libc::mmap(ptr::null_mut(), 0, 0, libc::MAP_PRIVATE, -1, NOWHERE as _)
            }),
            ("mremap", libc::SYS_mremap, &|| _ = libc::mremap(nowhere, 0, 0, 0)),
            ("madvise", libc::SYS_madvise, &|| _ = libc::madvise(nowhere, 0, libc::MADV_NORMAL)),
            ("mprotect", libc::SYS_mprotect, &|| _ = libc::mprotect(nowhere, 0, libc::PROT_READ)),
            ("shmat", libc::SYS_shmat, &|| _ = libc::shmat(-1, nowhere, 0)),
            ("shmdt", libc::SYS_shmdt, &|| _ = libc::shmdt(nowhere)),
        ]
    };
    calls.into_iter().try_for_each(|(name, system_call, call)| {
        let seen = || SEEN.get(system_call as usize).map(|seen| seen.load(Relaxed));
        let before = seen();
        call();
        if seen() == before { Err(name) } else { Ok(()) }
    })
}
