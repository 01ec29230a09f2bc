//! One message, registered a few fragments at a time.

use core::fmt;

use super::network::rotation;
use super::parts::Parts;
use super::plan::checked;
use super::{Choice, MAX_DEPTH, Piece, Plan, Rails};
use crate::base::error::explain;
use crate::cache::{Cache, Error, Lease, Reader, Request};
use crate::{Access, Lock, Registrar, Span, SpinLock};

/// A plan's pieces come rail by rail, so a larger part would keep only one rail busy.
const LARGEST_PART: usize = 1 << 30;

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

type Leased<'c, K> = (Piece<K>, Option<Lease<'c, K>>);

struct Flight<'c, K: Copy> {
    offset: usize,
    len: usize,
    _lease: Option<Lease<'c, K>>,
}

/// Call [`next_fragment`](Self::next_fragment) while it gives any, post them, and report each
/// [`complete`](Self::complete) in any order. Dropping it releases every fragment.
///
/// Fragments end at multiples of their size in the address space, and go round the rails. If the message
/// takes several regions, a route gives the pieces of a [`Plan`] for each instead, where it can make one.
pub struct Pipeline<'c, 's, R: Registrar, L: Lock = SpinLock> {
    rails: Rails<'c, 's, R, L>,
    message: Span,
    access: Access,
    fragment_size: usize,
    turn: usize,
    /// No fragment crosses a multiple of this.
    part_size: usize,
    /// How far into the message plans have been tried.
    planned: usize,
    /// The plan for the part that is being issued, and how far into the message that starts.
    plan: Option<(Plan<'c, R::Key>, usize)>,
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
        plans_parts: bool,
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
        let turn = if policy.leave_pinned_pipeline { 0 } else { turn };
        let (message, access, in_flight) =
            (checked(request)?, request.access(), heapless::Vec::new());
        Ok(Self {
            part_size: Parts::new(rails.caches).size.min(if plans_parts {
                LARGEST_PART
            } else {
                usize::MAX
            }),
            planned: if plans_parts { 0 } else { message.len() },
            plan: None,
            rails,
            message,
            access,
            fragment_size,
            turn,
            issued: 0,
            completed: 0,
            failure: None,
            in_flight,
        })
    }

    /// Registers the next fragment. `None` means that there is none left, or that one has to
    /// complete first.
    pub fn next_fragment(&mut self, reader: Reader) -> Result<Option<Piece<R::Key>>, Stopped> {
        if let Some(cause) = self.failure {
            return Err(Stopped { completed: self.completed, cause });
        }
        let depth = self.rails.network.policy.pipeline_depth;
        if self.issued == self.message.len() || self.in_flight.len() == depth {
            return Ok(None);
        }
        match self.next_planned(reader).unwrap_or_else(|| self.pin_next(reader)) {
            Ok((piece, lease)) => {
                let len = piece.len as usize;
                // There is room, since the depth is at most the capacity.
                let _ = self.in_flight.push(Flight { offset: self.issued, len, _lease: lease });
                self.issued += len;
                self.plan.take_if(|_| self.issued == self.planned);
                Ok(Some(piece))
            }
            Err(cause) if cause.is_retryable() && !self.in_flight.is_empty() => Ok(None),
            Err(cause) => {
                (self.failure, self.plan) = (Some(cause), None);
                self.in_flight.clear();
                Err(Stopped { completed: self.completed, cause })
            }
        }
    }

    /// Where the next piece starts, and how many bytes it can have within a multiple of `size`.
    fn next_within(&self, size: usize) -> (usize, usize) {
        let start = self.message.start() + self.issued;
        (start, (size - start % size).min(self.message.end() - start))
    }

    /// The next piece of the plan for the current part, if there is one.
    fn next_planned(&mut self, reader: Reader) -> Option<Result<Leased<'c, R::Key>, Error>> {
        if self.issued == self.planned {
            let (start, len) = self.next_within(self.part_size);
            let part = Request::new(start, len, self.access);
            self.planned += len;
            // Otherwise it goes as fragments, or fails there with its reason.
            if let Ok(Choice::Rails(plan)) =
                self.rails.choose(reader, self.turn, part, self.message.len())
            {
                self.plan = Some((plan, self.issued));
            }
        }
        let (plan, first) = self.plan.as_ref()?;
        let piece = plan.pieces().find(|it| first + it.offset == self.issued)?;
        let lease = plan.lease_on(piece.rail).map(Lease::try_clone).transpose();
        Some(lease.map(|lease| (Piece { offset: self.issued, ..piece }, lease)))
    }

    fn pin_next(&self, reader: Reader) -> Result<Leased<'c, R::Key>, Error> {
        let Rails { network, near, .. } = self.rails;
        let (start, len) = self.next_within(self.fragment_size);
        let len = len.min(self.next_within(self.part_size).1);
        let count = (near.count_ones() as usize).min(network.policy.max_rdma_per_request);
        let rail = rotation(self.turn, near).nth(start / self.fragment_size % count).unwrap_or(0);
        let lease =
            self.rails.pin_fragment(reader, rail, Request::new(start, len, self.access))?.lease();
        let remote_address = lease
            .as_ref()
            .map_or(start as u64, |it| network.links[rail].remote_address(start, it.region()));
        let key = lease.as_ref().map(Lease::key);
        Ok((Piece { rail, offset: self.issued, len: len as u32, key, remote_address }, lease))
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
