//! For a large message: over which rails, with which keys, and in which pieces. Nothing allocates.
//!
//! ```text
//! route ─ it takes several regions ─▶ Pipeline                       a plan for each part
//!           │ no
//!           ├─ regions cover it, or leave_pinned and it fits ─▶ Plan   shares by bandwidth
//!           ├─ it is small ─▶ registered now, on one rail ─▶ Plan
//!           └─▶ Pipeline                                              a few fragments at a time
//! ```

mod network;
pub(crate) mod parts;
mod pipeline;
mod plan;
mod split;

pub use network::{Link, MAX_DEPTH, MAX_PER_REQUEST, MAX_RAILS, Network, Policy};
pub use pipeline::{Pipeline, Stopped};
pub use plan::{Piece, Plan};

use crate::cache::{Cache, CaughtUp, Error, Lease, Pin, Reader, Request, hit};
use crate::{Lock, Registrar, SpinLock};
use network::{members, rotation};
use parts::Parts;
use split::Split;

/// What a rail has for a buffer.
#[derive(Debug)]
pub enum RailKey<L> {
    /// The rail needs no key.
    NotNeeded,
    /// A region covers the buffer.
    Leased(L),
    /// No region does, and `leave_pinned` is off.
    Unregistered,
}

impl<L> RailKey<L> {
    /// The lease, if there is one.
    pub fn lease(self) -> Option<L> {
        if let Self::Leased(lease) = self { Some(lease) } else { None }
    }

    /// Converts the lease, if there is one.
    pub fn map<M>(self, wrap: impl FnOnce(L) -> M) -> RailKey<M> {
        match self {
            Self::NotNeeded => RailKey::NotNeeded,
            Self::Leased(lease) => RailKey::Leased(wrap(lease)),
            Self::Unregistered => RailKey::Unregistered,
        }
    }
}

/// Whether a message can go at once, without a pipeline.
#[derive(Debug)]
#[non_exhaustive]
pub enum Choice<P> {
    /// It can, by this plan.
    Rails(P),
    /// No rail has it registered, and none may register it whole. Pipeline it, or copy it.
    Unregistered,
    /// The rails that it would take carry less than half of the bandwidth. Pipeline it, or copy it.
    TooLittleBandwidth,
}

impl<P> Choice<P> {
    /// Converts the plan, if there is one.
    pub fn map<Q>(self, wrap: impl FnOnce(P) -> Q) -> Choice<Q> {
        match self {
            Self::Rails(plan) => Choice::Rails(wrap(plan)),
            Self::Unregistered => Choice::Unregistered,
            Self::TooLittleBandwidth => Choice::TooLittleBandwidth,
        }
    }
}

/// How a message goes.
#[derive(Debug)]
pub enum Route<P, Q> {
    /// All at once.
    Direct(P),
    /// A few fragments at a time.
    Pipelined(Q),
}

/// A [`Network`] with its caches, which share one budget.
///
/// Rail `n` has cache `n`. The rails past the last cache need no key. Calls that take a `turn` start
/// from that rail, modulo their number: count it up, and the load spreads.
///
/// ```
/// use pindown_core::cache::{Cache, Config, Environment, Reader, Request};
/// use pindown_core::rails::{Link, Network, Policy, Rails, Route};
/// use pindown_core::{Access, PageSize, Storage, sim};
///
/// let card = sim::Device::<64, 8>::new(0x10_0000, PageSize::KIB_4);
/// let mut bytes = [core::mem::MaybeUninit::uninit(); 8192];
/// let config = Config::new(PageSize::KIB_4, 8, 1 << 20);
/// let caches: [Cache<_>; 1] = [Cache::new(card, config, Environment::BARE, Storage::new(&mut bytes))?];
/// // The second rail has no cache, and so needs no key.
/// let network = Network::new(&[Link::UNKNOWN; 2], Policy::DEFAULT)?;
///
/// let message = Request::new(0x10_0000, 64 << 10, Access::empty());
/// let Route::Direct(plan) = Rails::new(&network, &caches).route(Reader::SHARED, 0, message)? else {
///     unreachable!("it fits the limits");
/// };
/// let pieces = plan.pieces().map(|piece| (piece.len, piece.key.is_some()));
/// assert!(pieces.eq([(32 << 10, true), (32 << 10, false)]));
/// # Ok::<(), pindown_core::cache::Error>(())
/// ```
#[derive(Debug)]
pub struct Rails<'c, 's, R: Registrar, L: Lock = SpinLock> {
    network: &'c Network,
    caches: &'c [Cache<'s, R, L>],
    /// A bit for each rail that a message should take. The others serve only if none of these does.
    near: u32,
}

type Routed<'c, 's, R, L> = Route<Plan<'c, <R as Registrar>::Key>, Pipeline<'c, 's, R, L>>;

impl<'c, 's, R: Registrar, L: Lock> Rails<'c, 's, R, L> {
    /// Pairs the two.
    #[inline]
    pub fn new(network: &'c Network, caches: &'c [Cache<'s, R, L>]) -> Self {
        Self {
            network,
            caches: &caches[..caches.len().min(network.links.len())],
            near: network.all,
        }
    }

    /// Prefers the rails whose bits are set in `near`, if there are any.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn preferring(self, near: u32) -> Self {
        Self { near: Some(self.near & near).filter(|&it| it != 0).unwrap_or(self.near), ..self }
    }

    /// Does `pin` on one rail, and `otherwise` if that was a lookup which found nothing.
    fn acquire(
        &self,
        (reader, rail, request): (Reader, usize, Request),
        pin: Pin,
        otherwise: Option<Pin>,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        if rail >= self.network.links.len() {
            return Err(Error::Config("no rail has that number; they count from 0"));
        }
        let Some(cache) = self.caches.get(rail) else { return Ok(RailKey::NotNeeded) };
        let mut pins = [pin].into_iter().chain(otherwise);
        let acquire =
            |pin| Error::if_cached(cache.acquire(reader, request, &pin, &mut None)).transpose();
        pins.find_map(acquire).map_or(Ok(RailKey::Unregistered), |lease| lease.map(RailKey::Leased))
    }

    /// The smallest region of one rail that covers the buffer, or under `leave_pinned` a new one.
    pub fn pin_tightest(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        let otherwise = self.network.policy.leave_pinned.then_some(Pin::Cached);
        self.acquire((reader, rail, request), Pin::Tightest, otherwise)
    }

    /// A key on one rail, registered now if need be, whatever `leave_pinned` says.
    pub fn pin_on(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        self.acquire((reader, rail, request), Pin::Cached, None)
    }

    /// A key for one fragment on one rail, as the receiver of a pipeline needs. It stays cached
    /// only under `leave_pinned_pipeline`.
    pub fn pin_fragment(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        let pin = if self.network.policy.leave_pinned_pipeline { Pin::Kept } else { Pin::Lookup };
        self.acquire((reader, rail, request), pin, Some(Pin::Uncached))
    }

    /// The lock-free start of [`choose_rails`](Self::choose_rails) and [`route`](Self::route), for a message
    /// that every rail has cached. `None` does not mean that it is not.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_plan(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
    ) -> Option<Plan<'c, R::Key>> {
        let Network { links, splits, all, policy } = self.network;
        let split = match self.near == *all {
            true => splits.get(turn.checked_rem(splits.len())?)?,
            false => {
                &Split::new(links, rotation(turn, self.near).take(policy.max_rdma_per_request))
            }
        };
        self.network.is_worth_using(split, self.near).then_some(())?;
        plan::checked(request).ok()?;
        Plan::new(
            split,
            request.buffer(),
            #[inline(always)]
            |rail| match self.caches.get(rail) {
                Some(cache) => hit::pin_fast(cache, reader, request)
                    .map_err(|it| cache.clear(it))
                    .ok()
                    .map(Some),
                None => Some(None),
            },
        )
    }

    /// Takes the rails that have the message registered, need no key, or under `leave_pinned` can
    /// register it. One that fails is skipped, and that is an error only if none is left.
    pub fn choose_rails(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
    ) -> Result<Choice<Plan<'c, R::Key>>, Error> {
        self.choose(reader, turn, request, plan::checked(request)?.len())
    }

    /// Does `choose_rails` for `request`, which is part of a message of `whole` bytes, or all of it.
    fn choose(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
        whole: usize,
    ) -> Result<Choice<Plan<'c, R::Key>>, Error> {
        let Network { links, policy, all, .. } = self.network;
        let (mut failure, mut caught_up, mut leases) = (None, None, [const { None }; MAX_RAILS]);
        let (mut wanted, mut working) = (self.near, *all);
        let split = loop {
            let tried = wanted & working;
            let serves = |&rail: &usize| {
                if rail < self.caches.len() && tried >> rail & 1 == 1 {
                    let rank = (tried & !(u32::MAX << rail)).count_ones() as usize;
                    match self.lease_whole(reader, (rail, rank), (request, whole), &mut caught_up) {
                        Ok(lease) => leases[rail] = lease,
                        Err(error) => {
                            (failure, working) = (failure.or(Some(error)), working ^ 1 << rail)
                        }
                    }
                }
                rail >= self.caches.len() || leases[rail].is_some()
            };
            let split = Split::new(
                links,
                rotation(turn, wanted).filter(serves).take(policy.max_rdma_per_request),
            );
            // A rail that has failed leaves its place in the budget to the next.
            if !split.lanes.is_empty()
                || tried == wanted & working && core::mem::replace(&mut wanted, *all) == *all
            {
                break split;
            }
        };
        if split.lanes.is_empty() {
            return failure.map_or(Ok(Choice::Unregistered), Err);
        }
        let plan = Plan::new(&split, request.buffer(), |rail| Some(leases[rail].take()));
        Ok(plan
            .filter(|_| self.network.is_worth_using(&split, wanted))
            .map_or(Choice::TooLittleBandwidth, Choice::Rails))
    }

    /// `rank` counts the rails before this one that work.
    fn lease_whole(
        &self,
        reader: Reader,
        (rail, rank): (usize, usize),
        (request, whole): (Request, usize),
        caught_up: &mut CaughtUp,
    ) -> Result<Option<Lease<'c, R::Key>>, Error> {
        let cache = &self.caches[rail];
        // One catching up serves the caches that have the same monitor. In doubt, they do not.
        let has_same_monitor = core::ptr::eq(cache.monitor(), self.caches[0].monitor());
        let caught_up = if has_same_monitor { caught_up } else { &mut None };
        // Where the budget holds only some copies, the same rails always get them. Otherwise each
        // turn would evict what the last one registered.
        let fits =
            self.network.policy.leave_pinned && rank < copies_that_fit(cache, request, whole);
        let pin = if fits || cache.keeps_unpinned(request) { Pin::Cached } else { Pin::Lookup };
        Error::if_cached(cache.acquire(reader, request, &pin, caught_up))
    }

    /// The best way to send the message.
    pub fn route(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
    ) -> Result<Routed<'c, 's, R, L>, Error> {
        if self.is_in_parts(reader, request)? {
            return Pipeline::new(Self { ..*self }, turn, request, true).map(Route::Pipelined);
        }
        match self.choose_rails(reader, turn, request) {
            Ok(Choice::Rails(plan)) => return Ok(Route::Direct(plan)),
            Err(error @ (Error::Register { .. } | Error::DeviceMemory { .. })) => {
                return self
                    .try_fragments(reader, turn, request)
                    .ok_or(error)
                    .map(Route::Pipelined);
            }
            Err(error) if !error.is_retryable() && !matches!(error, Error::NoRoom { .. }) => {
                return Err(error);
            }
            _ => {}
        }
        let (rail, policy) = (rotation(turn, self.near).next().unwrap_or(0), &self.network.policy);
        if request.buffer().1 <= policy.min_pipeline_size {
            let kind = if policy.leave_pinned_pipeline { Pin::Kept } else { Pin::Cached };
            let pin = |cache: &'c Cache<'s, R, L>| cache.acquire(reader, request, &kind, &mut None);
            let split = Split::new(&self.network.links, [rail].into_iter());
            // Otherwise it may still go in smaller fragments, or fail there with its reason.
            if let Some(plan) = Plan::new(&split, request.buffer(), |rail| {
                self.caches.get(rail).map(pin).transpose().ok()
            }) {
                return Ok(Route::Direct(plan));
            }
        }
        self.pipeline(turn, request).map(Route::Pipelined)
    }

    /// Whether the message is too large for one region, or is registered only in parts.
    fn is_in_parts(&self, reader: Reader, request: Request) -> Result<bool, Error> {
        let (parts, message) = (Parts::new(self.caches), plan::checked(request)?);
        let cache = members(self.near).next().and_then(|rail| self.caches.get(rail));
        let is_cached = |part: crate::Span| {
            let lookup = |it: &Cache<'_, R, L>| {
                matches!(it.lookup(reader, part.start(), part.len(), request.access()), Ok(Some(_)))
            };
            cache.is_some_and(lookup)
        };
        Ok(!parts.fits(message)
            || parts.cut(message).len() > 1
                && parts.cut(message).all(is_cached)
                && !is_cached(message))
    }

    /// A pipeline for a message that every registrar has refused whole, as one does a range that
    /// spans two of a device's allocations. `None` if it has a hole, or its first fragment fails too.
    #[cold]
    fn try_fragments(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
    ) -> Option<Pipeline<'c, 's, R, L>> {
        let first = self.caches.first()?;
        first.registrar().check(plan::checked(request).ok()?.to_pages(first.page_size())?).ok()?;
        match self.pipeline(turn, request).ok()?.next_fragment(reader) {
            Err(stopped) if !stopped.cause.is_retryable() => None,
            _ => self.pipeline(turn, request).ok(),
        }
    }

    /// The message as fragments, whatever is registered.
    pub fn pipeline(&self, turn: usize, request: Request) -> Result<Pipeline<'c, 's, R, L>, Error> {
        Pipeline::new(Self { ..*self }, turn, request, false)
    }
}

/// On how many rails a message of `whole` bytes, in which `request` lies, could be registered at once.
fn copies_that_fit<R: Registrar, L: Lock>(
    cache: &Cache<'_, R, L>,
    request: Request,
    whole: usize,
) -> usize {
    let pages = plan::checked(request).ok().and_then(|buffer| buffer.to_pages(cache.page_size()));
    let pages = pages.filter(|pages| pages.len() <= cache.max_region_bytes());
    pages.map_or(0, |pages| cache.budget().ceiling() / pages.len().max(whole))
}
