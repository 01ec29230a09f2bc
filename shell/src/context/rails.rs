//! Spreading a large message over several devices.

use std::cell::Cell;

use pindown_core::cache::Reader;
use pindown_core::rails::{self, Link, Network, Policy, Rails};
use pindown_hal::{FutexLock, card_name, error, locked, with_ample_stack};

use super::nearness::Nearness;
use super::{Context, backend, request};
use crate::caches::{self, CoreLease};
use crate::transfer::Tracked;
use crate::{
    Access, CacheError, Choice, Device, Error, Lease, Pipeline, Plan, RailKey, Request, Route,
    Settings, readers,
};

/// One way out of the host, for [`Context::with_rails`] or [`Context::add_rail`]. A [`Device`] converts into one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rail {
    /// What registers memory for it, unless it needs no key.
    pub device: Option<Device>,
    /// What it can carry. For verbs, that is read from the port.
    pub link: Link,
    /// What sysfs calls its card, such as `mlx5_0`, so that routes can prefer the nearest. It is filled
    /// in for verbs and libfabric.
    pub card: Option<String>,
}

impl Rail {
    /// A rail that needs no key, such as shared memory, with `bandwidth` in Mbit/s.
    pub fn keyless(bandwidth: u32) -> Self {
        let mut link = Link::UNKNOWN;
        link.bandwidth = bandwidth;
        Self { device: None, link, card: None }
    }
}

impl From<Device> for Rail {
    fn from(device: Device) -> Self {
        Self { link: device.link(), card: card_name(&device), device: Some(device) }
    }
}

/// What a context was opened with, and the rails that it has now.
#[derive(Debug)]
pub(super) struct Blueprint {
    pub(super) settings: Settings,
    pub(super) links: Vec<Link>,
    pub(super) cards: Vec<Option<String>>,
    pub(super) leaves_pinned: bool,
}

/// The rails as routes see them.
#[derive(Debug)]
pub(super) struct Routing {
    /// With a monitor, and once it has been lost.
    pub(super) networks: [Network; 2],
    pub(super) nearness: Option<Nearness>,
}

/// Where this thread's next message starts among the rails.
#[inline]
fn turn() -> usize {
    thread_local!(static TURN: Cell<usize> = const { Cell::new(0) });
    TURN.replace(TURN.get().wrapping_add(1))
}

/// The policy of the settings, while nothing stays cached.
pub(super) fn policy(settings: &Settings) -> Policy {
    let mut policy = Policy::DEFAULT;
    (policy.max_rdma_per_request, policy.leave_pinned) = (settings.max_rdma_per_request, false);
    (policy.min_pipeline_size, policy.fragment_size) =
        (settings.min_pipeline_size, settings.fragment_size);
    policy.pipeline_depth = settings.pipeline_depth;
    policy
}

impl Context {
    #[inline]
    pub(super) fn network(&self) -> &Network {
        &self.routing().networks[usize::from(self.caches.monitors.is_lost())]
    }

    #[inline]
    fn routing(&self) -> &Routing {
        let all = self.routings.as_slice();
        &all[all.len() - 1]
    }

    /// Adds a rail, while other threads may use the context, and returns its number.
    ///
    /// The pools' memory is registered with it at once. If there is no room for that, a fallback says
    /// so, and that memory is pinned on the new rail like any other. A symmetric heap gets keys
    /// for it when it is registered again, and a [`Registration`](crate::Registration) from its `add_new_rails`. No device can follow a rail that needs no key.
    pub fn add_rail(&self, rail: impl Into<Rail>) -> Result<usize, Error> {
        if self.is_inherited() {
            return Err(CacheError::Inherited.into());
        }
        let rail = rail.into();
        with_ample_stack(|| {
            let number = self.publish_rail(rail)?;
            if let Err(error) = self.pools.add_new_rails(&self.caches) {
                self.caches
                    .fallbacks
                    .skip(format_args!("rail {number} for all of the pools' memory"), error.into());
            }
            Ok(number)
        })
    }

    fn publish_rail(&self, Rail { device, link, card }: Rail) -> Result<usize, Error> {
        let Blueprint { settings, links, cards, leaves_pinned } = &mut *locked(&self.blueprint);
        let longer = [links.as_slice(), &[link]].concat();
        let [monitored, lost] =
            self.routing().networks.each_ref().map(|it| Network::new(&longer, *it.policy()));
        let networks = [monitored?, lost?];
        if let Some(device) = device {
            if self.caches.all().len() != links.len() {
                return Err(error!(
                    InvalidInput,
                    "a device cannot follow a rail that needs no key", "add that one last"
                ));
            }
            let mut devices = [device];
            backend::page_on_demand(&mut devices, settings, &self.caches.fallbacks)?;
            let [device] = devices;
            let mut config =
                caches::config(settings, &device, longer.len(), &self.caches.allowance)?;
            config.leave_pinned = *leaves_pinned;
            self.caches.add(device, link, config)?;
        }
        // After the cache, since a rail that has none counts as needing no key.
        cards.push(card);
        self.routings.push(Routing { networks, nearness: Nearness::new(cards) }, |_| ());
        *links = longer;
        Ok(links.len() - 1)
    }

    #[inline]
    fn rails(&self) -> Rails<'_, 'static, Device, FutexLock> {
        // The network is read first, so that each of its rails has its cache.
        Rails::new(self.network(), self.caches.all())
    }

    /// The rails, preferring those that are nearest to `request`. It asks the kernel or the GPU's driver.
    fn rails_near(&self, request: Request) -> Rails<'_, 'static, Device, FutexLock> {
        let nearness = self.routing().nearness.as_ref().filter(|_| !self.is_inherited());
        let near =
            nearness.map_or(u32::MAX, |it| it.find(request.buffer().0, &self.caches.vendors));
        self.rails().preferring(near)
    }

    /// Plans a cached message with no lock. It cannot track the plan, so `check_leases` stops it.
    #[inline(always)]
    fn try_plan(&self, turn: usize, request: Request) -> Option<Plan<'_>> {
        self.caches.leased.is_none().then_some(())?;
        let nearness = self.routing().nearness.as_ref();
        let near = nearness.map_or(Some(u32::MAX), |it| it.recall(request.buffer().0))?;
        Some(Plan {
            inner: self.rails().preferring(near).try_plan(readers::current(), turn, request)?,
            _tracked: Tracked::NONE,
        })
    }

    /// The best way to send a message: over regions that cover it; else registered whole, if
    /// `leave_pinned` is in effect and it fits the limits, or it is small; else as fragments.
    ///
    /// One that takes several regions is a pipeline of their pieces. The rails nearest to the buffer come first.
    pub fn route(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Route<'_>, CacheError> {
        let (request, turn) = (request(address, len, access), turn());
        match self.try_plan(turn, request) {
            Some(plan) => Ok(Route::Direct(plan)),
            None => self.route_slowly(turn, request),
        }
    }

    #[inline(never)]
    fn route_slowly(&self, turn: usize, request: Request) -> Result<Route<'_>, CacheError> {
        let route = self.caches.noted(self.rails_near(request).route(
            readers::assigned(),
            turn,
            request,
        ))?;
        let _tracked = Tracked::new(&self.caches, request);
        Ok(match route {
            rails::Route::Direct(inner) => Route::Direct(Plan { inner, _tracked }),
            rails::Route::Pipelined(inner) => Route::Pipelined(Pipeline {
                inner: inner.into(),
                caches: Some(&self.caches),
                _tracked,
            }),
        })
    }

    /// Takes the rails that have the message registered, need no key, or under `leave_pinned` can
    /// register it. One that fails is skipped, and that is an error only if none is left.
    pub fn choose_rails(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Choice<'_>, CacheError> {
        let (request, turn) = (request(address, len, access), turn());
        if let Some(plan) = self.try_plan(turn, request) {
            return Ok(Choice::Rails(plan));
        }
        let choice = self.caches.noted(self.rails_near(request).choose_rails(
            readers::assigned(),
            turn,
            request,
        ))?;
        Ok(choice.map(|inner| Plan { inner, _tracked: Tracked::new(&self.caches, request) }))
    }

    /// The message as fragments, whatever is registered.
    pub fn pipeline(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Pipeline<'_>, CacheError> {
        let request = request(address, len, access);
        let inner = self.caches.noted(self.rails_near(request).pipeline(turn(), request))?.into();
        Ok(Pipeline {
            inner,
            caches: Some(&self.caches),
            _tracked: Tracked::new(&self.caches, request),
        })
    }

    fn on_rail<'c>(
        &'c self,
        pin: impl FnOnce(
            &Rails<'c, 'static, Device, FutexLock>,
            Reader,
            usize,
            Request,
        ) -> Result<RailKey<CoreLease<'c>>, CacheError>,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c>>, CacheError> {
        let key = self.caches.noted(pin(&self.rails(), readers::assigned(), rail, request))?;
        Ok(key.map(|lease| self.caches.lease(lease, request)))
    }

    /// A key on one rail, registered now if need be, whatever `leave_pinned` says.
    pub fn pin_on(
        &self,
        rail: usize,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RailKey<Lease<'_>>, CacheError> {
        self.on_rail(Rails::pin_on, rail, request(address, len, access))
    }

    /// A key for one fragment on one rail, as the receiver of a pipeline needs. It stays cached
    /// only under `leave_pinned_pipeline`.
    pub fn pin_fragment(
        &self,
        rail: usize,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RailKey<Lease<'_>>, CacheError> {
        self.on_rail(Rails::pin_fragment, rail, request(address, len, access))
    }

    /// The smallest region of one rail that covers the buffer, or under `leave_pinned` a new one.
    pub fn pin_tightest(
        &self,
        rail: usize,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RailKey<Lease<'_>>, CacheError> {
        self.on_rail(Rails::pin_tightest, rail, request(address, len, access))
    }
}
