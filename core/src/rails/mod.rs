//! For a large message: over which rails, with which keys, and in which pieces. Nothing allocates.
//!
//! ```text
//! route ─ regions cover it, or leave_pinned and it fits ─▶ Plan       shares by bandwidth
//!           │ no
//!           ├─ it is small ─▶ registered now, on one rail ─▶ Plan
//!           └─▶ Pipeline                                              a few fragments at a time
//! ```

mod pipeline;
mod plan;
mod split;

pub use pipeline::{Pipeline, Stopped};
pub use plan::{Piece, Plan};

use crate::cache::{Cache, Error, Lease, Reader, Request};
use crate::{Lock, Registrar, SpinLock};
use split::Split;

/// How many rails there can be.
pub const MAX_RAILS: usize = 8;
/// How many of them one message can use.
pub const MAX_PER_REQUEST: usize = 4;
/// How many fragments of one message can be registered at a time.
pub const MAX_DEPTH: usize = 16;

/// What a rail can carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// In Mbit/s. If any rail's is 0, for unknown, all count as equal.
    pub bandwidth: u32,
    /// A remainder below this is not split further.
    pub min_piece: u32,
    /// The largest piece, which is above 0.
    #[doc(alias = "max_msg_sz")]
    pub max_piece: u32,
}

impl Link {
    /// Unknown bandwidth, and pieces from 8 KiB to 1 GiB.
    pub const UNKNOWN: Self = Self { bandwidth: 0, min_piece: 8 << 10, max_piece: 1 << 30 };
}

/// When to register what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// Rails for one message, from 1 to [`MAX_PER_REQUEST`].
    pub max_rdma_per_request: usize,
    /// Whether to register whole messages and keep them.
    pub leave_pinned: bool,
    /// Whether to keep fragments.
    pub leave_pinned_pipeline: bool,
    /// A larger message that is not registered goes as fragments.
    pub min_pipeline_size: usize,
    /// The size of a fragment. It is rounded down to pages, and to what the rails and limits allow.
    pub fragment_size: usize,
    /// Fragments at a time, from 1 to [`MAX_DEPTH`].
    pub pipeline_depth: usize,
}

impl Policy {
    /// Four rails, `leave_pinned`, and above 256 KiB four fragments of 1 MiB.
    pub const DEFAULT: Self = Self {
        max_rdma_per_request: MAX_PER_REQUEST,
        leave_pinned: true,
        leave_pinned_pipeline: false,
        min_pipeline_size: 256 << 10,
        fragment_size: 1 << 20,
        pipeline_depth: 4,
    };
}

/// A checked [`Policy`] and the [`Link`] of each rail.
#[derive(Clone, Debug)]
pub struct Network {
    /// Their bandwidths are never 0.
    links: heapless::Vec<Link, MAX_RAILS>,
    bandwidth: u64,
    /// For each first rail, how a message is shared if every rail serves.
    splits: heapless::Vec<Split, MAX_RAILS>,
    policy: Policy,
}

impl Network {
    /// Refuses values that are out of range.
    pub fn new(links: &[Link], policy: Policy) -> Result<Self, Error> {
        let require = |holds: bool, rule| if holds { Ok(()) } else { Err(Error::Config(rule)) };
        require((1..=MAX_RAILS).contains(&links.len()), "there must be 1 to 8 rails")?;
        require(
            links.iter().all(|link| link.max_piece != 0),
            "a rail's max_piece must be above 0",
        )?;
        require(
            (1..=MAX_PER_REQUEST).contains(&policy.max_rdma_per_request),
            "max_rdma_per_request must be from 1 to 4",
        )?;
        require(
            (1..=MAX_DEPTH).contains(&policy.pipeline_depth),
            "pipeline_depth must be from 1 to 16",
        )?;
        require(policy.fragment_size != 0, "fragment_size must be above 0")?;
        let is_known = links.iter().all(|link| link.bandwidth != 0);
        let links: heapless::Vec<_, _> = links
            .iter()
            .map(|&link| if is_known { link } else { Link { bandwidth: 1, ..link } })
            .collect();
        let bandwidth = links.iter().map(|link| u64::from(link.bandwidth)).sum();
        let split_from = |first| {
            Split::new(&links, rotation(first, links.len()).take(policy.max_rdma_per_request))
        };
        Ok(Self { splits: (0..links.len()).map(split_from).collect(), links, bandwidth, policy })
    }

    #[inline(always)]
    fn is_worth_using(&self, split: &Split) -> bool {
        self.policy.leave_pinned || 2 * split.bandwidth >= self.bandwidth
    }

    /// What it was made with.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }
}

fn rotation(turn: usize, rails: usize) -> impl Iterator<Item = usize> {
    (0..rails).cycle().skip(turn % rails).take(rails)
}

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

    /// The same answer, with the lease wrapped.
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
    /// The same answer, with the plan wrapped.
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
    /// As fragments.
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
}

type Routed<'c, 's, R, L> = Route<Plan<'c, <R as Registrar>::Key>, Pipeline<'c, 's, R, L>>;

impl<'c, 's, R: Registrar, L: Lock> Rails<'c, 's, R, L> {
    /// Pairs the two.
    #[inline]
    pub fn new(network: &'c Network, caches: &'c [Cache<'s, R, L>]) -> Self {
        Self { network, caches: &caches[..caches.len().min(network.links.len())] }
    }

    fn cache(&self, rail: usize) -> Result<Option<&'c Cache<'s, R, L>>, Error> {
        self.network
            .links
            .get(rail)
            .map(|_| self.caches.get(rail))
            .ok_or(Error::Config("no rail has that number; they count from 0"))
    }

    /// The smallest region of one rail that covers the buffer, or under `leave_pinned` a new one.
    pub fn pin_tightest(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        let Some(cache) = self.cache(rail)? else { return Ok(RailKey::NotNeeded) };
        match cache.lookup_tightest(request)? {
            None if self.network.policy.leave_pinned => self.pin_on(reader, rail, request),
            lease => Ok(lease.map_or(RailKey::Unregistered, RailKey::Leased)),
        }
    }

    /// A key on one rail, registered now if need be, whatever `leave_pinned` says.
    pub fn pin_on(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        let Some(cache) = self.cache(rail)? else { return Ok(RailKey::NotNeeded) };
        cache.pin_for_rail(reader, request, &mut None, false).map(RailKey::Leased)
    }

    /// A key for one fragment on one rail, as the receiver of a pipeline needs. It stays cached
    /// only under `leave_pinned_pipeline`.
    pub fn pin_fragment(
        &self,
        reader: Reader,
        rail: usize,
        request: Request,
    ) -> Result<RailKey<Lease<'c, R::Key>>, Error> {
        let Some(cache) = self.cache(rail)? else { return Ok(RailKey::NotNeeded) };
        let (address, len) = request.buffer();
        let lease = match self.network.policy.leave_pinned_pipeline {
            true => Some(cache.pin_for_rail(reader, request, &mut None, true)?),
            false => cache.lookup_for_rail(reader, request, &mut None)?,
        };
        lease
            .map_or_else(|| cache.pin_uncached(address, len, request.access()), Ok)
            .map(RailKey::Leased)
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
        let ((address, len), splits) = (request.buffer(), &self.network.splits);
        let split = splits
            .get(turn.checked_rem(splits.len())?)
            .filter(|it| self.network.is_worth_using(it))?;
        plan::checked(request).ok()?;
        Plan::new(
            split,
            len,
            #[inline(always)]
            |rail| match self.caches.get(rail) {
                Some(cache) => cache.try_hit(reader, address, len, request.access()).map(Some),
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
        let Network { links, policy, .. } = self.network;
        let (len, mut failure, mut caught_up) = (plan::checked(request)?.len(), None, None);
        let (mut leases, mut has_failed) = ([const { None }; MAX_RAILS], [false; MAX_RAILS]);
        let split = loop {
            let failed_before = has_failed;
            let serves = |&rail: &usize| {
                if rail < self.caches.len() && !has_failed[rail] {
                    let rank =
                        failed_before[..rail].iter().filter(|&&has_failed| !has_failed).count();
                    match self.lease_whole(reader, (rail, rank), request, &mut caught_up) {
                        Ok(lease) => leases[rail] = lease,
                        Err(error) => (failure, has_failed[rail]) = (failure.or(Some(error)), true),
                    }
                }
                rail >= self.caches.len() || leases[rail].is_some()
            };
            let split = Split::new(
                links,
                rotation(turn, links.len()).filter(serves).take(policy.max_rdma_per_request),
            );
            // A rail that has failed leaves its place in the budget to the next.
            if !split.lanes.is_empty() || has_failed == failed_before {
                break split;
            }
        };
        if split.lanes.is_empty() {
            return failure.map_or(Ok(Choice::Unregistered), Err);
        }
        let plan = Plan::new(&split, len, |rail| Some(leases[rail].take()));
        Ok(plan
            .filter(|_| self.network.is_worth_using(&split))
            .map_or(Choice::TooLittleBandwidth, Choice::Rails))
    }

    /// `rank` counts the rails before this one that work.
    fn lease_whole(
        &self,
        reader: Reader,
        (rail, rank): (usize, usize),
        request: Request,
        caught_up: &mut Option<bool>,
    ) -> Result<Option<Lease<'c, R::Key>>, Error> {
        let cache = &self.caches[rail];
        let caught_up =
            if cache.shares_monitor_with(&self.caches[0]) { caught_up } else { &mut None };
        // Where the budget holds only some copies, the same rails always get them. Otherwise each
        // turn would evict what the last one registered.
        if self.network.policy.leave_pinned && rank < cache.copies_that_fit(request) {
            return cache.pin_for_rail(reader, request, caught_up, false).map(Some);
        }
        cache.lookup_for_rail(reader, request, caught_up)
    }

    /// The best way to send the message.
    pub fn route(
        &self,
        reader: Reader,
        turn: usize,
        request: Request,
    ) -> Result<Routed<'c, 's, R, L>, Error> {
        match self.choose_rails(reader, turn, request) {
            Ok(Choice::Rails(plan)) => return Ok(Route::Direct(plan)),
            Err(error) if !error.is_retryable() => return Err(error),
            _ => {}
        }
        let (rail, policy) = (turn % self.network.links.len(), &self.network.policy);
        if request.buffer().1 <= policy.min_pipeline_size {
            let pin = |cache: &'c Cache<'s, R, L>| {
                cache.pin_for_rail(reader, request, &mut None, policy.leave_pinned_pipeline)
            };
            let split = Split::new(&self.network.links, [rail].into_iter());
            // Otherwise it may still go in smaller fragments, or fail there with its reason.
            if let Some(plan) = Plan::new(&split, request.buffer().1, |rail| {
                self.caches.get(rail).map(pin).transpose().ok()
            }) {
                return Ok(Route::Direct(plan));
            }
        }
        self.pipeline(turn, request).map(Route::Pipelined)
    }

    /// The message as fragments, whatever is registered.
    pub fn pipeline(&self, turn: usize, request: Request) -> Result<Pipeline<'c, 's, R, L>, Error> {
        Pipeline::new(Self { ..*self }, turn, request)
    }
}
