//! The ways to ask for a key.
#![allow(unsafe_code, reason = "confirms leases taken under the lock")]

use super::hit;
use super::metadata::Phase;
use super::miss::{Keep, Miss};
use super::region::conflicts_with;
use super::search::{CaughtUp, Search};
use super::{Cache, Error, Lease, Reader};
use crate::{Access, Lock, Registrar, Span};

/// One buffer of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) access: Access,
}

impl Request {
    /// The `len` bytes at `address`, with `access`.
    pub const fn new(address: usize, len: usize, access: Access) -> Self {
        Self { address, len, access }
    }

    /// Where the buffer starts, and its length.
    pub const fn buffer(&self) -> (usize, usize) {
        (self.address, self.len)
    }

    /// The rights that it asks for.
    pub const fn access(&self) -> Access {
        self.access
    }
}

const CATCH_UP_ATTEMPTS: usize = 100;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Leases a region that covers the `len` bytes at `address`, registering one if need be.
    #[inline(always)]
    pub fn pin(
        &self,
        reader: Reader,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let request = Request { address, len, access };
        hit::pin_fast(self, reader, request)
            .or_else(|retry| hit::pin_slow(self, reader, request, retry))
    }

    /// Pins each of `requests` in turn, and has the monitor catch up only once for them all.
    /// Every buffer must be in place before this call.
    pub fn pin_batch<'c>(
        &'c self,
        reader: Reader,
        requests: &[Request],
        mut each: impl FnMut(Request, Lease<'c, R::Key>),
    ) -> Result<(), Error> {
        let mut caught_up = None;
        for &request in requests {
            each(request, self.serve(reader, request, &mut caught_up)?);
        }
        Ok(())
    }

    /// Leases a region that covers the buffer, if there is one. It never registers.
    pub fn lookup(
        &self,
        reader: Reader,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        if let Some(lease) = self.try_hit(reader, Request { address, len, access }) {
            return Ok(Some(lease));
        }
        self.search_only(reader, Request { address, len, access }, &mut None)
    }

    /// Does a lookup without the fast hit. Caches with one monitor can share `caught_up`.
    pub(crate) fn search_only(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        if let Search::Hit(lease) = self.search(reader, request, caught_up, false)? {
            return Ok(Some(lease));
        }
        self.lookup_located(reader, request, caught_up)
    }

    /// Registers the buffer for this lease alone, past the cache but within its limits.
    #[doc(alias = "bypass")]
    pub fn pin_uncached(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let miss = Miss::requested(self.pages(address, len)?, access, Keep::Never);
        let target = self.locate(Request { address, len, access })?;
        self.register_located(self.current_metadata()?, miss, target)
    }

    /// Leases a region that outlasts its leases, and is never evicted or merged.
    ///
    /// That holds whatever `leave_pinned` and the monitor say. The caller vouches for the pages,
    /// and ends the region with `revoke`, `invalidate` or `flush` before it releases them.
    pub fn pin_persistent(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let pages = self.pages(address, len)?;
        let target = self.locate(Request { address, len, access })?;
        loop {
            let mut metadata = self.current_metadata()?;
            let serves = |&(id, _): &(u32, Span)| {
                metadata.phase(id) == Phase::Persistent
                    && self.allocation_of(&metadata, id) == target.and_then(|it| it.id)
            };
            let lease =
                |(id, _)| Some((id, self.count_lease(self.region(id), conflicts_with(access))?));
            let Some((id, hold)) = metadata.tree.covering(pages).filter(serves).find_map(lease)
            else {
                break;
            };
            if self.check_of(&metadata, id).is_none() {
                metadata.statistics.hits += 1;
                // SAFETY: a persistent region is registered, and the lock is held.
                return Ok(unsafe { hold.confirm() });
            }
            drop(metadata);
            if let Some(lease) = self.confirm_checked(hold, id, address)? {
                return Ok(lease);
            }
        }
        // A late report about an earlier mapping at this address would end the new region.
        (0..CATCH_UP_ATTEMPTS).any(|_| self.environment.monitor.catch_up());
        let miss = Miss::requested(pages, access, Keep::Forever);
        self.register_located(self.current_metadata()?, miss, target)
    }

    /// Registers memory that the caller allocated and alone will release, as a pool does. Like a
    /// persistent region, but only [`revoke_owned`](Self::revoke_owned) ends it, it is not watched,
    /// and it also serves requests that ask for no remote right.
    pub fn pin_owned(&self, span: Span, access: Access) -> Result<Lease<'_, R::Key>, Error> {
        self.register_owned(span, access, false)
    }

    pub(super) fn register_owned(
        &self,
        span: Span,
        access: Access,
        widens_rights: bool,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let pages = self.pages(span.start(), span.len())?;
        let miss = Miss::requested(pages, access, Keep::ForOwner { widens_rights });
        self.register(self.current_metadata()?, miss)
    }

    #[inline(always)]
    pub(super) fn serve(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Lease<'_, R::Key>, Error> {
        match self.lagging_hit(reader, request, caught_up) {
            Some(lease) => Ok(lease),
            None => self.search_or_register(reader, request, caught_up, false),
        }
    }

    /// Does a pin without the fast hit. With `stays`, a new region is cached even if
    /// `leave_pinned` is off.
    #[inline(never)]
    pub(crate) fn search_or_register(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
        stays: bool,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let (mut metadata, miss) = match self.search(reader, request, caught_up, true)? {
            Search::Hit(lease) => return Ok(lease),
            Search::Miss(metadata, miss) => (metadata, miss),
        };
        if self.device_memory().is_some() {
            let reserved = metadata.reserved;
            drop(metadata);
            let target = self.locate(request)?;
            metadata = self.current_metadata()?;
            // The search stands for the host's memory, unless a region has come since.
            if target.is_some() || metadata.reserved != reserved {
                drop(metadata);
                return self.serve_located(reader, request, target, caught_up, stays);
            }
        }
        self.register(metadata, Miss { stays: miss.stays | stays, ..miss })
    }
}
