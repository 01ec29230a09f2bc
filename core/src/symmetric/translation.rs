//! From a range of this PE's heap to the same range of another's.

use super::HeapDescriptor;
use crate::Span;
use crate::base::error::explain;
use crate::rails::MAX_RAILS;

/// What this PE knows of another's heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Where it is mapped here. No address says whether it is.
    attached: Option<usize>,
    /// What its keys call its first byte.
    base: u64,
    size: u64,
    rails: usize,
    rkeys: [u64; MAX_RAILS],
}

impl Peer {
    /// The peer that `descriptor` describes.
    ///
    /// `attached` is where that heap is mapped in this process, if it is. `None` if that mapping is
    /// smaller than the heap.
    pub fn new(descriptor: &HeapDescriptor, attached: Option<Span>) -> Option<Self> {
        let rkeys = core::array::from_fn(|rail| descriptor.rkeys.get(rail).copied().unwrap_or(0));
        let base = if descriptor.is_zero_based { 0 } else { descriptor.base };
        let (size, rails) = (descriptor.size, descriptor.rkeys.len());
        let fits = attached.is_none_or(|mapping| mapping.len() as u64 >= size);
        fits.then_some(Self { attached: attached.map(Span::start), base, size, rails, rkeys })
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
}

explain!(Error {
    Self::Outside { address, len } =>
        ("{len} bytes at {address:#x} are not all in the symmetric heap"),
        "check the pointer and the length";
    Self::NoSuchPe(pe) => ("there is no PE {pe}"), "they count from 0";
    Self::NoKey(pe) =>
        ("the heap of PE {pe} is not registered"), "register it, or use symmetric_backend=verbs";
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
pub struct Translation<'t> {
    heap: Span,
    peers: &'t [Peer],
}

impl<'t> Translation<'t> {
    /// `peers` are in the order of their ranks.
    #[inline]
    pub const fn new(heap: Span, peers: &'t [Peer]) -> Self {
        Self { heap, peers }
    }

    #[inline]
    fn locate(&self, address: usize, len: usize, pe: usize) -> Result<(&'t Peer, usize), Error> {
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
        match self.locate(address, len, pe)? {
            (Peer { rails: 0, .. }, _) => Err(Error::NoKey(pe)),
            (peer, offset) => {
                Ok(Remote { address: peer.base + offset as u64, rkeys: &peer.rkeys[..peer.rails] })
            }
        }
    }
}
