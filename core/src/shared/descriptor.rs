//! What one process tells another so that it can attach a segment.

use core::fmt;
use core::ops::Deref;
use core::str::FromStr;

use crate::DescriptorError;
use crate::base::wire::{self, ENVELOPE, Fields};

const KIND: [u8; 4] = *b"PDSG";
const VERSION: u16 = 1;
const MAX_PATH: usize = 475;

/// What a shared segment is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// A file.
    Mmap = 1,
    /// An object of `shm_open`.
    Posix = 2,
    /// A segment of `shmget`.
    Sysv = 3,
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mmap => "mmap",
            Self::Posix => "posix",
            Self::Sysv => "sysv",
        })
    }
}

/// Names one segment on one host. Send it as [bytes](Self::to_bytes), or as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentDescriptor {
    backing: Backing,
    size: u64,
    identity: [u64; 2],
    path: heapless::Vec<u8, MAX_PATH>,
}

impl SegmentDescriptor {
    /// The most bytes that one takes. Its text has two characters for each.
    pub const MAX_BYTES: usize = ENVELOPE + 25 + MAX_PATH;

    /// `identity` tells the segment from a later one at the same path. `None` if the path is
    /// empty, holds a zero, or has more than 475 bytes.
    pub fn new(backing: Backing, size: u64, identity: [u64; 2], path: &[u8]) -> Option<Self> {
        let path = heapless::Vec::from_slice(path)
            .ok()
            .filter(|_| !path.is_empty() && !path.contains(&0))?;
        Some(Self { backing, size, identity, path })
    }

    /// What the segment is made of.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// What tells it from a later one at the same path.
    pub fn identity(&self) -> [u64; 2] {
        self.identity
    }

    /// Its name on the host.
    pub fn path(&self) -> &[u8] {
        &self.path
    }

    /// The bytes to send.
    pub fn to_bytes(&self) -> impl Deref<Target = [u8]> + use<> {
        let [size, first, second] =
            [self.size, self.identity[0], self.identity[1]].map(u64::to_le_bytes);
        wire::encode::<{ Self::MAX_BYTES }>(
            KIND,
            VERSION,
            &[&[self.backing as u8], &size, &first, &second, &self.path],
        )
    }

    /// Reads and checks what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DescriptorError> {
        let mut fields = Fields::open(bytes, KIND, VERSION)?;
        let [number] = fields.take()?;
        let backing = [Backing::Mmap, Backing::Posix, Backing::Sysv]
            .into_iter()
            .find(|&it| it as u8 == number);
        let (size, identity) = (fields.number()?, [fields.number()?, fields.number()?]);
        backing
            .and_then(|it| Self::new(it, size, identity, fields.0))
            .ok_or(DescriptorError::Malformed)
    }
}

/// The bytes, in hexadecimal.
impl fmt::Display for SegmentDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for SegmentDescriptor {
    type Err = DescriptorError;

    fn from_str(text: &str) -> Result<Self, DescriptorError> {
        let mut bytes = heapless::Vec::<u8, { Self::MAX_BYTES }>::new();
        for pair in text.trim().as_bytes().chunks(2) {
            let digit = |index: usize| char::from(*pair.get(index)?).to_digit(16);
            let byte = digit(0).zip(digit(1)).map(|(high, low)| (high * 16 + low) as u8);
            byte.and_then(|byte| bytes.push(byte).ok()).ok_or(DescriptorError::Malformed)?;
        }
        Self::from_bytes(&bytes)
    }
}
