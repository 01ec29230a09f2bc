//! Finding and leasing a region without the lock.
//!
//! A hit marks the region in its slot and then reads the region's state. Whoever removes a region
//! closes it and then reads the slots. With a fence between the two steps on both sides, one of
//! them sees the other. The host's barrier supplies the hit's fence from the removing side.
//!
//! C programs inline a copy of the fast hit. See `layout.rs` before you change it.
#![allow(unsafe_code, reason = "confirms leases, and skips a bounds check")]

use super::hit::Retry;
use super::lease::Hold;
use super::region::{
    CHECKED, CLOSED, FENCED, LAGGING, ONE_LEASE, Region, UNTOUCHED, conflicts_with,
};
use super::search::CaughtUp;
use super::slots::Slot;
use super::{Cache, Lease, Reader, Request};
use crate::sync::{Relaxed, SeqCst, compiler_fence, fence};
use crate::{Access, Lock, Registrar, Span};

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// The fast hit, for a caller that does not go on to the slow one.
    #[inline(always)]
    pub(crate) fn try_hit(&self, reader: Reader, request: Request) -> Option<Lease<'_, R::Key>> {
        self.hit(reader, request, LAGGING)
    }

    /// A hit that has to set the clock bit, fence, or look for a slot.
    #[inline]
    pub(super) fn longer_hit(
        &self,
        reader: Reader,
        Request { address, len, access }: Request,
    ) -> Option<Lease<'_, R::Key>> {
        self.readers.get(reader.0).filter(|slots| slots.is_open() && self.is_gate_open())?;
        let (id, conflicts) =
            (self.index.for_address(address), conflicts_with(access) | LAGGING | CHECKED);
        let buffer = Span::new(address, len)?;
        self.state_if_serving(id, buffer, conflicts)?;
        self.lease_hinted(reader, id, buffer, conflicts)
    }

    /// A hit on a region whose notices lag. It first has the monitor catch up if nobody has.
    #[inline(always)]
    pub(super) fn lagging_hit(
        &self,
        reader: Reader,
        request: Request,
        caught_up: &mut CaughtUp,
    ) -> Option<Lease<'_, R::Key>> {
        if caught_up.is_none() {
            let region = self.region(self.index.for_address(request.address));
            let only_lags =
                region.state() & (conflicts_with(request.access) | CLOSED | LAGGING) == LAGGING;
            // An inherited cache's gate never opens, and it must leave the parent's monitor alone.
            if only_lags && region.covers(request.address, request.len) && self.is_gate_open() {
                *caught_up = Some(self.environment.monitor.catch_up());
            }
        }
        if *caught_up == Some(true) { self.hit(reader, request, 0) } else { None }
    }

    #[inline(always)]
    fn hit(&self, reader: Reader, request: Request, conflicts: usize) -> Option<Lease<'_, R::Key>> {
        self.hit_or_retry(reader, request, conflicts).map_err(|retry| self.clear(retry)).ok()
    }

    #[inline(always)]
    pub(super) fn hit_or_retry(
        &self,
        reader: Reader,
        request: Request,
        conflicts: usize,
    ) -> Result<Lease<'_, R::Key>, Retry<'_>> {
        let Request { address, len, access } = request;
        let slots =
            self.readers.get(reader.0).filter(|_| self.is_gate_open()).ok_or(Retry::NONE)?;
        let hits = slots.hits();
        let slot = slots.next_if_free(hits).ok_or(Retry::NONE)?;
        let region = self.mark(slot, self.index.for_address(address));
        let conflicts = conflicts | conflicts_with(access) | CLOSED | UNTOUCHED | FENCED | CHECKED;
        if region.state() & conflicts != 0 || !region.covers(address, len) {
            return Err(Retry(Some(slot)));
        }
        slots.count_hit(hits);
        // SAFETY: the state was read after the mark, and was open.
        Ok(unsafe { self.hold(region, Some(slot)).confirm() })
    }

    /// Takes back the mark that a failed hit may have left.
    #[inline(always)]
    pub(super) fn clear(&self, retry: Retry<'_>) {
        retry.0.inspect(|slot| self.unmark(slot));
    }

    /// Frees a slot whose hit has failed. It is out of line, so that the hit can keep its hold in
    /// registers.
    #[cold]
    #[inline(never)]
    fn unmark(&self, slot: &Slot) {
        drop(self.regions.get(slot.id() as usize).map(|region| self.hold(region, Some(slot))));
    }

    #[inline(always)]
    pub(super) fn hold<'c>(
        &'c self,
        region: &'c Region<R::Key>,
        slot: Option<&'c Slot>,
    ) -> Hold<'c, R::Key> {
        Hold { region, slot, cache: self }
    }

    #[inline(always)]
    fn mark(&self, slot: &Slot, id: u32) -> &Region<R::Key> {
        slot.mark(id);
        // Keeps the mark before the load of the state; see the top of this file.
        compiler_fence(SeqCst);
        // SAFETY: ids come from the index, which holds only 0 and ids that the metadata gave out.
        unsafe { self.regions.get_unchecked(id as usize) }
    }

    /// A region that seems to serve the request, and its state. Nothing holds it yet.
    #[inline(always)]
    pub(super) fn hinted(&self, pages: Span, access: Access) -> Option<(u32, usize)> {
        let serves = |id| Some((id, self.state_if_serving(id, pages, conflicts_with(access))?));
        serves(self.index.for_address(pages.start()))
            .or_else(|| serves(self.index.for_request(pages, access)))
    }

    /// The state of `id`, if it is open, covers `span` and has none of the flags in `conflicts`.
    #[inline(always)]
    fn state_if_serving(&self, id: u32, span: Span, conflicts: usize) -> Option<usize> {
        let region = self.region(id);
        let state = region.state();
        (state & (conflicts | CLOSED) == 0 && region.covers(span.start(), span.len()))
            .then_some(state)
    }

    /// The hit in full: it sets the clock bit, fences, and counts the lease if no slot is free.
    #[inline]
    pub(super) fn lease_hinted(
        &self,
        reader: Reader,
        id: u32,
        pages: Span,
        conflicts: usize,
    ) -> Option<Lease<'_, R::Key>> {
        self.lease_hinted_if(reader, id, pages, conflicts, |_| true)
    }

    /// Does `lease_hinted`, and asks `accept` about the region once it is held.
    #[inline(always)]
    pub(super) fn lease_hinted_if(
        &self,
        reader: Reader,
        id: u32,
        pages: Span,
        conflicts: usize,
        accept: impl FnOnce(&Region<R::Key>) -> bool,
    ) -> Option<Lease<'_, R::Key>> {
        let slots = self.readers.get(reader.0).filter(|slots| slots.is_open());
        let hold = match slots.and_then(|slots| slots.any_free()) {
            Some(slot) => {
                let hold = self.hold(self.mark(slot, id), Some(slot));
                if !self.has_barrier {
                    // The hit's own fence; see the top of this file.
                    fence(SeqCst);
                }
                let ready = hold.region.state() & (conflicts | CLOSED | UNTOUCHED) == 0;
                (ready || hold.region.touch(conflicts | CLOSED, 0)).then_some(hold)?
            }
            None => self.count_lease(self.region(id), conflicts | CLOSED)?,
        };
        if !hold.region.covers(pages.start(), pages.len()) || !accept(hold.region) {
            return None;
        }
        match slots {
            Some(slots) => slots.count_hit(slots.hits()),
            // Relaxed: only a count.
            None => _ = self.written.shared_hits.fetch_add(1, Relaxed),
        }
        // SAFETY: the region was open after the mark, or at the moment of counting.
        Some(unsafe { hold.confirm() })
    }

    #[inline]
    pub(super) fn count_lease<'c>(
        &'c self,
        region: &'c Region<R::Key>,
        conflicts: usize,
    ) -> Option<Hold<'c, R::Key>> {
        region.touch(conflicts, ONE_LEASE).then(|| self.hold(region, None))
    }
}
