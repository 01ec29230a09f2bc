//! Pinning a range, and seeing whether data sent through its key arrives.
#![allow(unsafe_code, reason = "shares buffers with the device")]

use pindown::{Access, Context, Lease};
use pindown_hal::{Endpoint, Loopback, Pages, host};

use super::calls::Way;
use crate::device::patiently;

/// The most that a case pins at once.
pub(super) const PAGES: usize = 4;

pub(super) fn bytes(pages: usize) -> usize {
    pages * host::page_size().bytes()
}

#[derive(Clone, Copy, Default)]
pub(super) struct Finding {
    pub(super) was_cached: bool,
    pub(super) has_hit_again: bool,
    pub(super) has_lost_data: bool,
}

pub(super) struct Probe<'c> {
    pub(super) context: &'c Context,
    pub(super) way: Way,
    pub(super) finding: Finding,
    reports: bool,
    loopback: Loopback<'c>,
    source: (Lease<'c>, Pages),
}

impl<'c> Probe<'c> {
    pub(super) fn new(context: &'c Context, way: Way, reports: bool) -> anyhow::Result<Self> {
        // One page, so that four probes and a target fit a memlock limit of 64 KiB.
        let pages = Pages::new(bytes(1))?;
        let lease =
            patiently(|| context.pin_uncached(pages.start().as_ptr(), bytes(1), Access::empty()))?;
        let loopback = Loopback::new(context.device())?;
        Ok(Self {
            context,
            way,
            finding: Finding::default(),
            reports,
            loopback,
            source: (lease, pages),
        })
    }

    /// A probe for another thread.
    pub(super) fn sibling(&self) -> anyhow::Result<Self> {
        Self::new(self.context, self.way, self.reports)
    }

    pub(super) fn pin(&self, address: usize, pages: usize) -> anyhow::Result<Lease<'c>> {
        let address = std::ptr::with_exposed_provenance(address);
        Ok(patiently(|| self.context.pin(address, bytes(pages), Access::REMOTE_WRITE))?)
    }

    pub(super) fn is_cached(&self, address: usize) -> anyhow::Result<bool> {
        Ok(self.context.lookup(address as _, bytes(PAGES), Access::REMOTE_WRITE)?.is_some())
    }

    /// Tells the manual monitor, unless that is being withheld, that these pages are about to go.
    pub(super) fn announce(&self, address: usize) {
        if self.reports {
            self.context.invalidate(address as _, bytes(PAGES));
        }
    }

    /// Pins the pages at `address`, sends to them, and notes if any byte fails to arrive.
    ///
    /// # Safety
    /// They are writable and the case's own.
    pub(super) unsafe fn send(&mut self, address: usize, pages: usize) -> anyhow::Result<()> {
        let target = self.pin(address, pages)?;
        let (source, len) = (self.source.0.address(), bytes(pages));
        // SAFETY: the caller's promise, and the source is ours. The device is done after `copy`.
        unsafe {
            let byte = source.read() % u8::MAX + 1;
            source.write_bytes(byte, bytes(1));
            target.address().write_bytes(0, len);
            let from = Endpoint { address: source, keys: self.source.0.keys() };
            for page in 0..pages {
                let to = self.loopback.target(
                    target.address().add(bytes(page)),
                    target.keys(),
                    target.region(),
                );
                self.loopback.copy(from, to, bytes(1))?;
            }
            self.finding.has_lost_data |= std::slice::from_raw_parts(target.address(), len)
                .iter()
                .any(|&found| found != byte);
        }
        Ok(())
    }

    /// Gets the pages at `address` into the cache, if it will have them, before their release.
    ///
    /// # Safety
    /// As for `send`.
    pub(super) unsafe fn before(&mut self, address: usize) -> anyhow::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send(address, PAGES)? };
        self.finding.was_cached |= self.is_cached(address)?;
        self.announce(address);
        Ok(())
    }

    /// Uses the pages that are at `address` now.
    ///
    /// # Safety
    /// As for `send`.
    pub(super) unsafe fn after(&mut self, address: usize) -> anyhow::Result<()> {
        self.finding.has_hit_again |= self.is_cached(address)?;
        // SAFETY: the caller's promise.
        unsafe { self.send(address, PAGES) }
    }
}
