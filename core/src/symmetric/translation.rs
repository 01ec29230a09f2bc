//! From a range of this PE's heap to the same range of another's.

use super::HeapDescriptor;
use crate::Span;
use crate::base::error::explain;
use crate::rails::MAX_RAILS;

/// What this PE knows of another's heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer<K = [u64; MAX_RAILS]> {
    /// Where it is mapped here. No address says whether it is.
    attached: Option<usize>,
    base: u64,
    size: u64,
    rails: u8,
    is_zero_based: bool,
    /// A new region starts at each multiple of `1 << shift`. With 64, there is only one.
    shift: u8,
    /// For each region, a key for each rail.
    rkeys: K,
}

impl Peer {
    /// The peer that `descriptor` describes.
    ///
    /// `attached` is where that heap is mapped in this process, if it is. `None` if that mapping is
    /// smaller than the heap.
    pub fn new(descriptor: &HeapDescriptor, attached: Option<Span>) -> Option<Self> {
        let rkeys = core::array::from_fn(|rail| descriptor.rkeys.get(rail).copied().unwrap_or(0));
        let fits = attached.is_none_or(|mapping| mapping.len() as u64 >= descriptor.size);
        let peer = Self::in_parts(descriptor, u64::BITS as u8, rkeys).filter(|_| fits)?;
        Some(Self { attached: attached.map(Span::start), ..peer })
    }
}

impl<K: AsRef<[u64]>> Peer<K> {
    /// A peer whose heap is cut into regions at each multiple of `1 << shift`. `None` if there are too few `rkeys`.
    #[doc(hidden)]
    pub fn in_parts(descriptor: &HeapDescriptor, shift: u8, rkeys: K) -> Option<Self> {
        let &HeapDescriptor { base, size, is_zero_based, .. } = descriptor;
        let rails = descriptor.rkeys.len() as u8;
        (rkeys.as_ref().len() as u64 >= descriptor.key_count(shift)).then_some(Self {
            attached: None,
            base,
            size,
            rails,
            is_zero_based,
            shift,
            rkeys,
        })
    }
}

/// How to reach a range in another PE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target<'t> {
    /// With loads and stores, at this address.
    Local(*mut u8),
    /// Through the runtime's own queue pair.
    Remote(Remote<'t>),
}

/// The far end of an RDMA operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Remote<'t> {
    /// The address that goes with the keys: that PE's own, or an offset if its rails are zero-based.
    pub address: u64,
    /// A key for each of that PE's rails. There is at least one.
    pub rkeys: &'t [u64],
    /// How many bytes they reach from there on. That is less than the rest only if a heap takes several regions.
    pub reach: usize,
}

/// Why a range cannot be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// Some of the range is outside the heap.
    #[non_exhaustive]
    Outside {
        /// The start of the range.
        address: usize,
        /// Its length.
        len: usize,
    },
    /// The job has no such PE.
    NoSuchPe(usize),
    /// The PE's heap has no key.
    NoKey(usize),
    /// The range lies in two regions, of which the first has this many of its bytes.
    TwoRegions(usize),
}

explain!(Error {
    Self::Outside { address, len } =>
        ("{len} bytes at {address:#x} are not all in the symmetric heap, or all among the global variables"),
        "check the pointer and the length";
    Self::NoSuchPe(pe) => ("there is no PE {pe}"), "they count from 0";
    Self::NoKey(pe) =>
        ("the heap of PE {pe} is not registered"), "register it, or use symmetric_backend=verbs";
    Self::TwoRegions(reach) =>
        ("one key reaches only the first {reach} bytes of that range"), "translate the rest separately";
});

/// This PE's heap and a [`Peer`] for every PE, itself included. Each call takes constant time.
///
/// ```
/// use pindown_core::Span;
/// use pindown_core::symmetric::{HeapDescriptor, Peer, Translation};
///
/// let theirs = HeapDescriptor::new(0x9000, 4096, [0; 16], &[7], None).unwrap();
/// let peers = [Peer::new(&theirs, None).unwrap()];
/// let remote = Translation::new(Span::new(0x1000, 4096).unwrap(), &peers).remote(0x1040, 8, 0)?;
/// assert_eq!((remote.address, remote.rkeys[0]), (0x9040, 7));
/// # Ok::<(), pindown_core::symmetric::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Translation<'t, K = [u64; MAX_RAILS]> {
    heap: Span,
    peers: &'t [Peer<K>],
}

impl<'t, K: AsRef<[u64]>> Translation<'t, K> {
    /// `peers` are in the order of their ranks.
    #[inline]
    pub const fn new(heap: Span, peers: &'t [Peer<K>]) -> Self {
        Self { heap, peers }
    }

    #[inline]
    fn locate(&self, address: usize, len: usize, pe: usize) -> Result<(&'t Peer<K>, usize), Error> {
        let peer = self.peers.get(pe).ok_or(Error::NoSuchPe(pe))?;
        let offset = address.checked_sub(self.heap.start());
        let is_inside = |end: usize| end <= self.heap.len() && end as u64 <= peer.size;
        let offset = offset.filter(|offset| offset.checked_add(len).is_some_and(is_inside));
        Ok((peer, offset.ok_or(Error::Outside { address, len })?))
    }

    /// Where PE `pe` has the `len` bytes that are at `address` here: locally if it is attached.
    #[inline]
    pub fn target(&self, address: usize, len: usize, pe: usize) -> Result<Target<'t>, Error> {
        let (peer, offset) = self.locate(address, len, pe)?;
        match peer.attached {
            Some(start) => {
                Ok(Target::Local(core::ptr::with_exposed_provenance_mut(start + offset)))
            }
            None => self.remote(address, len, pe).map(Target::Remote),
        }
    }

    /// How to reach a range of PE `pe` through the network, even if that PE is attached.
    ///
    /// Atomics need this, where the card's are not coherent with the processor's.
    #[inline]
    pub fn remote(&self, address: usize, len: usize, pe: usize) -> Result<Remote<'t>, Error> {
        let (peer, offset) = self.locate(address, len, pe)?;
        let (rails, shift) = (usize::from(peer.rails), u32::from(peer.shift));
        let (at, last) = (peer.base + offset as u64, peer.base + peer.size - 1);
        let within = u64::MAX.unbounded_shr(u64::BITS.saturating_sub(shift));
        let (start, end) =
            ((at.min(last) & !within).max(peer.base), (at.min(last) | within).min(last) + 1);
        let (part, reach) =
            (start.unbounded_shr(shift) - peer.base.unbounded_shr(shift), (end - at) as usize);
        match &peer.rkeys.as_ref()[part as usize * rails..][..rails] {
            [] => Err(Error::NoKey(pe)),
            _ if reach < len => Err(Error::TwoRegions(reach)),
            rkeys => Ok(Remote {
                address: if peer.is_zero_based { at - start } else { at },
                rkeys,
                reach,
            }),
        }
    }
}
