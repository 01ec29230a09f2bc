//! Writing into code that other threads are running.

use std::{io, mem, ptr};

use pindown_core::Span;

use super::arch;
use super::chain::{self, Chain, HEADER_BYTES};
use super::functions::byte_at;
use super::intercept::intercept;
use super::site::{Owner, Site};
use super::verdict;
use crate::host;
use crate::system::fork::HeldForks;
use crate::system::loader::{Object, with_loader_locked};
use crate::system::raw::{RawPages, is_readable, protect};
use crate::system::thread::with_signals_blocked;

const RUNNABLE: i32 = libc::PROT_READ | libc::PROT_EXEC;

/// How an attempt to hook some sites has ended.
pub(super) enum Outcome {
    /// They lead to these stubs, which have to stay while that code does.
    Patched(mem::ManuallyDrop<RawPages>),
    /// They were all hooked already.
    Needless,
    /// Nothing was done, since one is no longer as it was found.
    Changed,
    /// Nothing was done, since another library is patching libc.
    Busy,
}

/// Joins `chain` and sends each site there. Their code stays writable if it `is_writable`.
///
/// # Safety
/// The sites come from `arch::entrances`, and lie in one object's code unless that has been unloaded.
pub(super) unsafe fn divert(
    chain: &'static Chain,
    sites: &[Site],
    owner: Owner,
    is_writable: bool,
) -> io::Result<Outcome> {
    if !host::sync_cores() {
        return Err(io::Error::from_raw_os_error(libc::ENOSYS));
    }
    let places = sites.iter().filter_map(|site| Span::new(site.address, site.bytes.len()));
    let code = places.reduce(Span::hull).and_then(|it| it.to_pages(host::page_size()));
    let stubs = code.map(|code| write_stubs(chain, sites, owner, code)).transpose()?;

    // A child must inherit all of this or none. The forking thread may hold the allocator's lock
    // while it waits, so nothing is allocated or freed until forks go on.
    let apply = |object: &Object<'_>| {
        let Some(_turn) = chain.turn() else { return Ok(Outcome::Busy) };
        let are_all =
            |state: &dyn Fn(&Site) -> bool| sites.iter().all(|it| it.is_readable() && state(it));
        let are_open = are_all(&Site::is_open);
        if !are_open && !are_all(&|site| site.leads_to(chain)) {
            return Ok(Outcome::Changed);
        }
        chain.join(intercept);
        code.into_iter().for_each(verdict::note_patch);
        let Some((code, stubs)) = code.zip(stubs).filter(|_| are_open) else {
            return Ok(Outcome::Needless);
        };
        // SAFETY: the caller's promise, and the loader's lock keeps the code there. It stays readable
        // and executable, and each stub is within reach.
        unsafe {
            let rights = RUNNABLE | arch::guard_of(object, code);
            protect(code, rights | libc::PROT_WRITE)?;
            let stubs = mem::ManuallyDrop::new(stubs);
            host::sync_cores();
            for (index, site) in sites.iter().enumerate() {
                arch::write_jump(site, stub_in(&stubs, index), host::sync_cores);
            }
            protect(code, rights | if is_writable { libc::PROT_WRITE } else { 0 })
                .map(|()| Outcome::Patched(stubs))
        }
    };
    let inside = sites.first().map_or(libc::munmap as *const () as usize, |site| site.address);
    with_loader_locked(inside, |object| {
        (HeldForks::new(), with_signals_blocked(|| apply(object))).1
    })
    .unwrap_or_else(|| Err(io::Error::other("the dynamic loader does not know it")))
}

impl Site {
    fn is_readable(&self) -> bool {
        [self.address, self.address + self.bytes.len() - 1]
            .into_iter()
            .all(|at| is_readable(at & !7))
    }

    fn is_open(&self) -> bool {
        (self.address..).zip(&self.bytes).all(|(at, &byte)| byte_at(at) == byte)
    }

    fn leads_to(&self, chain: &Chain) -> bool {
        let jump = self.address + self.room;
        let bytes: [u8; 5] = std::array::from_fn(|index| byte_at(jump + index));
        arch::jump_target(&bytes, jump).and_then(chain::behind).is_some_and(|it| ptr::eq(it, chain))
    }
}

/// A stub for each of `sites`, which lie in `code`.
fn write_stubs(chain: &Chain, sites: &[Site], owner: Owner, code: Span) -> io::Result<RawPages> {
    let stubs = map_near(code, sites.len() * arch::STUB_BYTES)?;
    for (index, site) in sites.iter().enumerate() {
        let stub = stub_in(&stubs, index);
        let bytes = chain.header().chain(arch::stub(site, owner, stub)).take(arch::STUB_BYTES);
        for (address, byte) in (stub - HEADER_BYTES..).zip(bytes) {
            // SAFETY: the pages are ours, and have room for all the stubs.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write(byte) };
        }
    }
    // SAFETY: they are not written again.
    unsafe { protect(stubs.span(), RUNNABLE)? };
    arch::flush(stubs.span());
    Ok(stubs)
}

/// Where the code of that stub starts.
fn stub_in(stubs: &RawPages, index: usize) -> usize {
    stubs.span().start() + index * arch::STUB_BYTES + HEADER_BYTES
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
