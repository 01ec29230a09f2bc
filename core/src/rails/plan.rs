//! One message, shared out over rails that all have a key for it.

use super::MAX_PER_REQUEST;
use super::split::Split;
use crate::Span;
use crate::cache::{Error, Lease, Request};

/// What one work request carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece<K> {
    /// The rail that it goes over.
    pub rail: usize,
    /// How far into the message it starts.
    pub offset: usize,
    /// Its length, which is above 0.
    pub len: u32,
    /// Its key, unless the rail needs none.
    pub key: Option<K>,
    /// The address that a peer uses with that key: virtual, or an offset on a zero-based link.
    pub remote_address: u64,
}

#[derive(Debug)]
struct Share<'c, K: Copy> {
    lease: Option<Lease<'c, K>>,
    /// 0 if the plan has fewer rails.
    len: usize,
    max_piece: u32,
    rail: u16,
    is_zero_based: bool,
}

/// The pieces of a message. Their keys work until it is dropped.
#[derive(Debug)]
#[must_use = "the regions may be deregistered as soon as the plan is dropped"]
pub struct Plan<'c, K: Copy> {
    /// The heaviest first.
    shares: [Share<'c, K>; MAX_PER_REQUEST],
    address: usize,
}

pub(super) fn checked(request: Request) -> Result<Span, Error> {
    let (address, len) = request.buffer();
    Span::new(address, len).ok_or(if len == 0 {
        Error::Empty
    } else {
        Error::Wraps { address, len }
    })
}

impl<'c, K: Copy> Plan<'c, K> {
    /// `None` if `lease` has nothing for one of the rails. It gives `None` inside for no key.
    #[inline(always)]
    pub(super) fn new(
        split: &Split,
        (address, len): (usize, usize),
        mut lease: impl FnMut(usize) -> Option<Option<Lease<'c, K>>>,
    ) -> Option<Self> {
        let lens = split.share_out(len);
        // Unrolled, so that the shares are built where they stay.
        macro_rules! shares {
            ($($index:literal)*) => {
                [$(match split.lanes.get($index) {
                    Some(lane) => Share {
                        lease: lease(lane.rail)?,
                        len: lens[$index],
                        max_piece: lane.link.max_piece,
                        rail: lane.rail as u16,
                        is_zero_based: lane.link.is_zero_based,
                    },
                    None => Share { lease: None, len: 0, max_piece: 0, rail: 0, is_zero_based: false },
                }),*]
            };
        }
        Some(Self { shares: shares!(0 1 2 3), address })
    }

    /// Its lease on `rail`, if it has one.
    pub(super) fn lease_on(&self, rail: usize) -> Option<&Lease<'c, K>> {
        self.shares
            .iter()
            .filter(|it| usize::from(it.rail) == rail)
            .find_map(|it| it.lease.as_ref())
    }

    /// The pieces, which tile the message in order.
    ///
    /// Each rail has one, unless that would be too large for it.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece<K>> {
        let [first, rest @ ..] = &self.shares;
        let (mut share, mut rest, mut offset, mut left) = (first, rest.iter(), 0, first.len);
        core::iter::from_fn(move || {
            while left == 0 {
                share = rest.next()?;
                left = share.len;
            }
            let len = left.min(share.max_piece as usize);
            let (lease, start) = (share.lease.as_ref(), offset);
            (offset, left) = (offset + len, left - len);
            let origin = lease.filter(|_| share.is_zero_based).map_or(0, |it| it.region().start());
            Some(Piece {
                rail: share.rail.into(),
                offset: start,
                len: len as u32,
                key: lease.map(Lease::key),
                remote_address: (self.address + start - origin) as u64,
            })
        })
    }
}
