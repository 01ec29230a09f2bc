//! Misses that pin none of the host's pages: on device memory, on a dma-buf, and on demand.
//!
//! Such regions are not watched or merged, and are not charged to the budget.
#![allow(unsafe_code, reason = "publishes the check")]

use scopeguard::{ScopeGuard, guard};

use super::merge::Plan;
use super::metadata::Backing;
use super::miss::{Keep, Miss, refused};
use super::region::{CHECKED, Check};
use super::search::{CaughtUp, Search};
use super::{Cache, DeviceMemory, Error, Guard, Lease, Limit, Location, Reader, Request};
use crate::{Access, DeviceError, DmaBuf, Lock, Registrar, Span};

/// The device memory that a buffer lies in.
#[derive(Clone, Copy)]
pub(super) struct Target {
    /// The pages of its allocation.
    whole: Span,
    /// Where the buffer starts.
    inside: usize,
    pub(super) id: Option<u64>,
}

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    #[inline(always)]
    pub(super) fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        self.environment.device_memory.filter(|memory| memory.is_active())
    }

    #[inline(always)]
    pub(super) fn is_on_demand(&self, access: Access) -> bool {
        self.on_demand >> (access.bits() % u32::BITS) & 1 == 1
    }

    /// Whether the buffer would stay cached whatever the monitor and the budget say.
    pub(crate) fn keeps_unpinned(&self, request: Request) -> bool {
        self.config.leave_pinned
            && match self.locate(request) {
                Ok(None) => self.is_on_demand(request.access.with_implied()),
                target => target.is_ok_and(|it| it.is_some_and(|it| it.id.is_some())),
            }
    }

    /// The device memory that the buffer lies in, if it does.
    pub(super) fn locate(&self, request: Request) -> Result<Option<Target>, Error> {
        let (Some(memory), inside) = (self.device_memory(), request.address) else {
            return Ok(None);
        };
        let pages = self.pages(request.address, request.len)?;
        let refuse = |reason, remedy| Err(Error::DeviceMemory { address: inside, reason, remedy });
        let mut next = inside;
        loop {
            match memory.locate(next) {
                Location::Refused { reason, remedy } => return refuse(reason, remedy),
                Location::Allocation { span, id } if (span.start()..span.end()).contains(&next) => {
                    let whole = self.pages(span.start(), span.len())?;
                    if whole.end() >= pages.end() {
                        // Over several allocations, no one id could vouch for the region.
                        let (whole, id) = if next == inside { (whole, id) } else { (pages, None) };
                        return Ok(Some(Target { whole, inside, id }));
                    }
                    next = span.end();
                }
                _ if next == inside => return Ok(None),
                _ => return refuse("it goes past the end of its allocation", "check the length"),
            }
        }
    }

    /// Searches again for a buffer that has missed, now among the regions of its allocation.
    #[inline(never)]
    pub(super) fn search_located(
        &self,
        reader: Reader,
        request: Request,
        target: Option<Target>,
        caught_up: &mut CaughtUp,
        may_wait: bool,
    ) -> Result<Search<'_, 's, R::Key, L>, Error> {
        let pages = self.pages(request.address, request.len)?;
        self.search_tree(reader, pages, request, target.and_then(|it| it.id), caught_up, may_wait)
    }

    /// Does a pin that has missed while there may be device memory.
    #[inline(never)]
    pub(super) fn serve_located(
        &self,
        reader: Reader,
        request: Request,
        target: Option<Target>,
        caught_up: &mut CaughtUp,
        stays: bool,
    ) -> Result<Lease<'_, R::Key>, Error> {
        if let Some(target) = target.filter(|it| it.id.is_some()) {
            // Most of these are hits whose hint was taken, which need no review.
            match self.search_located(reader, request, Some(target), caught_up, true)? {
                Search::Hit(lease) => return Ok(lease),
                Search::Miss(metadata, _) => drop(metadata),
            }
            self.review_allocations(target.whole)?;
        }
        match self.search_located(reader, request, target, caught_up, true)? {
            Search::Hit(lease) => Ok(lease),
            Search::Miss(metadata, miss) => {
                self.register_located(metadata, Miss { stays: miss.stays | stays, ..miss }, target)
            }
        }
    }

    /// Invalidates the regions of freed allocations, which keep the device's memory from being used
    /// again: those in `pages`, and a few others in turn.
    fn review_allocations(&self, pages: Span) -> Result<(), Error> {
        let is_allocation = |check: &Check| !matches!(check, Check::Tag(_));
        let (hull, from) = self.metadata().map(|it| (it.checked_hull, it.reviewed_to))?;
        self.review(pages, 0, is_allocation)?;
        let next = hull.map(|hull| self.review(hull, from, is_allocation)).transpose()?;
        self.metadata().map(|mut it| it.reviewed_to = next.flatten().unwrap_or(0))
    }

    /// Registers a miss, in the host's memory unless there is a `target`.
    #[inline(never)]
    pub(super) fn register_located<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        mut miss: Miss,
        target: Option<Target>,
    ) -> Result<Lease<'c, R::Key>, Error> {
        let Some((Target { whole, inside, id }, memory)) =
            target.zip(self.environment.device_memory)
        else {
            return self.register(metadata, miss);
        };
        let is_cached = matches!(miss.keep, Keep::IfWatched { .. });
        if is_cached && id.is_none() {
            miss = Miss { keep: Keep::Never, reason: |misses| &mut misses.unwatchable, ..miss };
        }
        let (access, asked) = (miss.access, miss.pages);
        let register = |pages: Span| {
            let mut exported: Result<R::Key, _> = Err(DeviceError::Unsupported);
            memory.export(pages, inside, &mut |dmabuf| {
                exported = exported.or_else(|_| {
                    self.registrar.register_device_memory(pages, access, Some(dmabuf))
                });
                exported.map(drop)
            });
            match exported {
                Err(cause) if cause != DeviceError::OutOfResources => {
                    self.registrar.register_device_memory(pages, access, None)
                }
                result => result,
            }
        };
        let check = |pages| Some(Check::allocation(id, pages, inside));

        // All of the allocation if the card has room for it, and otherwise what was asked for.
        if is_cached && id.is_some() && miss.stays && whole != asked {
            let all = Miss { pages: whole, ..miss };
            let once = |_| register(whole).map_err(|cause| refused(whole, cause));
            match self.register_unpinned(metadata, all, Backing::Device, check(whole), once) {
                Err(_) => metadata = self.current_metadata()?,
                lease => return lease,
            }
        }
        let evicting = |freed| self.retry(miss.plain(), Backing::Device, freed, || register(asked));
        let outcome =
            self.register_unpinned(metadata, miss, Backing::Device, check(asked), evicting);
        outcome.map_err(|error| match error {
            Error::Register { cause: DeviceError::BadAddress, .. } => Error::DeviceMemory {
                address: inside,
                reason: "the card takes it neither as a dma-buf nor by its address",
                remedy: "use drivers that support dma-buf, or load the GPU's peer memory module",
            },
            error => error,
        })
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
        let miss = Miss::requested(self.pages(address, len)?, access, Keep::Never);
        let lead = (address - miss.pages.start()) as u64;
        if buffer.offset % self.config.page_size.bytes() as u64 != lead {
            return Err(Error::Config(
                "the address and the offset in the dma-buf must lie equally far into a page",
            ));
        }
        let buffer = DmaBuf::new(buffer.descriptor, buffer.offset - lead);
        let register =
            || self.registrar.register_device_memory(miss.pages, miss.access, Some(buffer));
        let evicting = |freed| self.retry(miss.plain(), Backing::Device, freed, register);
        self.register_unpinned(self.current_metadata()?, miss, Backing::Device, None, evicting)
    }

    /// Registers a miss whose pages the device finds as it needs them.
    #[inline(never)]
    pub(super) fn register_on_demand<'c>(
        &'c self,
        metadata: Guard<'c, 's, L>,
        miss: Miss,
    ) -> Result<Lease<'c, R::Key>, Error> {
        let register = || self.registrar.register(miss.pages, miss.access);
        let evicting = |freed| self.retry(miss.plain(), Backing::OnDemand, freed, register);
        self.register_unpinned(metadata, miss, Backing::OnDemand, None, evicting)
    }

    /// `register` runs without the lock, and is told how many regions had been freed before.
    fn register_unpinned<'c>(
        &'c self,
        mut metadata: Guard<'c, 's, L>,
        mut miss: Miss,
        backing: Backing,
        check: Option<Check>,
        register: impl FnOnce(usize) -> Result<R::Key, Error>,
    ) -> Result<Lease<'c, R::Key>, Error> {
        let (plan @ Plan { pages, .. }, most) = (miss.plain(), self.max_region_bytes);
        if pages.len() > most {
            return Err(Error::TooLarge { bytes: pages.len(), limit: Limit::RegionBytes(most) });
        }
        if let Keep::IfWatched { has_neighbours } = &mut miss.keep {
            *has_neighbours = false;
        }
        // A failure is counted and sent to the host. It is not this pin's.
        let _ = self.collect_garbage(&mut metadata);
        let id = self.reserve(&mut metadata, miss, plan, backing)?;
        let freed = metadata.freed;
        drop(metadata);
        // After a failure, or if the registrar panics, the id is free again.
        let reserved = guard((), |()| _ = self.metadata().map(|mut it| self.free(&mut it, id)));
        self.environment.host.before_registering();
        let since = self.now();
        let key = register(freed)?;
        ScopeGuard::into_inner(reserved);

        let mut metadata = self.metadata()?;
        // SAFETY: this thread reserved the region, and has not published it.
        check.inspect(|&check| unsafe { self.set_check(&mut metadata, id, check) });
        let lease =
            self.publish(metadata, id, key, miss, plan, if check.is_some() { CHECKED } else { 0 });
        self.note_registered(miss, plan, since);
        Ok(lease)
    }
}
