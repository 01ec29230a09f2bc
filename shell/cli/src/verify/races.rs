//! Cases that depend on timing, and so are repeated.
#![allow(unsafe_code, reason = "replaces pages on purpose")]

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::calls::{PRIVATE, Scratch, call};
use super::probe::{PAGES, Probe, bytes};

fn rounds() -> impl Iterator<Item = usize> {
    let deadline = Instant::now() + Duration::from_millis(250);
    (0..).take_while(move |&round| round < 20 || Instant::now() < deadline)
}

/// One thread's `mmap` gets an address while another is still inside its `munmap`.
pub(super) fn reuse_addresses(probe: &mut Probe<'_>) -> Result<()> {
    let churn = |mut probe: Probe<'_>| -> Result<_> {
        for _ in rounds() {
            let scratch = Scratch::map(probe.way, 0, PAGES, PRIVATE, -1)?;
            // SAFETY: the pages are this thread's own.
            unsafe { probe.before(scratch.address)? };
        }
        Ok(probe.finding)
    };
    let siblings = [probe.sibling()?, probe.sibling()?, probe.sibling()?];
    thread::scope(|scope| {
        for thread in siblings.map(|sibling| scope.spawn(move || churn(sibling))) {
            let finding = thread.join().map_err(|_| anyhow!("a thread panicked"))??;
            probe.finding.was_cached |= finding.was_cached;
            probe.finding.has_lost_data |= finding.has_lost_data;
        }
        Ok(())
    })
}

/// A pin absorbs a neighbour while the neighbour's first page is being discarded.
pub(super) fn merge_while_discarding(probe: &mut Probe<'_>) -> Result<()> {
    let scratch = Scratch::new(2 * PAGES)?;
    let (address, discarder) = (scratch.address, probe.sibling()?);
    thread::scope(|scope| {
        let ((go, goes), (done, dones)) = (mpsc::channel(), mpsc::channel());
        scope.spawn(move || {
            for () in goes {
                discarder.announce(address);
                // SAFETY: the page is the case's own, and the other thread does not touch it meanwhile.
                let _ = done.send(unsafe {
                    call!(
                        discarder.way,
                        madvise,
                        SYS_madvise,
                        address,
                        bytes(1),
                        libc::MADV_DONTNEED
                    )
                });
            }
        });
        for round in rounds() {
            probe.context.revoke(address as _, bytes(2 * PAGES))?;
            drop(probe.pin(address, PAGES)?);
            probe.finding.was_cached |= probe.is_cached(address)?;
            go.send(())?;
            // Sweeps the merge across the time that the other thread takes to wake and discard.
            let until = Instant::now() + Duration::from_nanos(round as u64 % 256 * 250);
            while Instant::now() < until {}
            drop(probe.pin(address + bytes(PAGES - 1), PAGES)?);
            dones.recv()??;
            // SAFETY: the page is the case's own, and the other thread is idle.
            unsafe { probe.send(address, 1)? };
        }
        Ok(())
    })
}
