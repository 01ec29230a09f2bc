//! One message, shared out over rails that all have a key for it.

use super::{Link, MAX_PER_REQUEST};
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
}

#[derive(Clone, Copy, Debug)]
struct Share {
    rail: u8,
    /// Its place among the leases.
    lease: u8,
    link: Link,
    len: usize,
}

/// The pieces of a message. Their keys work until it is dropped.
#[derive(Debug)]
#[must_use = "the regions may be deregistered as soon as the plan is dropped"]
pub struct Plan<'c, K: Copy> {
    len: usize,
    count: usize,
    /// The heaviest first.
    shares: [Share; MAX_PER_REQUEST],
    leases: [Option<Lease<'c, K>>; MAX_PER_REQUEST],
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
    #[inline]
    pub(super) fn new(request: Request) -> Result<Self, Error> {
        let shares = [Share { rail: 0, lease: 0, link: Link::UNKNOWN, len: 0 }; _];
        Ok(Self { len: checked(request)?.len(), count: 0, shares, leases: [const { None }; _] })
    }

    /// There is room. Returns how many rails it has now.
    #[inline]
    pub(super) fn add(&mut self, rail: usize, link: Link, lease: Option<Lease<'c, K>>) -> usize {
        let mut place = self.count;
        while place != 0 && self.shares[place - 1].link.bandwidth < link.bandwidth {
            self.shares[place] = self.shares[place - 1];
            place -= 1;
        }
        self.shares[place] = Share { rail: rail as u8, lease: self.count as u8, link, len: 0 };
        self.leases[self.count] = lease;
        self.count += 1;
        self.count
    }

    #[inline]
    pub(super) fn bandwidth(&self) -> u64 {
        self.shares[..self.count].iter().map(|share| u64::from(share.link.bandwidth)).sum()
    }

    /// It has a rail.
    #[inline]
    pub(super) fn share_out(&mut self) {
        let (total, mut left) = (self.bandwidth(), self.len);
        for share in &mut self.shares[..self.count] {
            let weight = u64::from(share.link.bandwidth);
            share.len = match (self.len as u64).checked_mul(weight) {
                _ if left < share.link.min_piece as usize => left,
                Some(product) => left.min((product / total) as usize),
                None => {
                    left.min((self.len as u128 * u128::from(weight) / u128::from(total)) as usize)
                }
            };
            left -= share.len;
        }
        self.shares[0].len += left;
    }

    /// They tile the message, in order. Each rail has one, unless that would be too large for it.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = Piece<K>> {
        let (mut index, mut offset, mut end) = (0, 0, self.shares[0].len);
        core::iter::from_fn(move || {
            while offset == end {
                index += 1;
                end += self.shares[..self.count].get(index)?.len;
            }
            let share = &self.shares[index];
            let len = (end - offset).min(share.link.max_piece as usize);
            offset += len;
            let key = self.leases[usize::from(share.lease)].as_ref().map(Lease::key);
            Some(Piece { rail: share.rail.into(), offset: offset - len, len: len as u32, key })
        })
    }
}
