//! The ways to ask for a key, and the search for a region that has one.
#![allow(unsafe_code, reason = "confirms leases taken under the lock")]

use super::books::Phase;
use super::miss::{Keep, Miss};
use super::region::{CLOSED, LAGGING, objections_to};
use super::retire::PATIENCE;
use super::statistics::Reason;
use super::{Cache, Error, Guard, Lease, Reader};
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

/// What [`Monitor::catch_up`](super::Monitor::catch_up) said, if this call has asked it yet.
pub(super) type CaughtUp = Option<bool>;

pub(super) enum Search<'c, 's, K: Copy, L: Lock> {
    Hit(Lease<'c, K>),
    /// The lock is still held, so that the miss can act on what the search saw.
    Miss(Guard<'c, 's, L>, Miss),
}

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
        match self.try_hit(reader, address, len, access) {
            Some(lease) => Ok(lease),
            None => self.pin_slowly(reader, address, len, access),
        }
    }

    /// The rest of `pin`, for after [`try_hit`](Self::try_hit) has failed.
    #[doc(hidden)]
    #[inline(always)]
    pub fn pin_slowly(
        &self,
        reader: Reader,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        self.serve(reader, Request { address, len, access }, &mut None)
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
        if let Some(lease) = self.try_hit(reader, address, len, access) {
            return Ok(Some(lease));
        }
        self.lookup_for_rail(reader, Request { address, len, access }, &mut None)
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
        self.register(self.current_books()?, miss)
    }

    /// Like `pin`, but the region outlasts its leases and is never evicted or merged, whatever
    /// `leave_pinned` and the monitor say. The caller vouches for the pages, and ends the region
    /// with `revoke`, `invalidate` or `flush` before it releases them.
    pub fn pin_persistent(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let pages = self.pages(address, len)?;
        let mut books = self.current_books()?;
        let existing = books.tree.covering(pages).find_map(|(id, _)| match books.phase(id) {
            Phase::Persistent => self.count_lease(self.region(id), objections_to(access)),
            _ => None,
        });
        let Some(hold) = existing else {
            drop(books);
            // A late report about an earlier mapping at this address would end the new region.
            (0..CATCH_UP_ATTEMPTS).any(|_| self.environment.monitor.catch_up());
            return self
                .register(self.current_books()?, Miss::requested(pages, access, Keep::Forever));
        };
        books.statistics.hits += 1;
        // SAFETY: a persistent region is registered, and the lock is held.
        Ok(unsafe { hold.confirm() })
    }

    /// Registers memory that the caller allocated and alone will release, as a pool does. Like a
    /// persistent region, but only [`revoke_owned`](Self::revoke_owned) ends it, it is not watched,
    /// and it also serves requests that ask for no remote right.
    pub fn pin_owned(&self, span: Span, access: Access) -> Result<Lease<'_, R::Key>, Error> {
        let miss = Miss::requested(self.pages(span.start(), span.len())?, access, Keep::ForOwner);
        self.register(self.current_books()?, miss)
    }

    #[inline(always)]
    fn serve(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Lease<'_, R::Key>, Error> {
        match self.lagging_hit(reader, request, caught_up) {
            Some(lease) => Ok(lease),
            None => self.search_or_register(reader, request, caught_up),
        }
    }

    #[inline(never)]
    fn search_or_register(
        &self,
        reader: Reader,
        Request { address, len, access }: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Lease<'_, R::Key>, Error> {
        match self.search(reader, self.pages(address, len)?, access, caught_up, true)? {
            Search::Hit(lease) => Ok(lease),
            Search::Miss(books, miss) => self.register(books, miss),
        }
    }

    #[inline]
    pub(super) fn pages(&self, address: usize, len: usize) -> Result<Span, Error> {
        if len == 0 {
            return Err(Error::Empty);
        }
        Span::new(address, len)
            .and_then(|buffer| buffer.to_pages(self.config.page_size))
            .ok_or(Error::Wraps { address, len })
    }

    #[inline(always)]
    pub(super) fn search(
        &self,
        reader: Reader,
        pages: Span,
        access: Access,
        caught_up: &mut CaughtUp,
        may_wait: bool,
    ) -> Result<Search<'_, 's, R::Key, L>, Error> {
        let has_slots = self.readers.get(reader.0).is_none_or(|slots| slots.is_open());
        if let Some((id, state)) = self.hinted(pages, access).filter(|_| has_slots) {
            if state & LAGGING != 0 && caught_up.is_none() && self.is_gate_open() {
                *caught_up = Some(self.environment.monitor.catch_up());
            }
            let objections =
                objections_to(access) | if *caught_up == Some(true) { 0 } else { LAGGING };
            if self.is_gate_open()
                && let Some(lease) = self.lease_hinted(reader, id, pages, objections)
            {
                return Ok(Search::Hit(lease));
            }
        }
        self.search_tree(reader, pages, access.with_implied(), caught_up, may_wait)
    }

    #[inline(always)]
    fn search_tree(
        &self,
        reader: Reader,
        pages: Span,
        access: Access,
        caught_up: &mut CaughtUp,
        may_wait: bool,
    ) -> Result<Search<'_, 's, R::Key, L>, Error> {
        let mut round = 0;
        loop {
            let mut books = self.current_books()?;
            if let Some(slots) = self.readers.get(reader.0).filter(|slots| !slots.is_open()) {
                slots.open();
                books.readers = books.readers.max(reader.0 + 1);
            }

            let (mut partial, mut rights, mut is_coming, mut found) = (false, false, false, None);
            for (id, span) in books.tree.overlapping(pages) {
                let state = self.region(id).state();
                if !books.phase(id).is_valid() {
                    is_coming |= span.covers(pages);
                } else if !span.covers(pages) {
                    partial = true;
                } else if state & objections_to(access) != 0 {
                    rights = true;
                } else {
                    found = Some((id, state));
                    if state & LAGGING == 0 {
                        break;
                    }
                }
            }

            let Some((id, state)) = found else {
                // Another thread is registering these pages, and there is no room to do it twice.
                if is_coming && may_wait && round < PATIENCE && !self.has_room(&books, pages) {
                    drop(books);
                    self.environment.host.pause(round);
                    round += 1;
                    continue;
                }
                let reason: Reason = match (rights, partial) {
                    (true, _) => |misses| &mut misses.rights,
                    (_, true) => |misses| &mut misses.partial,
                    _ => |misses| &mut misses.absent,
                };
                let keep = Keep::IfWatched { has_neighbours: partial || rights };
                return Ok(Search::Miss(
                    books,
                    Miss { pages, access, keep, stays: self.config.leave_pinned, reason },
                ));
            };
            match *caught_up {
                None if state & LAGGING != 0 => {
                    drop(books);
                    *caught_up = Some(self.environment.monitor.catch_up());
                    continue;
                }
                Some(false) if state & LAGGING != 0 => {
                    let reason: Reason = |misses| &mut misses.unwatchable;
                    return Ok(Search::Miss(
                        books,
                        Miss { pages, access, keep: Keep::Never, stays: false, reason },
                    ));
                }
                _ => {}
            }

            let hold = self.count_lease(self.region(id), 0).ok_or(Error::TooManyLeases)?;
            books.statistics.hits += 1;
            drop(books);
            if state & CLOSED == 0 {
                self.add_hint(id, pages, access);
            }
            // SAFETY: the region was valid under the lock when the lease was counted.
            return Ok(Search::Hit(unsafe { hold.confirm() }));
        }
    }

    /// Lets the next such request find `id`, which is leased, without the lock.
    fn add_hint(&self, id: u32, pages: Span, access: Access) {
        let hinted = self.index.for_address(pages.start());
        let rival = self.region(hinted);
        if hinted == id {
        } else if rival.state() & CLOSED == 0 && rival.covers(pages.start(), 1) {
            self.index.add_request(id, pages, access);
        } else {
            self.index.add_part(id, self.region(id).pages(), pages.start());
            // The rival may be a distant page with the same entry, which will take it back.
            self.index.add_request(id, pages, access);
        }
    }
}
