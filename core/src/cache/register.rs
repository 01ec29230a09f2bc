//! Registering a new region, which may take in more than was asked for.
//!
//! A neighbour that sticks out is absorbed only if it is idle, since a leased one would stay pinned
//! beside its copy. It also has to be at most twice as large as what has been gathered so far.
//! Each miss earns credit for the bytes that it asks for, and a merge spends it on the bytes that
//! it adds. So the cache never registers more than twice the bytes that its misses ask for.
#![allow(unsafe_code, reason = "publishes the key")]

use scopeguard::{ScopeGuard, guard};

use super::acquire::Serves;
use super::classify::Target;
use super::environment::{HAS_CHECKS, HAS_DEVICES, Terms};
use super::metadata::{Backing, CacheMetadata, List, Phase};
use super::region::{
    CHECKED, CLOSED, EXPOSED, FENCED, LAGGING, RETIRED, conflicts_with, rights_flags,
};
use super::statistics::Reason;
use super::{Cache, Error, Guard, Limit, Misses, Notice, Pin, Unwatched};
use crate::{Access, DeviceError, Lock, Registrar, Span};

/// Pages of a new region that get their hint at once. The rest get it on first use.
const HINTED_PAGES: usize = 1 << 16;

/// A request that no region serves.
pub(super) struct Miss {
    pub(super) pages: Span,
    pub(super) access: Access,
    pub(super) plan: Plan,
    pub(super) pin: Pin,
    pub(super) target: Option<Target>,
    pub(super) backing: Backing,
    /// Whether there may be regions to absorb.
    pub(super) has_neighbours: bool,
    /// Whether to pass over the regions that rely on the monitor.
    pub(super) is_unsettled: bool,
    pub(super) reason: Reason,
}

impl Miss {
    #[inline(always)]
    pub(super) fn target(&self) -> Option<Target> {
        self.target.filter(|_| HAS_DEVICES)
    }

    /// Whether the plan is for more than was asked for.
    pub(super) fn is_wide(&self) -> bool {
        self.plan != Plan { pages: self.pages, access: self.access }
    }
}

/// What to register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) pages: Span,
    pub(super) access: Access,
}

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// Registers more than `miss` asks for if that is worthwhile, and otherwise or after a failure just that.
    /// Returns the region, with a lease counted for the caller.
    #[inline(always)]
    pub(super) fn register<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        miss: &mut Miss,
    ) -> Result<u32, Error> {
        let (bytes, most) = (miss.pages.len(), self.max_region_bytes);
        if bytes > most {
            return Err(Error::TooLarge { bytes, limit: Limit::RegionBytes(most) });
        }
        let charge = miss.backing.charge(miss.pages);
        if metadata.len(List::Garbage) != 0 {
            // A failure is counted and sent to the host. It is not this pin's.
            let _ = self.collect_garbage(&mut metadata);
        }
        metadata.merge_credit = metadata.merge_credit.saturating_add(charge);
        if miss.has_neighbours || miss.target().is_some() {
            let plain = miss.plan;
            miss.plan = self.widen(&mut metadata, miss);
            if miss.is_wide() {
                if let Ok(id) = self.attempt(metadata, miss) {
                    return Ok(id);
                }
                (metadata, miss.plan) = (self.current_metadata()?, plain);
            }
        }
        self.attempt(metadata, miss)
    }

    /// Whether its region outlasts its leases, until it is evicted.
    fn stays(&self, miss: &Miss) -> bool {
        // Beyond the limit, its pages might be freed and stay pinned with no room to spare.
        let is_safe = || self.budget().available() != 0 || !self.is_overdrawn_alone(miss);
        miss.pin.is_cached() && (self.config.leave_pinned || miss.pin == Pin::Kept) && is_safe()
    }

    #[cold]
    fn is_overdrawn_alone(&self, miss: &Miss) -> bool {
        miss.backing == Backing::Pinned
            && self.budget().used() > self.budget().limit()
            && !self.environment.host.has_collector()
    }

    #[inline(never)]
    fn attempt(&self, mut metadata: Guard<'_, 's, L>, miss: &mut Miss) -> Result<u32, Error> {
        let id = self.reserve(&mut metadata, miss)?;
        let (freed, events, is_vouched) =
            (metadata.freed, metadata.events, metadata.vouches_for(miss.plan.pages));
        let (mut terms, mut since) = (Terms::Notice(Notice::Prompt), 0);
        // After a failure, or if the monitor or the registrar panics, the id is free again.
        let mut reserved = guard(&mut metadata, |metadata| self.free(metadata, id));
        let key = Guard::unlocked(&mut reserved, || {
            self.environment.host.before_registering();
            since = self.now();
            // Either way, a miss has the monitor look at more than its canary.
            let renew = || (self.environment.monitor.review(), terms).1;
            match if is_vouched { Ok(renew()) } else { self.vouch(miss) } {
                Ok(given) => terms = given,
                Err(_) if miss.is_wide() => return Err(Error::NotCached),
                Err(why) => {
                    (miss.pin, miss.reason) = (Pin::Uncached, reason_for(why));
                    // It will serve nobody else, so nobody should wait for it.
                    self.metadata()?.set_phase(id, Phase::SingleUse);
                }
            }
            self.call_registrar(miss).or_else(|cause| self.retry(miss, cause, freed))
        })?;
        ScopeGuard::into_inner(reserved);

        if let Terms::Within(span) = terms
            && metadata.events == events
        {
            metadata.vouched = Some(span);
        }
        let is_open = self.publish(&mut metadata, id, key, miss, terms);
        if metadata.len(List::Garbage) != 0 {
            // If the registrar panics, the lease ends, and a later collection takes the region.
            let mut metadata = guard(&mut metadata, |metadata| {
                self.region(id).uncount();
                self.retire(metadata, id);
            });
            // As in `register`.
            let _ = self.collect_garbage(&mut metadata);
            ScopeGuard::into_inner(metadata);
        }
        drop(metadata);
        if is_open {
            self.add_hints(id, miss.plan.pages, HINTED_PAGES, miss.access);
        }
        if let Some(observer) = self.environment.observer() {
            // SAFETY: the key was published with this lease counted.
            let (lease, mut reason) =
                (unsafe { self.hold(self.region(id), None).confirm() }, Misses::default());
            *(miss.reason)(&mut reason) = 1;
            observer.registered(miss.pages, miss.plan.pages, reason, since);
            core::mem::forget(lease);
        }
        Ok(id)
    }

    /// Calls the registrar once, in the way that this kind of memory needs.
    #[inline(always)]
    pub(super) fn call_registrar(&self, miss: &Miss) -> Result<R::Key, DeviceError> {
        let Plan { pages, access } = miss.plan;
        if miss.backing != Backing::Device {
            return self.registrar.register(pages, access);
        }
        core::hint::cold_path();
        let register = |dmabuf| self.registrar.register_device_memory(pages, access, dmabuf);
        let Some((target, memory)) = miss.target().zip(self.environment.device_memory()) else {
            return register(if let Pin::DmaBuf(buffer) = miss.pin { Some(buffer) } else { None });
        };
        let mut exported = Err(DeviceError::Unsupported);
        memory.export(pages, target.inside, &mut |dmabuf| {
            exported = exported.or_else(|_| register(Some(dmabuf)));
            exported.map(drop)
        });
        exported
            .or_else(|it| if it == DeviceError::OutOfResources { Err(it) } else { register(None) })
    }

    /// Makes the reserved region `id` a registered one with one lease, and returns whether it takes
    /// lock-free hits.
    ///
    /// Events still in the journal need no look: no hit passes before they are applied, and by
    /// then the region is in the tree to be found.
    #[inline(always)]
    fn publish(
        &self,
        metadata: &mut CacheMetadata<'_>,
        id: u32,
        key: R::Key,
        miss: &Miss,
        terms: Terms,
    ) -> bool {
        let plan = miss.plan;
        let phase = match metadata.phase(id) {
            Phase::SingleUse => Phase::Held,
            _ if self.stays(miss) => Phase::Cached,
            _ if miss.pin.is_cached() => Phase::Transient,
            _ => Phase::Lasting,
        };
        if phase == Phase::Cached && miss.has_neighbours {
            let mut from = 0;
            while self.absorb_next(metadata, plan, &mut from, false) {}
        }
        if phase == Phase::Cached
            && miss.backing == Backing::Pinned
            && metadata.loops.take_vacancy()
        {
            metadata.record(id).clock = List::Surplus;
        }
        metadata.set_phase(id, phase);
        if phase == Phase::Lasting {
            self.begin_lasting(metadata, id);
        }

        let check = Self::check_for(miss, terms).filter(|_| HAS_CHECKS);
        if check.is_some() {
            let grown = |hull: Option<Span>| Some(hull.unwrap_or(plan.pages).hull(plan.pages));
            metadata.checked_hull = grown(metadata.checked_hull);
            if miss.target().is_some() {
                metadata.device_hull = grown(metadata.device_hull);
            }
        }
        let is_open = matches!(phase, Phase::Cached | Phase::Lasting);
        let rights = match miss.pin {
            // Its owner chose the rights of owned memory, so it also serves those who need none.
            Pin::Owned { serves, .. } => {
                let widens = self.config.widen_rights || serves == Serves::FewerRights;
                rights_flags(plan.access, widens) & !EXPOSED
                    | if serves == Serves::Nobody { CLOSED } else { 0 }
            }
            pin => rights_flags(plan.access, self.config.widen_rights || pin == Pin::Dedicated),
        };
        let state = rights
            | if is_open { 0 } else { CLOSED | RETIRED }
            | if check.is_some() { CHECKED } else { 0 }
            | if terms == Terms::Notice(Notice::Lagging) { LAGGING } else { 0 }
            | if self.has_barrier { 0 } else { FENCED };
        // SAFETY: this thread reserved the region, and publishes it only here.
        unsafe { self.region(id).publish(key, check, state) };

        let statistics = &mut metadata.statistics;
        *(miss.reason)(&mut statistics.misses) += 1;
        statistics.regions += 1;
        statistics.bytes += plan.pages.len();
        statistics.peak_regions = statistics.peak_regions.max(statistics.regions);
        statistics.peak_bytes = statistics.peak_bytes.max(statistics.bytes);
        state & CLOSED == 0
    }

    /// A small lease holds its whole region, which must not be most of the budget.
    pub(super) fn largest_merge(&self) -> usize {
        self.max_region_bytes.min(self.budget().limit() / 4)
    }

    /// Extends `miss` over its allocation of device memory, or else over its batch and the valid regions
    /// that it should replace, and over nothing else.
    #[inline(never)]
    fn widen(&self, metadata: &mut CacheMetadata<'_>, miss: &mut Miss) -> Plan {
        miss.has_neighbours &= miss.backing == Backing::Pinned && miss.pin.is_cached();
        if !miss.has_neighbours {
            // An allocation may hold other requests' tensors, which are not for a peer to reach.
            let may_widen = self.config.widen_rights || miss.access.remote().is_empty();
            let fits =
                |it: &Span| may_widen && self.stays(miss) && it.len() <= self.max_region_bytes;
            return Plan {
                pages: miss.target().map(|it| it.whole).filter(fits).unwrap_or(miss.pages),
                ..miss.plan
            };
        }
        let asked = if let Pin::Within(all) = miss.pin { all.hull(miss.pages) } else { miss.pages };
        let largest = self.largest_merge().min(asked.len().saturating_add(metadata.merge_credit));
        let mut plan = Plan { pages: asked, access: miss.access };
        let can_merge = |id, access| {
            let differences = self.region(id).access() ^ access;
            // A region that has a check may be stale, and its addresses anybody's.
            metadata.is_replaceable(id)
                && self.region(id).state() & CHECKED == 0
                && !differences.contains(Access::RELAXED_ORDERING)
                && (self.config.widen_rights || differences.remote().is_empty())
        };
        loop {
            let pages = plan.pages;
            let is_worthwhile = |&(id, span): &(u32, Span)| {
                can_merge(id, plan.access)
                    && span.len() / 2 <= pages.len()
                    && pages.hull(span).len() <= largest
                    && !self.is_leased(metadata, id)
            };
            let across = |edge: usize| Span::new(edge.wrapping_sub(1), 2);
            let mut edges = [pages.start(), pages.end()].into_iter().filter_map(across);
            match edges.find_map(|edge| metadata.tree.covering(edge).find(is_worthwhile)) {
                Some((_, span)) => plan.pages = pages.hull(span),
                None => break,
            }
        }
        for (id, span) in metadata.tree.overlapping(plan.pages) {
            if plan.pages.covers(span) && can_merge(id, plan.access) {
                plan.access |= self.region(id).access();
            }
        }
        metadata.merge_credit -= plan.pages.len() - asked.len();
        plan
    }

    /// Retires the next region from `from` on whose requests a region made to `plan` would all serve.
    /// Returns whether there was one.
    pub(super) fn absorb_next(
        &self,
        metadata: &mut CacheMetadata<'_>,
        plan: Plan,
        from: &mut usize,
        spares_leased: bool,
    ) -> bool {
        let flags = rights_flags(plan.access, self.config.widen_rights);
        let is_absorbed = |&(id, span): &(u32, Span)| {
            metadata.is_replaceable(id)
                && plan.pages.covers(span)
                && flags & conflicts_with(self.region(id).access()) == 0
                && !(spares_leased && self.is_leased(metadata, id))
        };
        let rest = Span::between(plan.pages.start().max(*from), plan.pages.end());
        let Some((id, span)) = rest.and_then(|it| metadata.tree.overlapping(it).find(is_absorbed))
        else {
            return false;
        };
        *from = span.start();
        metadata.statistics.merges += 1;
        self.retire(metadata, id);
        true
    }
}

fn reason_for(why: Unwatched) -> Reason {
    match why {
        Unwatched::NoMonitor => |misses| &mut misses.no_monitor,
        Unwatched::SharedMapping => |misses| &mut misses.shared_mapping,
        Unwatched::Inaccessible => |misses| &mut misses.inaccessible,
        Unwatched::Refused => |misses| &mut misses.unwatchable,
        Unwatched::Pending => |misses| &mut misses.absent,
    }
}
