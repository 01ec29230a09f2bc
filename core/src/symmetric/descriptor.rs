//! What a PE tells the others about its heap.

use core::ops::Deref;

use crate::DescriptorError;
use crate::base::wire::{self, ENVELOPE, Fields};
use crate::rails::MAX_RAILS;
use crate::shared::SegmentDescriptor;

const KIND: [u8; 4] = *b"PDSH";
const VERSION: u16 = 1;
/// This version has the same fields, and says that the keys are zero-based.
const ZERO_BASED: u16 = 2;
const MAX_BYTES: usize = ENVELOPE + 33 + 8 * MAX_RAILS + SegmentDescriptor::MAX_BYTES;

/// Where one PE's heap is, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeapDescriptor {
    pub(super) base: u64,
    pub(super) size: u64,
    node: [u8; 16],
    pub(super) rkeys: heapless::Vec<u64, MAX_RAILS>,
    segment: Option<SegmentDescriptor>,
    pub(super) is_zero_based: bool,
}

impl HeapDescriptor {
    /// A heap of `size` bytes at `base`, on the host that `node` stands for, with a key for each
    /// rail. `None` if it is empty, starts at 0, wraps, or has more than 32 keys.
    pub fn new(
        base: u64,
        size: u64,
        node: [u8; 16],
        rkeys: &[u64],
        segment: Option<SegmentDescriptor>,
    ) -> Option<Self> {
        let is_backed = segment.as_ref().is_none_or(|segment| segment.size() >= size);
        base.checked_add(size).filter(|_| base != 0 && size != 0 && is_backed)?;
        Some(Self {
            base,
            size,
            node,
            rkeys: heapless::Vec::from_slice(rkeys).ok()?,
            segment,
            is_zero_based: false,
        })
    }

    /// Says that its keys take an offset into the heap, and not an address.
    #[must_use]
    pub fn zero_based(self) -> Self {
        Self { is_zero_based: true, ..self }
    }

    /// Its address in its own PE.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// Its size.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The host that it is on.
    pub fn node(&self) -> [u8; 16] {
        self.node
    }

    /// The segment that PEs on the same host can attach, if it is one.
    pub fn segment(&self) -> Option<&SegmentDescriptor> {
        self.segment.as_ref()
    }

    /// How many keys it has if it is cut into regions at each multiple of `1 << shift`.
    #[doc(hidden)]
    pub fn key_count(&self, shift: u8) -> u64 {
        let [first, last] =
            [self.base, self.base + self.size - 1].map(|it| it.unbounded_shr(shift.into()));
        (last - first + 1).saturating_mul(self.rkeys.len() as u64)
    }

    /// Its key for each rail, or those of its first region.
    #[doc(hidden)]
    pub fn rkeys(&self) -> &[u64] {
        &self.rkeys
    }

    /// The bytes to send.
    pub fn to_bytes(&self) -> impl Deref<Target = [u8]> + use<> {
        let rkeys: heapless::Vec<_, MAX_RAILS> =
            self.rkeys.iter().map(|rkey| rkey.to_le_bytes()).collect();
        let segment = self.segment.as_ref().map(SegmentDescriptor::to_bytes);
        let ([base, size], count) =
            ([self.base, self.size].map(u64::to_le_bytes), [rkeys.len() as u8]);
        let fields = [
            &base[..],
            &size,
            &self.node,
            &count,
            rkeys.as_flattened(),
            segment.as_deref().unwrap_or_default(),
        ];
        wire::encode::<MAX_BYTES>(
            KIND,
            if self.is_zero_based { ZERO_BASED } else { VERSION },
            &fields,
        )
    }

    /// Reads and checks what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DescriptorError> {
        let (mut fields, is_zero_based) = match Fields::open(bytes, KIND, VERSION) {
            Err(DescriptorError::Version(ZERO_BASED)) => {
                (Fields::open(bytes, KIND, ZERO_BASED)?, true)
            }
            fields => (fields?, false),
        };
        let (base, size, node, [count]) =
            (fields.number()?, fields.number()?, fields.take()?, fields.take()?);
        let mut room = [0; MAX_RAILS];
        let rkeys = room.get_mut(..count.into()).ok_or(DescriptorError::Malformed)?;
        rkeys.iter_mut().try_for_each(|rkey| fields.number().map(|number| *rkey = number))?;
        let segment =
            (!fields.0.is_empty()).then(|| SegmentDescriptor::from_bytes(fields.0)).transpose()?;
        let descriptor =
            Self::new(base, size, node, rkeys, segment).ok_or(DescriptorError::Malformed)?;
        Ok(Self { is_zero_based, ..descriptor })
    }
}
