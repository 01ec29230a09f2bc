//! The search for a region that serves a request, first by the index and then in the tree.
#![allow(unsafe_code, reason = "confirms leases taken under the lock")]

use super::metadata::CacheMetadata;
use super::miss::{Keep, Miss};
use super::region::{CHECKED, CLOSED, Check, LAGGING, conflicts_with};
use super::retire::MAX_PAUSES;
use super::statistics::Reason;
use super::{Cache, Error, Guard, Lease, Reader, Request};
use crate::{Access, Lock, Registrar, Span};

/// What [`Monitor::catch_up`](super::Monitor::catch_up) said, if this call has asked it yet.
pub(super) type CaughtUp = Option<bool>;

pub(super) enum Search<'c, 's, K: Copy, L: Lock> {
    Hit(Lease<'c, K>),
    /// The lock is still held, so that the miss can act on what the search saw.
    Miss(Guard<'c, 's, L>, Miss),
}

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Leases the smallest region that covers the buffer, if there is one.
    pub(crate) fn lookup_tightest(
        &self,
        request: Request,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        let pages = self.pages(request.address, request.len)?;
        let mut caught_up: CaughtUp = None;
        loop {
            let mut metadata = self.current_metadata()?;
            let conflicts =
                conflicts_with(request.access) | if caught_up == Some(false) { LAGGING } else { 0 };
            let serves = |&(id, _): &(u32, _)| {
                metadata.phase(id).is_valid()
                    && self.region(id).state() & conflicts == 0
                    && self.allocation_of(&metadata, id).is_none()
            };
            let Some((id, _)) =
                metadata.tree.covering(pages).filter(serves).min_by_key(|(_, span)| span.len())
            else {
                drop(metadata);
                return self.lookup_located(Reader::SHARED, request, &mut caught_up);
            };
            let state = self.region(id).state();
            if caught_up.is_none() && state & LAGGING != 0 {
                drop(metadata);
                caught_up = Some(self.environment.monitor.catch_up());
                continue;
            }
            let hold = self.count_lease(self.region(id), 0).ok_or(Error::TooManyLeases)?;
            if state & CHECKED == 0 {
                metadata.statistics.hits += 1;
                // SAFETY: the region was valid under the lock when the lease was counted.
                return Ok(Some(unsafe { hold.confirm() }));
            }
            drop(metadata);
            if let Some(lease) = self.confirm_checked(hold, id, request.address)? {
                return Ok(Some(lease));
            }
        }
    }

    /// Leases a region of the allocation that the buffer lies in, if it is device memory.
    pub(super) fn lookup_located(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Result<Option<Lease<'_, R::Key>>, Error> {
        let Ok(target @ Some(_)) = self.locate(request) else { return Ok(None) };
        Ok(match self.search_located(reader, request, target, caught_up, false)? {
            Search::Hit(lease) => Some(lease),
            Search::Miss(..) => None,
        })
    }

    /// The allocation of device memory that a valid region is for, if any.
    #[inline]
    pub(super) fn allocation_of(&self, metadata: &CacheMetadata<'_>, id: u32) -> Option<u64> {
        self.check_of(metadata, id).and_then(Check::allocation_id)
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
        request: Request,
        caught_up: &mut CaughtUp,
        may_wait: bool,
    ) -> Result<Search<'_, 's, R::Key, L>, Error> {
        let (pages, access) = (self.pages(request.address, request.len)?, request.access);
        let has_slots = self.readers.get(reader.0).is_none_or(|slots| slots.is_open());
        if let Some((id, state)) = self.hinted(pages, access).filter(|_| has_slots) {
            if state & LAGGING != 0 && caught_up.is_none() && self.is_gate_open() {
                *caught_up = Some(self.environment.monitor.catch_up());
            }
            let lagging = if *caught_up == Some(true) { 0 } else { LAGGING };
            let conflicts = conflicts_with(access) | lagging | CHECKED;
            let lease = match () {
                () if !self.is_gate_open() => None,
                () if state & CHECKED != 0 => self.checked_hit(reader, id, pages, request),
                () => self.lease_hinted(reader, id, pages, conflicts),
            };
            if let Some(lease) = lease {
                return Ok(Search::Hit(lease));
            }
        }
        self.search_tree(reader, pages, request, None, caught_up, may_wait)
    }

    /// Searches the regions of one `allocation` of device memory, or else those of none.
    #[inline(always)]
    pub(super) fn search_tree(
        &self,
        reader: Reader,
        pages: Span,
        request: Request,
        allocation: Option<u64>,
        caught_up: &mut CaughtUp,
        may_wait: bool,
    ) -> Result<Search<'_, 's, R::Key, L>, Error> {
        let access = request.access.with_implied();
        let mut round = 0_u32;
        loop {
            let mut metadata = self.current_metadata()?;
            if let Some(slots) = self.readers.get(reader.0).filter(|slots| !slots.is_open()) {
                slots.open();
                metadata.readers = metadata.readers.max(reader.0 + 1);
            }

            let (mut partial, mut rights, mut found) = (false, false, None);
            // Whether another thread is registering these pages, and whether with these rights.
            let (mut is_coming, mut will_serve) = (false, false);
            for (id, span) in metadata.tree.overlapping(pages) {
                let state = self.region(id).state();
                if !metadata.phase(id).is_valid() {
                    is_coming |= span.covers(pages);
                    will_serve |= span.covers(pages) && state & conflicts_with(access) == 0;
                } else if self.allocation_of(&metadata, id) != allocation {
                } else if !span.covers(pages) {
                    partial = true;
                } else if state & conflicts_with(access) != 0 {
                    rights = true;
                } else {
                    found = Some((id, state));
                    if state & LAGGING == 0 {
                        break;
                    }
                }
            }

            let Some((id, state)) = found else {
                // Registering takes longer the more pages there are, and so does the wait for it.
                if is_coming
                    && may_wait
                    && round as usize <= MAX_PAUSES as usize + pages.len() / 4096
                    && (will_serve && self.config.leave_pinned || !self.has_room(&metadata, pages))
                {
                    drop(metadata);
                    self.environment.host.pause(round);
                    round = round.saturating_add(1);
                    continue;
                }
                let reason: Reason = match (rights, partial) {
                    (true, _) => |misses| &mut misses.rights,
                    (_, true) => |misses| &mut misses.partial,
                    _ => |misses| &mut misses.absent,
                };
                let keep = Keep::IfWatched { has_neighbours: partial || rights || will_serve };
                return Ok(Search::Miss(
                    metadata,
                    Miss { pages, access, keep, stays: self.config.leave_pinned, reason },
                ));
            };
            match *caught_up {
                None if state & LAGGING != 0 => {
                    drop(metadata);
                    *caught_up = Some(self.environment.monitor.catch_up());
                    continue;
                }
                Some(false) if state & LAGGING != 0 => {
                    let reason: Reason = |misses| &mut misses.unwatchable;
                    return Ok(Search::Miss(
                        metadata,
                        Miss { pages, access, keep: Keep::Never, stays: false, reason },
                    ));
                }
                _ => {}
            }

            let hold = self.count_lease(self.region(id), 0).ok_or(Error::TooManyLeases)?;
            metadata.statistics.hits += u64::from(state & CHECKED == 0);
            drop(metadata);
            let lease = match state & CHECKED {
                // SAFETY: the region was valid under the lock when the lease was counted.
                0 => Some(unsafe { hold.confirm() }),
                _ => self.confirm_checked(hold, id, request.address)?,
            };
            if let Some(lease) = lease {
                if state & CLOSED == 0 {
                    self.add_hint(id, pages, access);
                }
                return Ok(Search::Hit(lease));
            }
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
