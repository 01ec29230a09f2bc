//! Proof that this kernel reports unmaps, and shows that one is under way.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crate::host;
use crate::monitor::uffd::{Descriptor, Report};
use crate::system::memory::require_mapped;
use crate::system::raw::RawPages;
use crate::system::thread::Thread;

/// How long each step may take.
const MILLISECONDS: u32 = 10_000;

/// Returns whether the probe is sound. A kernel that has passed is not tested again.
pub(super) fn run(descriptor: Descriptor) -> io::Result<bool> {
    /// 0, or one more than the answer. Relaxed: it guards no memory.
    static VERDICT: AtomicU8 = AtomicU8::new(0);
    if VERDICT.load(Relaxed) == 0 {
        VERDICT.store(1 + u8::from(with_two_unmaps_pending(descriptor)?), Relaxed);
    }
    Ok(VERDICT.load(Relaxed) == 2)
}

/// A watched page, in the `mebibyte`th MiB if that is free. The kernel puts no mapping so low unless
/// it is asked to, so the page's hole stays a hole.
pub(super) fn watched_page(descriptor: Descriptor, mebibyte: usize) -> io::Result<RawPages> {
    let page = RawPages::map(mebibyte << 20, host::page_size().bytes())?;
    descriptor.watch(page.span())?;
    Ok(page)
}

/// Tests the probe against two unmaps at once. After a failure, closing the descriptor frees the
/// threads.
fn with_two_unmaps_pending(descriptor: Descriptor) -> io::Result<bool> {
    let finished = Arc::new(AtomicUsize::new(0));
    let start_unmap = |mebibyte| {
        let page = watched_page(descriptor, mebibyte)?;
        let (span, finished) = (page.span(), Arc::clone(&finished));
        let mut page = std::mem::ManuallyDrop::new(page);
        let unmap = move || {
            // SAFETY: it is not used again. If no thread starts, the page is leaked, since
            // unmapping it with nobody to read the report would hang.
            unsafe { std::mem::ManuallyDrop::drop(&mut page) };
            // Release and Acquire: the system call comes before the count.
            finished.fetch_add(1, Release);
        };
        let thread = Thread::spawn(c"pindown-test", unmap)?;
        // Should another mapping fill the hole, the time has served as well.
        eventually(MILLISECONDS / 10, || require_mapped(span).is_err());
        io::Result::Ok((span, thread))
    };
    let unmaps = [start_unmap(1)?, start_unmap(2)?];

    let mut was_busy = [false; 2];
    for (index, was_busy) in was_busy.iter_mut().enumerate() {
        require(descriptor.wait(MILLISECONDS as i32)?, "the kernel reports no unmaps")?;
        *was_busy = !descriptor.is_quiet();
        let report = descriptor.read();
        let is_ours = unmaps.iter().any(|&(span, _)| report == Some(Report::Unmapped(span)));
        let has_returned = || finished.load(Acquire) > index;
        require(is_ours && eventually(MILLISECONDS, has_returned), "the kernel misreports unmaps")?;
    }
    unmaps.into_iter().for_each(|(_, thread)| thread.join());
    require(was_busy[0], "the kernel does not show that an unmap is under way")?;
    require(descriptor.is_quiet(), "the kernel does not show that an unmap is over")?;
    Ok(was_busy[1])
}

fn eventually(milliseconds: u32, condition: impl Fn() -> bool) -> bool {
    (0..)
        .take_while(|&round| host::nap(round).as_millis() < milliseconds.into())
        .any(|_| condition())
}

fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::new(io::ErrorKind::Unsupported, otherwise)) }
}
