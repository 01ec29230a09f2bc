//! The header of a message that PEs exchange while they set a heap up.
//!
//! An all-gather needs equal lengths, so the PEs first gather these headers, and then the messages,
//! each padded to the longest. A header is 16 bits, little-endian: the length in bits 0 to 12, one
//! less than the version in bits 13 and 14, and in bit 15 whether the message is a failure's reason.

use crate::DescriptorError;

/// It rises with any change to the steps of setting a heap up, or to where blocks are placed.
const VERSION: u16 = 2;
const VERSION_SHIFT: u32 = 13;
const HAS_FAILED: u16 = 1 << 15;

/// What one PE is about to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// The length of the message, of which at most [`MAX_LEN`](Self::MAX_LEN) is sent.
    pub len: usize,
    /// Whether the PE has failed, and the message says why.
    pub has_failed: bool,
}

impl FrameHeader {
    /// The length of the longest message.
    pub const MAX_LEN: usize = 4096;

    /// The bytes to send.
    pub fn to_bytes(self) -> [u8; 2] {
        let failure = if self.has_failed { HAS_FAILED } else { 0 };
        let len = self.len.min(Self::MAX_LEN) as u16;
        (len | (VERSION - 1) << VERSION_SHIFT | failure).to_le_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave. It refuses another version's.
    pub fn from_bytes(bytes: [u8; 2]) -> Result<Self, DescriptorError> {
        let bits = u16::from_le_bytes(bytes);
        let len = usize::from(bits % (1 << VERSION_SHIFT)).min(Self::MAX_LEN);
        match ((bits & !HAS_FAILED) >> VERSION_SHIFT) + 1 {
            VERSION => Ok(Self { len, has_failed: bits & HAS_FAILED != 0 }),
            version => Err(DescriptorError::Version(version)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_2_has_these_bytes_and_other_versions_are_refused() {
        for (len, has_failed, bytes) in [(5, false, [5, 0x20]), (4096, true, [0, 0xB0])] {
            assert_eq!(FrameHeader { len, has_failed }.to_bytes(), bytes);
            assert_eq!(FrameHeader::from_bytes(bytes), Ok(FrameHeader { len, has_failed }));
        }
        assert_eq!(FrameHeader::from_bytes([5, 0]), Err(DescriptorError::Version(1)));
        assert_eq!(FrameHeader::from_bytes([5, 0x40]), Err(DescriptorError::Version(3)));
    }
}
