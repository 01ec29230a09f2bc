//! Registering a new region.
#![allow(unsafe_code, reason = "publishes the key")]

use scopeguard::{ScopeGuard, guard};

use super::environment::Terms;
use super::merge::Plan;
use super::metadata::{Backing, CacheMetadata, List, Phase};
use super::region::{CHECKED, CLOSED, Check, EXPOSED, FENCED, LAGGING, RETIRED, rights_flags};
use super::statistics::Reason;
use super::{Cache, Error, Guard, Lease, Limit, Misses, Notice, Unwatched};
use crate::{Access, DeviceError, Lock, Registrar, Span};

/// Whether the new region may serve later requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    Never,
    IfWatched { has_neighbours: bool },
    Forever,
    ForOwner { widens_rights: bool },
}

#[derive(Clone, Copy)]
pub(super) struct Miss {
    pub(super) pages: Span,
    pub(super) access: Access,
    pub(super) keep: Keep,
    /// Whether a watched region outlasts its leases.
    pub(super) stays: bool,
    pub(super) reason: Reason,
}

impl Miss {
    pub(super) fn requested(pages: Span, access: Access, keep: Keep) -> Self {
        Self {
            pages,
            access: access.with_implied(),
            keep,
            stays: false,
            reason: |misses| &mut misses.requested,
        }
    }

    pub(super) fn plain(&self) -> Plan {
        Plan { pages: self.pages, access: self.access }
    }
}

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    #[inline(always)]
    pub(super) fn register<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        miss: Miss,
    ) -> Result<Lease<'c, R::Key>, Error> {
        if self.is_on_demand(miss.access) {
            return self.register_on_demand(metadata, miss);
        }
        let bytes = miss.pages.len();
        if bytes > self.max_region_bytes {
            return Err(Error::TooLarge {
                bytes,
                limit: Limit::RegionBytes(self.max_region_bytes),
            });
        }
        if bytes > self.budget().limit() {
            return Err(Error::TooLarge { bytes, limit: Limit::Bytes(self.budget().limit()) });
        }
        if metadata.len(List::Garbage) != 0 {
            // A failure is counted and sent to the host. It is not this pin's.
            let _ = self.collect_garbage(&mut metadata);
        }

        metadata.merge_credit = metadata.merge_credit.saturating_add(bytes);
        if miss.keep == (Keep::IfWatched { has_neighbours: true }) {
            return self.register_merged(metadata, miss);
        }
        self.attempt(metadata, miss, miss.plain())
    }

    #[inline(never)]
    fn register_merged<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        miss: Miss,
    ) -> Result<Lease<'c, R::Key>, Error> {
        let mut plan = self.merged(&metadata, miss.plain());
        metadata.merge_credit -= plan.pages.len() - miss.pages.len();
        loop {
            match self.attempt(metadata, miss, plan) {
                Err(_) if plan != miss.plain() => {
                    (metadata, plan) = (self.current_metadata()?, miss.plain())
                }
                result => return result,
            }
        }
    }

    /// Registers `plan` and publishes its region. It is inlined, so that the common miss sheds all
    /// that has to do with merging.
    #[inline(always)]
    fn attempt<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        mut miss: Miss,
        plan: Plan,
    ) -> Result<Lease<'c, R::Key>, Error> {
        let id = self.reserve(&mut metadata, miss, plan, Backing::Pinned)?;
        let freed = metadata.freed;
        drop(metadata);
        // In case the monitor or the registrar panics.
        let charge = guard((), |()| _ = self.metadata().map(|mut it| self.free(&mut it, id)));
        self.environment.host.before_registering();
        let since = self.now();

        let is_merged = plan != miss.plain();
        const PROMPT: Terms = Terms::Notice(Notice::Prompt);
        let watched = match miss.keep {
            Keep::Never | Keep::ForOwner { .. } => Ok(PROMPT),
            Keep::IfWatched { .. } => self.watch(plan.pages, false),
            // The caller vouches. Watching as well catches one who forgets to revoke.
            Keep::Forever => match self.watch(plan.pages, true) {
                checked @ Ok(Terms::Checked(_)) => checked,
                _ => Ok(PROMPT),
            },
        };
        let registered = match watched {
            Err(_) if is_merged => Err(refused(plan.pages, DeviceError::BadAddress)),
            _ if is_merged => self
                .registrar
                .register(plan.pages, plan.access)
                .map_err(|cause| refused(plan.pages, cause)),
            _ => {
                if watched.is_err() {
                    // It will serve nobody else, so nobody should wait for it.
                    self.metadata()?.set_phase(id, Phase::SingleUse);
                }
                let register = || self.registrar.register(plan.pages, plan.access);
                self.retry(plan, Backing::Pinned, freed, register)
            }
        };
        ScopeGuard::into_inner(charge);

        let mut metadata = self.metadata()?;
        let key = registered.inspect_err(|_| self.free(&mut metadata, id))?;
        let flags = match watched {
            Ok(Terms::Notice(Notice::Prompt)) => 0,
            Ok(Terms::Notice(Notice::Lagging)) => LAGGING,
            Ok(Terms::Checked(tag)) => {
                // SAFETY: this thread reserved the region, and has not published it.
                unsafe { self.set_check(&mut metadata, id, Check::Tag(tag)) };
                CHECKED
            }
            Err(why) => {
                (miss.keep, miss.reason) = (Keep::Never, reason_for(why));
                0
            }
        };
        let lease = self.publish(metadata, id, key, miss, plan, flags);
        self.note_registered(miss, plan, since);
        Ok(lease)
    }

    /// The observer's time, if there is one.
    #[inline(always)]
    pub(super) fn now(&self) -> u64 {
        self.environment.observer.map_or(0, |observer| observer.now())
    }

    #[inline(always)]
    pub(super) fn note_registered(&self, miss: Miss, plan: Plan, since: u64) {
        if let Some(observer) = self.environment.observer {
            let mut reason = Misses::default();
            *(miss.reason)(&mut reason) = 1;
            observer.registered(miss.pages, plan.pages, reason, since);
        }
    }

    #[inline(always)]
    fn watch(&self, pages: Span, is_persistent: bool) -> Result<Terms, Unwatched> {
        match self.environment.inspector {
            Some(inspector) => inspector.watch(pages, is_persistent),
            None => self.environment.monitor.watch(pages).map(Terms::Notice),
        }
    }

    /// # Safety
    /// The caller has reserved `id`, and has not published it since.
    pub(super) unsafe fn set_check(&self, metadata: &mut CacheMetadata<'_>, id: u32, check: Check) {
        let pages = self.region(id).pages();
        metadata.checked_hull = Some(metadata.checked_hull.map_or(pages, |hull| hull.hull(pages)));
        // SAFETY: the caller's promise.
        unsafe { self.region(id).set_check(check) };
    }

    /// Makes the reserved region `id` a registered one with `flags`, and returns its first lease.
    #[inline(always)]
    pub(super) fn publish<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        id: u32,
        key: R::Key,
        miss: Miss,
        plan: Plan,
        flags: usize,
    ) -> Lease<'c, R::Key> {
        let is_open = self.commit(&mut metadata, id, key, miss, plan, flags);
        if metadata.len(List::Garbage) != 0 {
            self.collect_beside(&mut metadata, id);
        }
        drop(metadata);
        if is_open {
            self.index.add_region(id, plan.pages);
        }
        // SAFETY: `commit` published the key with this lease counted.
        unsafe { self.hold(self.region(id), None).confirm() }
    }

    /// Collects garbage while `id` has a lease counted that no value owns yet.
    #[inline(never)]
    fn collect_beside(&self, metadata: &mut Guard<'_, 's, L>, id: u32) {
        // If the registrar panics, the lease ends, and a later collection takes the region.
        let mut metadata = guard(metadata, |metadata| {
            self.region(id).uncount();
            self.retire(metadata, id);
        });
        // As in `register`.
        let _ = self.collect_garbage(&mut metadata);
        ScopeGuard::into_inner(metadata);
    }

    /// Publishes the region, and returns whether it takes lock-free hits.
    ///
    /// Events still in the journal need no look: no hit passes before they are applied, and by
    /// then the region is in the tree to be found.
    #[inline(always)]
    fn commit(
        &self,
        metadata: &mut CacheMetadata<'_>,
        id: u32,
        key: R::Key,
        miss: Miss,
        plan: Plan,
        flags: usize,
    ) -> bool {
        let phase = match miss.keep {
            _ if metadata.phase(id) == Phase::SingleUse => Phase::Held,
            Keep::Never => Phase::Held,
            Keep::IfWatched { .. } if miss.stays => Phase::Cached,
            Keep::IfWatched { .. } => Phase::Transient,
            Keep::Forever => Phase::Persistent,
            Keep::ForOwner { .. } => Phase::Owned,
        };
        if phase == Phase::Cached && miss.keep == (Keep::IfWatched { has_neighbours: true }) {
            let mut from = plan.pages.start();
            while let Some((absorbed, span)) = self.next_absorbed(metadata, plan, from, |_| true) {
                from = span.start();
                metadata.statistics.merges += 1;
                self.retire(metadata, absorbed);
            }
        }
        if phase == Phase::Cached
            && metadata.backing(id) == Backing::Pinned
            && metadata.loops.take_vacancy()
        {
            metadata.record(id).clock = List::Surplus;
        }
        metadata.set_phase(id, phase);
        if phase.is_lasting() {
            self.begin_lasting(metadata, id);
        }

        let is_open = matches!(phase, Phase::Cached | Phase::Persistent | Phase::Owned);
        // Its owner chose the rights of owned memory, so it also serves those who need none.
        let waived = if phase == Phase::Owned { EXPOSED } else { 0 };
        let widens = miss.keep == (Keep::ForOwner { widens_rights: true });
        let state = rights_flags(plan.access, self.config.widen_rights || widens) & !waived
            | if is_open { 0 } else { CLOSED | RETIRED }
            | flags
            | if self.has_barrier { 0 } else { FENCED };
        // SAFETY: this thread reserved the region, and publishes it only here.
        unsafe { self.region(id).publish(key, state) };

        let statistics = &mut metadata.statistics;
        *(miss.reason)(&mut statistics.misses) += 1;
        statistics.regions += 1;
        statistics.bytes += plan.pages.len();
        statistics.peak_regions = statistics.peak_regions.max(statistics.regions);
        statistics.peak_bytes = statistics.peak_bytes.max(statistics.bytes);
        is_open
    }
}

pub(super) fn refused(pages: Span, cause: DeviceError) -> Error {
    Error::Register { pages, cause }
}

fn reason_for(why: Unwatched) -> Reason {
    match why {
        Unwatched::NoMonitor => |misses| &mut misses.no_monitor,
        Unwatched::SharedMapping => |misses| &mut misses.shared_mapping,
        Unwatched::Inaccessible => |misses| &mut misses.inaccessible,
        Unwatched::Refused => |misses| &mut misses.unwatchable,
    }
}
