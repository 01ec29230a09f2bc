//! Spreading a large message over several devices.

use std::cell::Cell;

use pindown_core::cache::Reader;
use pindown_core::rails::{self, Link, Rails};
use pindown_hal::FutexLock;

use crate::engine::Engine;
use crate::lease::CoreLease;
use crate::{Access, CacheError, Context, Device, Keys, Lease, RailKey, Request, Stopped, readers};

/// What one work request carries: a rail, a part of the message, and its keys.
pub type Piece = rails::Piece<Keys>;
/// Whether a message can go at once, without a pipeline.
pub type Choice<'c> = rails::Choice<Plan<'c>>;
/// How a message goes.
pub type Route<'c> = rails::Route<Plan<'c>, Pipeline<'c>>;

/// One way out of the host, for [`Context::with_rails`]. A [`Device`] converts into one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rail {
    /// What registers memory for it, unless it needs no key.
    pub device: Option<Device>,
    /// What it can carry. For verbs, that is read from the port.
    pub link: Link,
}

impl Rail {
    /// One that needs no key, such as shared memory, with `bandwidth` in Mbit/s.
    pub fn keyless(bandwidth: u32) -> Self {
        let mut link = Link::UNKNOWN;
        link.bandwidth = bandwidth;
        Self { device: None, link }
    }
}

impl From<Device> for Rail {
    fn from(device: Device) -> Self {
        Self { link: device.link(), device: Some(device) }
    }
}

/// Counts a message as leased, under `check_leases`.
#[derive(Debug)]
struct Tracked<'c>(Option<(&'c Engine, Request)>);

impl<'c> Tracked<'c> {
    #[inline]
    fn new(engine: &'c Engine, request: Request) -> Self {
        let (address, len) = request.buffer();
        Self(engine.track(address, len).then_some((engine, request)))
    }
}

impl Drop for Tracked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|(engine, request)| engine.untrack(request.buffer().0, request.buffer().1));
    }
}

/// A message that is shared out over rails by their bandwidth. Its keys work until it is dropped.
///
/// ```
/// # use pindown::{Access, Context, Route, Settings};
/// # let context = Context::open(&Settings::default())?;
/// let message = vec![1_u8; 64 << 10];
/// if let Route::Direct(plan) = context.route(message.as_ptr(), message.len(), Access::empty())? {
///     // Post each piece on `piece.rail` with `piece.key`, and keep the plan until all have arrived.
///     assert_eq!(plan.pieces().map(|piece| piece.len).sum::<u32>(), 64 << 10);
/// }
/// # Ok::<(), pindown::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the regions may be deregistered as soon as the plan is dropped"]
pub struct Plan<'c> {
    inner: rails::Plan<'c, Keys>,
    _tracked: Tracked<'c>,
}

impl Plan<'_> {
    /// They tile the message, in order. Each rail has one, unless that would be too large for it.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.inner.pieces()
    }
}

/// A message that is registered a few fragments at a time. Dropping it releases them all.
///
/// ```
/// # use pindown::{Access, Context, Settings};
/// # let mut settings = Settings::default();
/// # settings.fragment_size = 16 << 10;
/// # let context = Context::open(&settings)?;
/// let message = vec![1_u8; 3 << 20];
/// let mut pipeline = context.pipeline(message.as_ptr(), message.len(), Access::empty())?;
/// let mut posted = std::collections::VecDeque::new();
/// while !pipeline.is_done() {
///     while let Some(fragment) = pipeline.next_fragment()? {
///         posted.push_back(fragment); // Post it on `fragment.rail`, with `fragment.key`.
///     }
///     let finished = posted.pop_front().ok_or("nothing is in flight")?; // Poll for any one.
///     pipeline.complete(finished.offset)?;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Pipeline<'c> {
    /// Boxed, so that a route is small.
    inner: Box<rails::Pipeline<'c, 'static, Device, FutexLock>>,
    _tracked: Tracked<'c>,
}

impl Pipeline<'_> {
    /// Registers the next fragment. `None` means that there is none left, or that one has to
    /// complete first. A failure releases every fragment.
    pub fn next_fragment(&mut self) -> Result<Option<Piece>, Stopped> {
        self.inner.next_fragment(readers::assigned())
    }

    /// Releases the fragment that starts `offset` bytes into the message. Any order will do.
    pub fn complete(&mut self, offset: usize) -> Result<(), CacheError> {
        self.inner.complete(offset)
    }

    /// The bytes in the fragments that were completed.
    pub fn completed(&self) -> usize {
        self.inner.completed()
    }

    /// Whether that is all of the message.
    pub fn is_done(&self) -> bool {
        self.inner.is_done()
    }

    /// Releases every fragment, and returns the bytes that were completed.
    pub fn cancel(self) -> usize {
        self.inner.cancel()
    }
}

/// Where this thread's next message starts among the rails.
#[inline]
fn turn() -> usize {
    thread_local!(static TURN: Cell<usize> = const { Cell::new(0) });
    TURN.replace(TURN.get().wrapping_add(1))
}

impl Context {
    #[inline]
    fn rails(&self) -> Rails<'_, 'static, Device, FutexLock> {
        Rails::new(self.engine.network(), self.engine.caches().as_slice())
    }

    /// It takes no lock. It cannot track its plan, so `check_leases` stops it.
    #[inline(always)]
    fn try_plan(&self, turn: usize, request: Request) -> Option<Plan<'_>> {
        self.engine.leased.is_none().then_some(())?;
        Some(Plan {
            inner: self.rails().try_plan(readers::current(), turn, request)?,
            _tracked: Tracked(None),
        })
    }

    /// The best way to send a message: over regions that cover it; else registered whole, if
    /// `leave_pinned` is in effect and it fits the limits, or it is small; else as fragments.
    pub fn route(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Route<'_>, CacheError> {
        let (request, turn) = (Request::new(address.expose_provenance(), len, access), turn());
        match self.try_plan(turn, request) {
            Some(plan) => Ok(Route::Direct(plan)),
            None => self.route_slowly(turn, request),
        }
    }

    #[inline(never)]
    fn route_slowly(&self, turn: usize, request: Request) -> Result<Route<'_>, CacheError> {
        let route = self.rails().route(readers::assigned(), turn, request)?;
        let _tracked = Tracked::new(&self.engine, request);
        Ok(match route {
            rails::Route::Direct(inner) => Route::Direct(Plan { inner, _tracked }),
            rails::Route::Pipelined(inner) => {
                Route::Pipelined(Pipeline { inner: inner.into(), _tracked })
            }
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
        let (request, turn) = (Request::new(address.expose_provenance(), len, access), turn());
        if let Some(plan) = self.try_plan(turn, request) {
            return Ok(Choice::Rails(plan));
        }
        let choice = self.rails().choose_rails(readers::assigned(), turn, request)?;
        Ok(choice.map(|inner| Plan { inner, _tracked: Tracked::new(&self.engine, request) }))
    }

    /// The message as fragments, whatever is registered.
    pub fn pipeline(
        &self,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Pipeline<'_>, CacheError> {
        let request = Request::new(address.expose_provenance(), len, access);
        let inner = self.rails().pipeline(turn(), request)?.into();
        Ok(Pipeline { inner, _tracked: Tracked::new(&self.engine, request) })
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
        let (key, (address, len)) =
            (pin(&self.rails(), readers::assigned(), rail, request)?, request.buffer());
        Ok(key.map(|lease| Lease::new(lease, &self.engine, address, len)))
    }

    /// A key on one rail, registered now if need be, whatever `leave_pinned` says.
    pub fn pin_on(
        &self,
        rail: usize,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RailKey<Lease<'_>>, CacheError> {
        self.on_rail(Rails::pin_on, rail, Request::new(address.expose_provenance(), len, access))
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
        self.on_rail(
            Rails::pin_fragment,
            rail,
            Request::new(address.expose_provenance(), len, access),
        )
    }

    /// The smallest region of one rail that covers the buffer, or under `leave_pinned` a new one.
    pub fn pin_tightest(
        &self,
        rail: usize,
        address: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RailKey<Lease<'_>>, CacheError> {
        self.on_rail(
            Rails::pin_tightest,
            rail,
            Request::new(address.expose_provenance(), len, access),
        )
    }
}
