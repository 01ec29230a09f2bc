//! One message, registered a few fragments at a time.

use core::fmt;

use super::plan::checked;
use super::{MAX_DEPTH, Piece, RailKey, Rails};
use crate::base::error::explain;
use crate::cache::{Cache, Error, Lease, Reader, Request};
use crate::{Access, Lock, Registrar, Span, SpinLock};

/// A registration failed. Every fragment has been released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stopped {
    /// The bytes in the fragments that were completed.
    pub completed: usize,
    /// The failure.
    pub cause: Error,
}

explain!(Stopped {
    Self { completed, cause } =>
        ("the transfer stopped after {completed} bytes: {}", cause.reason()), cause.remedy();
});

struct Flight<'c, K: Copy> {
    offset: usize,
    len: usize,
    _lease: Option<Lease<'c, K>>,
}

/// Call [`next_fragment`](Self::next_fragment) while it gives any, post them, and report each
/// [`complete`](Self::complete) in any order. Dropping it releases every fragment.
///
/// Fragments end at multiples of their size in the address space, and go round the rails.
pub struct Pipeline<'c, 's, R: Registrar, L: Lock = SpinLock> {
    rails: Rails<'c, 's, R, L>,
    message: Span,
    access: Access,
    fragment_size: usize,
    first_rail: usize,
    issued: usize,
    completed: usize,
    failure: Option<Error>,
    in_flight: heapless::Vec<Flight<'c, R::Key>, MAX_DEPTH>,
}

/// A quarter of the budget, so that a sender and a receiver each have room to overlap two.
fn largest_fragment<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>) -> usize {
    (cache.budget().ceiling() / 4).min(cache.max_region_bytes()).max(cache.page_size().bytes())
}

impl<'c, 's, R: Registrar, L: Lock> Pipeline<'c, 's, R, L> {
    pub(super) fn new(
        rails: Rails<'c, 's, R, L>,
        turn: usize,
        request: Request,
    ) -> Result<Self, Error> {
        let (policy, links) = (&rails.network.policy, &rails.network.links);
        let limits = rails
            .caches
            .iter()
            .map(largest_fragment)
            .chain(links.iter().map(|it| it.max_piece as usize));
        let largest = limits.fold(policy.fragment_size, usize::min).max(1);
        let page = rails.caches.iter().map(|cache| cache.page_size().bytes()).max().unwrap_or(1);
        let fragment_size =
            if largest < page { 1 << largest.ilog2() } else { largest / page * page };
        // A fragment that stays cached has to come up on the same rail again.
        let first_rail = if policy.leave_pinned_pipeline { 0 } else { turn % links.len() };
        let (message, access, in_flight) =
            (checked(request)?, request.access(), heapless::Vec::new());
        Ok(Self {
            rails,
            message,
            access,
            fragment_size,
            first_rail,
            issued: 0,
            completed: 0,
            failure: None,
            in_flight,
        })
    }

    /// Registers the next fragment. `None` means that there is none left, or that one has to
    /// complete first.
    pub fn next_fragment(&mut self, reader: Reader) -> Result<Option<Piece<R::Key>>, Stopped> {
        let (policy, links) = (&self.rails.network.policy, &self.rails.network.links);
        if let Some(cause) = self.failure {
            return Err(Stopped { completed: self.completed, cause });
        }
        if self.issued == self.message.len() || self.in_flight.len() == policy.pipeline_depth {
            return Ok(None);
        }
        let (offset, start) = (self.issued, self.message.start() + self.issued);
        let len =
            (self.fragment_size - start % self.fragment_size).min(self.message.len() - offset);
        let step = start / self.fragment_size % links.len().min(policy.max_rdma_per_request);
        let rail = (self.first_rail + step) % links.len();

        match self
            .rails
            .pin_fragment(reader, rail, Request::new(start, len, self.access))
            .map(RailKey::lease)
        {
            Ok(lease) => {
                let key = lease.as_ref().map(Lease::key);
                let remote_address = lease
                    .as_ref()
                    .map_or(start as u64, |it| links[rail].remote_address(start, it.region()));
                // There is room, since the depth is at most the capacity.
                let _ = self.in_flight.push(Flight { offset, len, _lease: lease });
                self.issued += len;
                Ok(Some(Piece { rail, offset, len: len as u32, key, remote_address }))
            }
            Err(cause) if cause.is_retryable() && !self.in_flight.is_empty() => Ok(None),
            Err(cause) => {
                self.failure = Some(cause);
                self.in_flight.clear();
                Err(Stopped { completed: self.completed, cause })
            }
        }
    }

    /// Releases the fragment that starts `offset` bytes into the message.
    pub fn complete(&mut self, offset: usize) -> Result<(), Error> {
        let index = self.in_flight.iter().position(|flight| flight.offset == offset);
        let index = index
            .ok_or(Error::Config("no fragment in flight has that offset; complete each once"))?;
        self.completed += self.in_flight.swap_remove(index).len;
        Ok(())
    }

    /// The bytes in the fragments that were completed.
    pub fn completed(&self) -> usize {
        self.completed
    }

    /// Whether that is all of the message.
    pub fn is_done(&self) -> bool {
        self.completed == self.message.len()
    }

    /// Releases every fragment, and returns the bytes that were completed.
    pub fn cancel(self) -> usize {
        self.completed
    }
}

impl<R: Registrar, L: Lock> fmt::Debug for Pipeline<'_, '_, R, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Pipeline");
        fields
            .field("message", &self.message)
            .field("issued", &self.issued)
            .field("completed", &self.completed)
            .finish_non_exhaustive()
    }
}
