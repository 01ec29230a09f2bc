//! Writing into code that other threads are running.

use std::{io, mem, ptr};

use pindown_core::Span;

use super::arch;
use super::chain::{Chain, HEADER_BYTES};
use super::functions::byte_at;
use super::intercept::intercept;
use super::objects::with_loader_locked;
use super::site::Site;
use crate::host;
use crate::system::fork::HeldForks;
use crate::system::raw::{RawPages, protect};
use crate::system::thread::with_signals_blocked;

const RUNNABLE: i32 = libc::PROT_READ | libc::PROT_EXEC;

/// The sites of one object, and a stub for each.
struct Patch<'s> {
    sites: &'s [Site],
    code: Span,
    stubs: RawPages,
}

/// Joins `chain` and sends each site there. It returns `false`, with nothing done, if a site has
/// changed since it was found.
///
/// # Safety
/// The sites come from `arch::entrances`, and those of one list lie in one object's code.
pub(super) unsafe fn divert(chain: &'static Chain, lists: &[Vec<Site>]) -> io::Result<bool> {
    if !synchronise() {
        return Err(io::Error::from_raw_os_error(libc::ENOSYS));
    }
    let patches = lists.iter().filter_map(|sites| Patch::prepare(chain, sites).transpose());
    let mut patches = patches.collect::<io::Result<Vec<_>>>()?;

    // A child must inherit all of this or none. The forking thread may hold the allocator's lock
    // while it waits, so nothing is allocated or freed until forks go on.
    let apply = || {
        let _forks = HeldForks::new();
        let is_unchanged =
            |site: &Site| (site.address..).zip(&site.bytes).all(|(at, &it)| byte_at(at) == it);
        if !lists.iter().flatten().all(is_unchanged) {
            return Ok(false);
        }
        chain.join(intercept);
        // SAFETY: the caller's promise.
        patches.drain(..).try_for_each(|patch| unsafe { patch.apply() }).map(|()| true)
    };
    with_loader_locked(apply).unwrap_or(Err(io::ErrorKind::NotFound.into()))
}

impl<'s> Patch<'s> {
    fn prepare(chain: &Chain, sites: &'s [Site]) -> io::Result<Option<Self>> {
        let places = sites.iter().filter_map(|site| Span::new(site.address, site.bytes.len()));
        let Some(code) = places.reduce(Span::hull).and_then(|it| it.to_pages(host::page_size()))
        else {
            return Ok(None);
        };
        let patch = Self { sites, code, stubs: map_near(code, sites.len() * arch::STUB_BYTES)? };
        for (index, site) in sites.iter().enumerate() {
            let stub = patch.stub(index);
            let bytes = chain.header().chain(arch::stub(site, stub)).take(arch::STUB_BYTES);
            for (address, byte) in (stub - HEADER_BYTES..).zip(bytes) {
                // SAFETY: the pages are ours, and have room for all the stubs.
                unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write(byte) };
            }
        }
        // SAFETY: they are not written again.
        unsafe { protect(patch.stubs.span(), RUNNABLE)? };
        arch::flush(patch.stubs.span());
        Ok(Some(patch))
    }

    /// Where the code of that stub starts.
    fn stub(&self, index: usize) -> usize {
        self.stubs.span().start() + index * arch::STUB_BYTES + HEADER_BYTES
    }

    /// # Safety
    /// As for `divert`.
    unsafe fn apply(self) -> io::Result<()> {
        // SAFETY: the code stays readable and executable.
        unsafe { protect(self.code, RUNNABLE | libc::PROT_WRITE)? };
        let patch = mem::ManuallyDrop::new(self);
        with_signals_blocked(|| {
            synchronise();
            for (index, site) in patch.sites.iter().enumerate() {
                // SAFETY: the caller's promise; the code is writable, and the stub is within reach.
                unsafe { arch::write_jump(site, patch.stub(index), synchronise) };
            }
        });
        // SAFETY: as above.
        unsafe { protect(patch.code, RUNNABLE) }
    }
}

/// Makes every thread drop the instructions that it has fetched.
fn synchronise() -> bool {
    host::membarrier(
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
        libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
    )
}

/// Pages that a jump from anywhere in `code` can reach. Below is tried first, since the stack is above.
fn map_near(code: Span, bytes: usize) -> io::Result<RawPages> {
    const STEP: usize = 1 << 18;
    let bytes = bytes.next_multiple_of(host::page_size().bytes());
    let reach = arch::REACH.saturating_sub(code.len() + bytes);
    let is_near = |pages: &RawPages| pages.span().hull(code).len() < arch::REACH;
    let distances = || (STEP..reach).step_by(STEP);
    let below = distances().filter_map(|distance| code.start().checked_sub(distance));
    for hint in below.chain(distances().map(|distance| code.end() + distance)) {
        if let Some(pages) = Some(RawPages::map(hint, bytes)?).filter(is_near) {
            return Ok(pages);
        }
    }
    Err(io::Error::from_raw_os_error(libc::ENOMEM))
}
