//! What memory a buffer is in, who vouches for its region, and whether they still do.
#![allow(unsafe_code, reason = "reads the check that a lease or the lock guards")]

use super::environment::{HAS_CHECKS, Terms};
use super::metadata::{Backing, CacheMetadata};
use super::region::{CHECKED, LAGGING};
use super::register::{Miss, Plan};
use super::statistics::Reason;
use super::{Cache, CaughtUp, Error, Lease, Location, Notice, Pin, Request, Unwatched};
use crate::sync::Relaxed;
use crate::{Access, DmaBuf, Lock, Registrar, Span};

/// How many regions one step of a review looks at.
const BATCH: usize = 16;

/// The device memory that a buffer lies in.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// The pages of its allocation.
    pub(super) whole: Span,
    /// Where the buffer starts.
    pub(super) inside: usize,
    pub(super) id: Option<u64>,
    /// Whether it goes over several allocations, which `id` then stands for together.
    has_several: bool,
}

/// What each hit has to ask about a region that no report keeps exact.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)] // `pindown_hit.h` reads the first.
pub(super) enum Check {
    /// Whether the classifier's counter still has this value.
    Count(usize),
    /// Whether the classifier still accepts this.
    Tag(u64),
    /// Whether the buffer is still in this allocation, as the byte `offset` into the region was.
    Allocation { offset: u32, id: u64 },
    /// Whether the allocations that this stands for are still in place. A driver may end the whole region
    /// when one goes, so it is about them all, unless the caller vouches for the others.
    Allocations { is_vouched: bool, id: u64 },
    /// Whether it is still device memory without an id, as that byte was.
    Unidentified { offset: u32 },
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// The whole pages of a request.
    #[doc(hidden)]
    #[inline(always)]
    pub fn pages(&self, Request { address, len, .. }: Request) -> Result<Span, Error> {
        let pages = Span::new(address, len).and_then(|it| it.to_pages(self.config.page_size));
        pages.ok_or(if len == 0 { Error::Empty } else { Error::Wraps { address, len } })
    }

    /// What there would be to register for `request`.
    #[inline(always)]
    pub(super) fn classify(&self, request: Request, pin: &Pin) -> Result<Miss, Error> {
        let (pages, access) = (self.pages(request)?, request.access.with_implied());
        let (mut pin, mut target) = (*pin, None);
        match &mut pin {
            Pin::DmaBuf(DmaBuf { offset, .. }) => {
                let lead = (request.address - pages.start()) as u64;
                if *offset % self.config.page_size.bytes() as u64 != lead {
                    return Err(Error::Config(
                        "the address and the offset in the dma-buf must lie equally far into a page",
                    ));
                }
                *offset -= lead;
            }
            Pin::Owned { .. } => {}
            _ if !self.environment.device_memory().is_some_and(|it| it.is_active()) => {}
            Pin::Lookup | Pin::Tightest => target = self.locate(request, false).unwrap_or(None),
            _ => target = self.locate(request, pin.is_persistent())?,
        }
        let backing = match target.is_some() || matches!(pin, Pin::DmaBuf(_)) {
            true => Backing::Device,
            false if self.is_on_demand(access) => Backing::OnDemand,
            false => Backing::Pinned,
        };
        let reason: Reason =
            if pin.is_cached() { |it| &mut it.absent } else { |it| &mut it.requested };
        let (plan, has_neighbours) = (Plan { pages, access }, matches!(pin, Pin::Within(_)));
        let is_unsettled = false;
        Ok(Miss { pages, access, plan, pin, target, backing, has_neighbours, is_unsettled, reason })
    }

    #[inline(always)]
    fn is_on_demand(&self, access: Access) -> bool {
        self.on_demand >> (access.bits() % u32::BITS) & 1 == 1
    }

    /// Whether the buffer would stay cached whatever the monitor and the budget say.
    pub(crate) fn keeps_unpinned(&self, request: Request) -> bool {
        let stays =
            |it: Miss| it.target().map_or(it.backing == Backing::OnDemand, |it| it.id.is_some());
        self.config.leave_pinned && self.classify(request, &Pin::Cached).is_ok_and(stays)
    }

    #[inline(never)]
    fn locate(&self, request: Request, is_persistent: bool) -> Result<Option<Target>, Error> {
        let memory =
            self.environment.device_memory().filter(|_| !self.environment.host.is_inherited());
        let (Some(memory), inside, pages) = (memory, request.address, self.pages(request)?) else {
            return Ok(None);
        };
        let refuse = |reason, remedy| Err(Error::DeviceMemory { address: inside, reason, remedy });
        let (mut next, mut has_ids, mut shares_pages) = (inside, true, false);
        while next < pages.end() {
            let (span, id) = match memory.locate(next) {
                Location::Refused { reason, remedy } => return refuse(reason, remedy),
                Location::Allocation { span, id } if (span.start()..span.end()).contains(&next) => {
                    (span, id)
                }
                _ if next == inside => return Ok(None),
                _ => return refuse("it goes past the end of its allocation", "check the length"),
            };
            let whole = self.pages(Request::new(span.start(), span.len(), request.access))?;
            if next == inside && whole.end() >= pages.end() {
                return Ok(Some(Target { whole, inside, id, has_several: false }));
            }
            has_ids &= id.is_some() || next != inside;
            shares_pages |= whole != span;
            next = if whole.end() >= pages.end() { pages.end() } else { span.end() };
        }
        let id = (has_ids && !shares_pages).then(|| memory.identify_range(pages)).flatten();
        if is_persistent && has_ids && id.is_none() {
            return refuse(
                "it goes over several allocations that cannot be watched together",
                "pin each by itself",
            );
        }
        Ok(Some(Target { whole: pages, inside, id, has_several: true }))
    }

    /// On what terms the region for `miss` may serve later requests. No lock is held.
    #[inline(never)]
    pub(super) fn vouch(&self, miss: &Miss) -> Result<Terms, Unwatched> {
        const PROMPT: Terms = Terms::Notice(Notice::Prompt);
        let (pages, is_persistent) = (miss.plan.pages, miss.pin.is_persistent());
        if miss.backing == Backing::Device || !miss.pin.is_cached() && !is_persistent {
            return Ok(PROMPT);
        }
        let terms = match self.environment.classifier() {
            Some(classifier) => classifier.watch(pages, is_persistent),
            None => self.environment.monitor.watch(pages).map(Terms::Notice),
        };
        // There the caller vouches. Watching as well catches one who forgets to revoke.
        let is_vouched = is_persistent && !matches!(terms, Ok(Terms::Checked(_)));
        // A region that follows the pages is never stale. Watching it ends its key with the buffer.
        if is_vouched || miss.backing == Backing::OnDemand { Ok(PROMPT) } else { terms }
    }

    /// The check that the region for `miss` needs, if any.
    #[inline(always)]
    pub(super) fn check_for(miss: &Miss, terms: Terms) -> Option<Check> {
        let Some(Target { inside, id, has_several, .. }) = miss.target() else {
            return match terms {
                Terms::Checked(tag) => Some(Check::Tag(tag)),
                Terms::Counted(count) => Some(Check::Count(count)),
                _ => None,
            };
        };
        // Any byte will do that lies between the first page and that one.
        let offset = (inside - miss.plan.pages.start()).try_into().unwrap_or(u32::MAX);
        Some(match id {
            Some(id) if has_several => {
                Check::Allocations { is_vouched: miss.pin.is_persistent(), id }
            }
            Some(id) => Check::Allocation { id, offset },
            None => Check::Unidentified { offset },
        })
    }

    /// The check of a valid region, if it has one.
    #[inline]
    fn check_of(&self, metadata: &CacheMetadata<'_>, id: u32) -> Option<Check> {
        let has_one =
            HAS_CHECKS && self.region(id).state() & CHECKED != 0 && metadata.phase(id).is_valid();
        // SAFETY: a valid region stays registered while the lock is held.
        has_one.then(|| unsafe { self.region(id).check() })
    }

    /// Whether a valid region may be for the device memory `target`, or without one, for the host's.
    #[inline]
    pub(super) fn is_for(
        &self,
        metadata: &CacheMetadata<'_>,
        id: u32,
        target: Option<Target>,
    ) -> bool {
        let wanted = target.and_then(|it| it.id);
        match self.check_of(metadata, id) {
            Some(Check::Allocation { id, .. }) => wanted == Some(id),
            Some(Check::Allocations { .. }) => wanted.is_some(),
            _ => wanted.is_none(),
        }
    }

    /// Asks whether a leased region that lags or has a check is still right for a `buffer` in it.
    #[inline(never)]
    pub(super) fn ask(
        &self,
        lease: &Lease<'_, R::Key>,
        (address, len): (usize, usize),
        caught_up: &mut CaughtUp,
    ) -> bool {
        let region = lease.hold.region;
        if !HAS_CHECKS || region.state() & LAGGING != 0 {
            return *caught_up.get_or_insert_with(|| self.environment.monitor.catch_up());
        }
        // SAFETY: it has a check, which the lease keeps from changing.
        self.passes(unsafe { region.check() }, region.pages(), Span::new(address, len))
    }

    #[inline(always)]
    pub(super) fn has_count(&self, count: usize) -> bool {
        // Relaxed: a change that concerns the caller happened before its call.
        self.counter.load(Relaxed) == count
    }

    /// Without a `buffer`, it asks about the one for which the region was registered.
    fn passes(&self, check: Check, pages: Span, buffer: Option<Span>) -> bool {
        let (classifier, memory) =
            (self.environment.classifier(), self.environment.device_memory());
        let at = |offset| buffer.map_or(pages.start() + offset as usize, Span::start);
        match check {
            Check::Count(count) => self.has_count(count),
            Check::Tag(tag) => classifier.is_some_and(|it| it.is_current(pages, tag)),
            Check::Allocation { id, offset } => {
                memory.is_some_and(|it| it.is_current(at(offset), id))
            }
            Check::Allocations { is_vouched, id } => memory.is_some_and(|it| {
                it.is_range_current(buffer.filter(|_| is_vouched).unwrap_or(pages), id)
            }),
            Check::Unidentified { offset } => memory.is_some_and(|it| {
                matches!(it.locate(at(offset)), Location::Allocation { id: None, .. })
            }),
        }
    }

    /// Invalidates the regions in `span` that `accept` takes and that fail their checks.
    ///
    /// It looks at a few, from those that start at `from` on, and returns where to go on.
    pub(super) fn review(
        &self,
        span: Span,
        from: usize,
        accept: fn(&Check) -> bool,
    ) -> Result<Option<usize>, Error> {
        let Some(rest) = Span::between(span.start().max(from), span.end()) else { return Ok(None) };
        let (metadata, mut found) = (self.current_metadata()?, heapless::Vec::<_, BATCH>::new());
        let mut later = metadata.tree.overlapping(rest).filter(|(_, it)| it.start() >= from);
        for (id, pages) in later.by_ref().take(BATCH) {
            found.extend(self.check_of(&metadata, id).filter(accept).map(|it| (id, pages, it)));
        }
        let next = later.next().map(|(_, pages)| pages.start().max(from + 1));
        drop(metadata);
        for (id, pages, check) in found.into_iter().filter(|it| !self.passes(it.2, it.1, None)) {
            let mut metadata = self.metadata()?;
            // A region that has taken the id since, and is the same in every way, has failed too.
            if self.check_of(&metadata, id) == Some(check) && self.region(id).pages() == pages {
                self.invalidate_region(&mut metadata, id);
            }
        }
        Ok(next)
    }

    /// Invalidates the regions of freed allocations in `pages`, and of a few others.
    pub(super) fn review_allocations(&self, pages: Span) -> Result<(), Error> {
        self.review(pages, 0, Check::is_of_device)?;
        self.review_device_memory().map(drop)
    }

    /// Looks at the next few regions for those of freed allocations, which keep the device's memory from
    /// being used again. Returns whether there are more to look at, before it starts anew.
    #[doc(hidden)]
    pub fn review_device_memory(&self) -> Result<bool, Error> {
        let (hull, from) = self.metadata().map(|it| (it.device_hull, it.reviewed_to))?;
        let Some(hull) = hull else { return Ok(false) };
        let next = self.review(hull, from, Check::is_of_device)?;
        self.metadata()?.reviewed_to = next.unwrap_or(0);
        Ok(next.is_some())
    }
}

impl Check {
    fn is_of_device(&self) -> bool {
        !matches!(self, Self::Count(_) | Self::Tag(_))
    }
}
