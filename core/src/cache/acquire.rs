//! The one way to a lease besides the fast hit: the index, then the tree, and then the registrar.
#![allow(unsafe_code, reason = "confirms leases taken under the lock")]

use core::ops::ControlFlow;

use super::index::Index;
use super::metadata::{Authority, CacheMetadata, Phase};
use super::region::{ASKS, CLOSED, LAGGING, ONE_LEASE, conflicts_with};
use super::register::Miss;
use super::retire::MAX_PAUSES;
use super::{Cache, Error, Guard, Lease, Limit, Reader, hit};
use crate::{Access, DmaBuf, Lock, Registrar, Span};

/// How many pages get their hint when a request finds its region in the tree.
const HINTED_PAGES: usize = 512;
const CATCH_UP_ATTEMPTS: usize = 100;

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

/// The kind of a pin: which regions may serve it, and what becomes of one that it registers.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    /// As [`Cache::pin`].
    Cached,
    /// As `Cached`, but a new region stays even if `leave_pinned` is off.
    Kept,
    /// As `Cached`, but a new region covers all of these pages if it can.
    Within(Span),
    /// As [`Cache::lookup`]. It fails with [`Error::NotCached`].
    Lookup,
    /// As `Lookup`, with the smallest region that serves.
    Tightest,
    /// As [`Cache::pin_uncached`].
    Uncached,
    /// As [`Cache::pin_persistent`].
    Persistent,
    /// As `Persistent`, with a new region that serves requests for fewer rights too. [`Cache::end`] ends it.
    Dedicated,
    /// As [`Cache::pin_owned`].
    Owned {
        /// Which later pins the region serves.
        serves: Serves,
        /// Whether the pages are private, so that `madvise` or `mprotect` can take them from it.
        is_private: bool,
    },
    /// As [`Cache::pin_dmabuf`].
    DmaBuf(DmaBuf),
}

/// Which pins an owned region serves, of those that it has the rights for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serves {
    /// None: only its owner uses the key.
    Nobody,
    /// Those that ask for all of its remote rights, or for none.
    SameRights,
    /// All of them.
    FewerRights,
}

impl Pin {
    /// Whether any valid region that covers the buffer serves it.
    #[inline(always)]
    fn takes_any(&self) -> bool {
        self.is_cached() || matches!(self, Self::Lookup)
    }

    /// Whether a region that it registers stays until it is revoked, or a report ends it.
    fn lasts(&self) -> bool {
        self.is_persistent() || matches!(self, Self::Owned { is_private: true, .. })
    }

    /// Whether the caller vouches for the pages, short of an unmap.
    #[inline(always)]
    pub(super) fn is_persistent(&self) -> bool {
        matches!(self, Self::Persistent | Self::Dedicated)
    }

    /// Whether a region that it registers is an ordinary one, which monitors and eviction end.
    #[inline(always)]
    pub(super) fn is_cached(&self) -> bool {
        matches!(self, Self::Cached | Self::Kept | Self::Within(_))
    }
}

/// What [`Monitor::catch_up`](super::Monitor::catch_up) said, if this call has asked it yet.
pub(crate) type CaughtUp = Option<bool>;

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
        match hit::pin_fast(self, reader, request) {
            Ok(lease) => Ok(lease),
            Err(retry) => hit::pin_slow(self, reader, request, retry),
        }
    }

    /// Pins each of `requests` in turn, and has the monitor catch up only once for them all.
    /// Every buffer must be in place before this call.
    ///
    /// Requests with the same rights that adjoin in ascending order are registered together.
    pub fn pin_batch<'c>(
        &'c self,
        reader: Reader,
        mut requests: &[Request],
        mut each: impl FnMut(Request, Lease<'c, R::Key>),
    ) -> Result<(), Error> {
        let (mut caught_up, largest) = (None, self.largest_merge());
        while let Some((&first, rest)) = requests.split_first() {
            let mut all = self.pages(first)?;
            let join = |&&next: &&Request| {
                let adjoins = next.access == first.access && next.address >= all.start();
                let miss = adjoins.then(|| self.classify(next, &Pin::Cached).ok()).flatten();
                let pages = miss
                    .filter(|it| it.target().is_none() && it.pages.start() <= all.end())
                    .map(|it| it.pages);
                let joined = pages.map(|it| it.hull(all)).filter(|it| it.len() <= largest);
                joined.map(|joined| all = joined).is_some()
            };
            let (run, later) = requests.split_at(1 + rest.iter().take_while(join).count());
            // Only the first tries for them all, since one refusal would mostly be followed by more.
            let mut pin = if run.len() > 1 { Pin::Within(all) } else { Pin::Cached };
            for &request in run {
                let pin = core::mem::replace(&mut pin, Pin::Cached);
                each(request, self.acquire(reader, request, &pin, &mut caught_up)?);
            }
            requests = later;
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
        Error::if_cached(self.acquire(
            reader,
            Request { address, len, access },
            &Pin::Lookup,
            &mut None,
        ))
    }

    /// Registers the buffer for this lease alone, past the cache but within its limits.
    #[doc(alias = "bypass")]
    pub fn pin_uncached(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        self.acquire(Reader::SHARED, Request { address, len, access }, &Pin::Uncached, &mut None)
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
        self.acquire(Reader::SHARED, Request { address, len, access }, &Pin::Persistent, &mut None)
    }

    /// Registers memory that the caller allocated and alone will release, as a pool does. Like a
    /// persistent region, but only [`revoke_owned`](Self::revoke_owned) ends it, it is not watched,
    /// and it also serves requests that ask for no remote right.
    pub fn pin_owned(&self, span: Span, access: Access) -> Result<Lease<'_, R::Key>, Error> {
        let request = Request::new(span.start(), span.len(), access);
        let pin = Pin::Owned { serves: Serves::SameRights, is_private: false };
        self.acquire(Reader::SHARED, request, &pin, &mut None)
    }

    /// Registers `len` bytes of a dma-buf for this lease alone. Work requests name them as `address`.
    ///
    /// `address` and the buffer's offset have to lie equally far into a page.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn pin_dmabuf(
        &self,
        buffer: DmaBuf,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Lease<'_, R::Key>, Error> {
        self.acquire(
            Reader::SHARED,
            Request { address, len, access },
            &Pin::DmaBuf(buffer),
            &mut None,
        )
    }

    /// Does any kind of `pin`. Calls on caches with one monitor can share `caught_up`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn acquire(
        &self,
        reader: Reader,
        request: Request,
        pin: &Pin,
        caught_up: &mut Option<bool>,
    ) -> Result<Lease<'_, R::Key>, Error> {
        let (Request { address, len, access }, conflicts) =
            (request, conflicts_with(request.access));
        for way in 0..if pin.takes_any() { 2 } else { 0 } {
            let id = self.index.get(address, access, way);
            if self.region(id).serves(address, len, conflicts | CLOSED)
                && let Some(lease) = self.hit(reader, request, (id, way), caught_up)
            {
                return Ok(lease);
            }
        }
        let id = self.find_or_register(address, len, access, pin, caught_up)?;
        // SAFETY: the region was registered when its lease was counted, under the lock.
        Ok(unsafe { self.hold(self.region(id), None).confirm() })
    }

    /// Returns a region with a lease counted for the caller.
    #[inline(never)]
    fn find_or_register(
        &self,
        address: usize,
        len: usize,
        access: Access,
        pin: &Pin,
        caught_up: &mut CaughtUp,
    ) -> Result<u32, Error> {
        let request = Request { address, len, access };
        let mut miss = self.classify(request, pin)?;
        let searches = !matches!(pin, Pin::Owned { .. });
        miss.is_unsettled = !self.is_gate_open() && self.tend_gate() && searches;
        let mut metadata = self.current_metadata()?;
        // Most misses are on the host's memory, in pages that no region touches.
        let is_plain = pin.is_cached() && miss.target().is_none();
        if !is_plain || metadata.tree.overlapping(miss.pages).next().is_some() {
            metadata = match self.find(metadata, request, &mut miss, caught_up)? {
                ControlFlow::Break(id) => return Ok(id),
                ControlFlow::Continue(metadata) => metadata,
            };
        }
        self.register(metadata, &mut miss)
    }

    /// Counts a lease on a region of the tree, or else gives the lock back for registering `miss`.
    #[inline(never)]
    fn find<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        request: Request,
        miss: &mut Miss,
        caught_up: &mut CaughtUp,
    ) -> Result<ControlFlow<u32, Guard<'c, 's, L>>, Error> {
        let (mut round, mut is_prepared) = (0_u32, miss.target().is_none() && !miss.pin.lasts());
        loop {
            let (found, should_wait) = self.search(&metadata, miss, *caught_up == Some(false));
            if let Some(id) = found {
                if self.lease_found(metadata, id, request, miss.pin.takes_any(), caught_up)? {
                    return Ok(ControlFlow::Break(id));
                }
            // Registering takes longer the more pages there are, and so does the wait for it.
            } else if should_wait && round as usize <= MAX_PAUSES as usize + miss.pages.len() / 4096
            {
                drop(metadata);
                self.environment.host.pause(round);
                round = round.saturating_add(1);
            } else if matches!(miss.pin, Pin::Lookup | Pin::Tightest) {
                return Err(Error::NotCached);
            } else if core::mem::replace(&mut is_prepared, true) {
                return Ok(ControlFlow::Continue(metadata));
            } else {
                drop(metadata);
                self.prepare(miss)?;
            }
            metadata = self.current_metadata()?;
        }
    }

    /// Counts a lease on the valid region `id`, unless that turns out to be stale.
    fn lease_found(
        &self,
        metadata: Guard<'_, 's, L>,
        id: u32,
        request: Request,
        adds_hint: bool,
        caught_up: &mut CaughtUp,
    ) -> Result<bool, Error> {
        let region = self.region(id);
        region.touch(0, ONE_LEASE).then_some(()).ok_or(Error::TooManyLeases)?;
        // SAFETY: the region was valid under the lock when the lease was counted.
        let lease = unsafe { self.hold(region, None).confirm() };
        // It is dropped before the lease is, whose release may take it.
        let mut metadata: Guard<'_, 's, L> = metadata;
        if region.state() & ASKS != 0 {
            drop(metadata);
            let is_right = self.ask(&lease, request.buffer(), caught_up);
            metadata = self.current_metadata()?;
            if !is_right && region.state() & LAGGING == 0 {
                self.invalidate_region(&mut metadata, id);
            }
            if !is_right || !metadata.phase(id).is_valid() {
                return Ok(false);
            }
        }
        metadata.statistics.hits += 1;
        drop(metadata);
        if adds_hint && region.state() & CLOSED == 0 {
            // The region that had the first way moves to the second, for requests that it still serves.
            self.index.swap_ways(request.address, request.access);
            let rest = Span::stored(request.address, region.pages().end());
            self.add_hints(id, rest, HINTED_PAGES, request.access);
        }
        core::mem::forget(lease);
        Ok(true)
    }

    /// The valid region that serves `miss` best. Without one, it notes why in `miss`, and says whether
    /// it is better to wait for another thread's registration.
    fn search(
        &self,
        metadata: &CacheMetadata<'_>,
        miss: &mut Miss,
        is_behind: bool,
    ) -> (Option<u32>, bool) {
        let (pages, pin, conflicts) = (miss.pages, miss.pin, conflicts_with(miss.access));
        if matches!(pin, Pin::Uncached | Pin::Dedicated | Pin::Owned { .. } | Pin::DmaBuf(_)) {
            return (None, false);
        }
        let (mut partial, mut rights, mut lags, mut best) = (false, false, false, None);
        // Whether another thread is registering these pages, and whether with these rights.
        let (mut is_coming, mut will_serve) = (false, false);
        for (id, span) in metadata.tree.overlapping(pages) {
            let (record, state) = (&metadata.records[id as usize], self.region(id).state());
            let is_persistent =
                record.phase == Phase::Lasting && record.yields_to == Authority::Flush;
            if !record.phase.is_valid() {
                is_coming |= span.covers(pages);
                will_serve |= span.covers(pages) && state & conflicts == 0;
            } else if !self.is_for(metadata, id, miss.target()) || self.is_detached(metadata, id) {
            } else if !span.covers(pages) {
                partial = true;
            } else if state & conflicts != 0 {
                rights = true;
            } else if state & LAGGING != 0 && is_behind
                || miss.is_unsettled && record.yields_to == Authority::Suspicion
            {
                lags = true;
            } else if is_persistent || pin != Pin::Persistent {
                let cost = if pin == Pin::Tightest { span.len() } else { state & LAGGING };
                best = best.filter(|&(least, _)| least <= cost).or(Some((cost, id)));
                if cost == 0 {
                    break;
                }
            }
        }
        if best.is_none() && pin.is_cached() {
            miss.has_neighbours |= partial || rights || will_serve;
            miss.reason = match (rights, partial) {
                (true, _) => |misses| &mut misses.rights,
                (_, true) => |misses| &mut misses.partial,
                _ => |misses| &mut misses.absent,
            };
            if lags || miss.target().is_some_and(|it| it.id.is_none()) {
                miss.pin = Pin::Uncached;
                if !miss.is_unsettled {
                    miss.reason = |misses| &mut misses.unwatchable;
                }
            }
        }
        let is_worth_it =
            || will_serve && self.config.leave_pinned || !self.has_room(metadata, pages);
        (best.map(|(_, id)| id), is_coming && miss.pin.is_cached() && is_worth_it())
    }

    /// What comes before registering device memory or a persistent region, with no lock held.
    #[cold]
    fn prepare(&self, miss: &Miss) -> Result<(), Error> {
        if miss.pin.lasts() {
            // A late report about an earlier mapping at this address would end the new region.
            (0..CATCH_UP_ATTEMPTS).any(|_| self.environment.monitor.catch_up());
        }
        let target = miss.target().filter(|_| miss.pin.is_cached());
        target.map_or(Ok(()), |target| self.review_allocations(target.whole))
    }

    /// Points the first `most` pages of `span` at `id`, which is leased.
    ///
    /// A region that holds the last page keeps it, since more of its requests may start there. So it does
    /// not matter which of two neighbours comes first.
    #[inline(always)]
    pub(super) fn add_hints(&self, id: u32, span: Span, most: usize, access: Access) {
        let last = Index::page_of(span.end() - 1);
        let rival = || self.region(self.index.get(last, access, 0));
        let is_taken =
            last > span.start() && rival().serves(last, 1, conflicts_with(access) | CLOSED);
        self.index.set(
            if is_taken { Span::stored(span.start(), last) } else { span },
            most,
            access,
            id,
        );
    }

    /// Corrects the `error` of a batch that held the distinct `regions`, since no retry can release those.
    #[doc(hidden)]
    pub fn batch_error(&self, error: Error, regions: impl Iterator<Item = Span>) -> Error {
        let (Error::Exhausted { bytes, limit, pinned_bytes, .. }, Ok(metadata)) =
            (error, self.metadata())
        else {
            return error;
        };
        let in_tree = |pages| metadata.tree.covering(pages).find(|&(_, it)| it == pages);
        let own = regions.filter_map(|pages| match in_tree(pages) {
            Some((id, _)) if metadata.phase(id).is_lasting() => None,
            found => Some(found.map_or(pages.len(), |(id, _)| self.charge(&metadata, id))),
        });
        let (count, own_bytes) = own.fold((0, 0), |(count, sum), bytes| (count + 1, sum + bytes));
        let lasting_bytes = self.budget().lasting();
        let staying = lasting_bytes + own_bytes;
        let is_hopeless = match limit {
            Limit::Regions(most) => metadata.lasting + count >= most,
            Limit::Bytes(most) => bytes > most.saturating_sub(staying),
            _ => pinned_bytes <= staying && metadata.charged <= metadata.lasting + count,
        };
        let bytes = bytes + own_bytes;
        if is_hopeless { Error::NoRoom { bytes, limit, lasting_bytes } } else { error }
    }
}
