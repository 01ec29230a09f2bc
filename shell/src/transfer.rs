//! One message on its way: shared out over the rails at once, or a few fragments at a time.

use pindown_core::rails;
use pindown_hal::FutexLock;

use crate::caches::Caches;
use crate::{CacheError, Device, Keys, Request, Stopped, readers};

/// What one work request carries: a rail, a part of the message, and its keys.
pub type Piece = rails::Piece<Keys>;
/// Whether a message can go at once, without a pipeline.
pub type Choice<'c> = rails::Choice<Plan<'c>>;
/// How a message goes.
pub type Route<'c> = rails::Route<Plan<'c>, Pipeline<'c>>;

/// Counts a message as leased, under `check_leases`.
#[derive(Debug)]
pub(crate) struct Tracked<'c>(Option<(&'c Caches, Request)>);

impl<'c> Tracked<'c> {
    pub(crate) const NONE: Self = Self(None);

    #[inline]
    pub(crate) fn new(caches: &'c Caches, request: Request) -> Self {
        let (address, len) = request.buffer();
        Self(caches.track(address, len).then_some((caches, request)))
    }
}

impl Drop for Tracked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|(caches, request)| caches.untrack(request.buffer().0, request.buffer().1));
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
    pub(crate) inner: rails::Plan<'c, Keys>,
    pub(crate) _tracked: Tracked<'c>,
}

impl Plan<'_> {
    /// The pieces, which tile the message in order.
    ///
    /// Each rail has one, unless that would be too large for it.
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
    pub(crate) inner: Box<rails::Pipeline<'c, 'static, Device, FutexLock>>,
    /// Who counts a failure, until there has been one.
    pub(crate) caches: Option<&'c Caches>,
    pub(crate) _tracked: Tracked<'c>,
}

impl Pipeline<'_> {
    /// Registers the next fragment. `None` means that there is none left, or that one has to
    /// complete first. A failure releases every fragment.
    pub fn next_fragment(&mut self) -> Result<Option<Piece>, Stopped> {
        let note =
            |stopped: &Stopped| _ = self.caches.take().map(|it| it.note_failure(&stopped.cause));
        self.inner.next_fragment(readers::assigned()).inspect_err(note)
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

/// A [`Route`] of either kind behind one interface: take pieces until there is none, post them,
/// complete each in any order, and take more. Dropping it releases every piece.
#[derive(Debug)]
pub struct Transfer<'c> {
    route: Route<'c>,
    /// For a plan: how many pieces have been taken, those still in flight, and the bytes completed.
    taken: usize,
    in_flight: Vec<Piece>,
    completed: usize,
}

impl<'c> Transfer<'c> {
    /// A transfer that has not begun.
    pub fn new(route: Route<'c>) -> Self {
        Self { route, taken: 0, in_flight: Vec::new(), completed: 0 }
    }

    /// The next piece, registered if need be. `None` means that there is none left, or that one
    /// has to complete first. A failure releases every piece.
    pub fn next_piece(&mut self) -> Result<Option<Piece>, Stopped> {
        match &mut self.route {
            Route::Pipelined(pipeline) => pipeline.next_fragment(),
            Route::Direct(plan) => Ok(plan.pieces().nth(self.taken).inspect(|&piece| {
                self.taken += 1;
                self.in_flight.push(piece);
            })),
        }
    }

    /// Says that the piece at `offset` has arrived, after which its keys may stop working.
    pub fn complete(&mut self, offset: usize) -> Result<(), CacheError> {
        if let Route::Pipelined(pipeline) = &mut self.route {
            return pipeline.complete(offset);
        }
        let index = self.in_flight.iter().position(|piece| piece.offset == offset);
        let unknown = CacheError::Config("no piece in flight has that offset; complete each once");
        self.completed += self.in_flight.swap_remove(index.ok_or(unknown)?).len as usize;
        Ok(())
    }

    /// The bytes in the pieces that were completed.
    pub fn completed(&self) -> usize {
        match &self.route {
            Route::Pipelined(pipeline) => pipeline.completed(),
            Route::Direct(_) => self.completed,
        }
    }
}
