//! In what proportions a set of rails shares a message.

use super::{Link, MAX_PER_REQUEST};

#[derive(Clone, Copy, Debug)]
pub(super) struct Lane {
    pub(super) rail: usize,
    pub(super) link: Link,
    /// Its part of the bandwidth in 2^64ths, rounded up, so that sharing out needs no division.
    fraction: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Split {
    /// The heaviest first, and otherwise in the order in which they were chosen.
    pub(super) lanes: heapless::Vec<Lane, MAX_PER_REQUEST>,
    pub(super) bandwidth: u64,
}

impl Split {
    /// No link's bandwidth is 0.
    pub(super) fn new(links: &[Link], rails: impl Iterator<Item = usize>) -> Self {
        let mut lanes = heapless::Vec::<Lane, MAX_PER_REQUEST>::new();
        for (rail, link) in rails.map(|rail| (rail, links[rail])) {
            let place = lanes.partition_point(|lane| lane.link.bandwidth >= link.bandwidth);
            let _ = lanes.insert(place, Lane { rail, link, fraction: 0 });
        }
        let bandwidth = lanes.iter().map(|lane| u64::from(lane.link.bandwidth)).sum::<u64>();
        for lane in &mut lanes {
            let fraction = (u128::from(lane.link.bandwidth) << 64).div_ceil(bandwidth.into());
            lane.fraction = fraction.try_into().unwrap_or(u64::MAX);
        }
        Self { lanes, bandwidth }
    }

    /// The bytes of a message of `len` for each lane.
    #[inline(always)]
    pub(super) fn share_out(&self, len: usize) -> [usize; MAX_PER_REQUEST] {
        let (mut shares, mut left) = ([0; MAX_PER_REQUEST], len);
        for (index, share) in shares.iter_mut().enumerate() {
            if let Some(lane) = self.lanes.get(index) {
                let part = ((len as u128 * u128::from(lane.fraction)) >> 64) as usize;
                *share = if left < lane.link.min_piece as usize { left } else { left.min(part) };
                left -= *share;
            }
        }
        shares[0] += left;
        shares
    }
}
