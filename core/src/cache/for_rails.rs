//! What choosing among several caches needs of each.
#![allow(unsafe_code, reason = "confirms a lease taken under the lock")]

use super::lookup::{CaughtUp, Search};
use super::region::{LAGGING, objections_to};
use super::{Cache, Error, Lease, Reader, Request};
use crate::{Lock, PageSize, Registrar};

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// A pin that shares one catching up with other rails. With `stays`, a new region is cached
    /// even if `leave_pinned` is off.
    pub(crate) fn pin_for_rail(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
        stays: bool,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let pages = self.pages(request.address, request.len)?;
        match self.search(reader, pages, request.access, caught_up, true)? {
            Search::Hit(lease) => Ok(lease),
            Search::Miss(books, mut miss) => {
                miss.stays |= stays;
                self.register(books, miss)
            }
        }
    }

    /// The same, but it never registers.
    pub(crate) fn lookup_for_rail(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        let pages = self.pages(request.address, request.len)?;
        Ok(match self.search(reader, pages, request.access, caught_up, false)? {
            Search::Hit(lease) => Some(lease),
            Search::Miss(..) => None,
        })
    }

    /// Leases the smallest region that covers the buffer, if there is one.
    pub(crate) fn lookup_tightest(
        &self,
        request: Request,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        let pages = self.pages(request.address, request.len)?;
        let mut caught_up: CaughtUp = None;
        let (mut books, id) = loop {
            let books = self.current_books()?;
            let objections =
                objections_to(request.access) | if caught_up == Some(false) { LAGGING } else { 0 };
            let serves = |&(id, _): &(u32, _)| {
                books.phase(id).is_valid() && self.region(id).state() & objections == 0
            };
            let Some((id, _)) =
                books.tree.covering(pages).filter(serves).min_by_key(|(_, span)| span.len())
            else {
                return Ok(None);
            };
            if caught_up.is_some() || self.region(id).state() & LAGGING == 0 {
                break (books, id);
            }
            drop(books);
            caught_up = Some(self.environment.monitor.catch_up());
        };
        let hold = self.count_lease(self.region(id), 0).ok_or(Error::TooManyLeases)?;
        books.statistics.hits += 1;
        // SAFETY: the region was valid under the lock when the lease was counted.
        Ok(Some(unsafe { hold.confirm() }))
    }

    /// Whether one catching up serves both. In doubt, it does not.
    pub(crate) fn shares_monitor_with(&self, other: &Self) -> bool {
        core::ptr::eq(self.environment.monitor, other.environment.monitor)
    }

    /// On how many rails the buffer could be registered at once.
    pub(crate) fn copies_that_fit(&self, request: Request) -> usize {
        let pages = self
            .pages(request.address, request.len)
            .ok()
            .filter(|it| it.len() <= self.max_region_bytes);
        pages.map_or(0, |pages| self.budget().limit() / pages.len())
    }

    /// A quarter of the budget, so that a sender and a receiver each have room to overlap two.
    pub(crate) fn largest_fragment(&self) -> usize {
        (self.budget().limit() / 4).min(self.max_region_bytes).max(self.page_size().bytes())
    }

    pub(crate) fn page_size(&self) -> PageSize {
        self.config.page_size
    }
}
