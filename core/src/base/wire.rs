//! The envelope of everything that processes send each other.
//!
//! Four bytes name the kind, two give the version and two the whole length, the fields follow, and
//! the last four are the FNV-1a hash of the rest. Numbers are little-endian.

use crate::base::error::explain;

/// Why some bytes are not a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DescriptorError {
    /// They are something else, or were cut short or changed.
    Malformed,
    /// They have this version of the format, which this build does not know.
    Version(u16),
}

explain!(DescriptorError {
    Self::Malformed =>
        ("the descriptor is damaged, or of another kind"), "send all of its bytes unchanged";
    Self::Version(version) =>
        ("the descriptor has format version {version}"), "use the same pindown in every process";
});

pub(crate) fn checksum(bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes
        .into_iter()
        .fold(0x811C_9DC5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// What the envelope adds to the fields.
pub(crate) const ENVELOPE: usize = 12;

/// Puts `fields` in an envelope. `N` is enough for the largest value of its kind.
pub(crate) fn encode<const N: usize>(
    kind: [u8; 4],
    version: u16,
    fields: &[&[u8]],
) -> heapless::Vec<u8, N> {
    let mut bytes = heapless::Vec::new();
    let len = fields.iter().fold(ENVELOPE, |len, field| len + field.len()) as u16;
    for field in [&kind[..], &version.to_le_bytes(), &len.to_le_bytes()].iter().chain(fields) {
        let _ = bytes.extend_from_slice(field);
    }
    let _ = bytes.extend_from_slice(&checksum(bytes.iter().copied()).to_le_bytes());
    bytes
}

pub(crate) struct Fields<'b>(pub(crate) &'b [u8]);

impl<'b> Fields<'b> {
    pub(crate) fn open(
        bytes: &'b [u8],
        kind: [u8; 4],
        version: u16,
    ) -> Result<Self, DescriptorError> {
        let (body, sum) = bytes.split_last_chunk().ok_or(DescriptorError::Malformed)?;
        let mut fields = Self(body);
        let (found_kind, found) = (fields.take()?, u16::from_le_bytes(fields.take()?));
        let is_whole = usize::from(u16::from_le_bytes(fields.take()?)) == bytes.len()
            && checksum(body.iter().copied()) == u32::from_le_bytes(*sum);
        // Every version has this envelope, so damage is never blamed on another release.
        if found_kind != kind || !is_whole {
            return Err(DescriptorError::Malformed);
        }
        if found == version { Ok(fields) } else { Err(DescriptorError::Version(found)) }
    }

    pub(crate) fn take<const N: usize>(&mut self) -> Result<[u8; N], DescriptorError> {
        let (field, rest) = self.0.split_first_chunk().ok_or(DescriptorError::Malformed)?;
        self.0 = rest;
        Ok(*field)
    }

    pub(crate) fn number(&mut self) -> Result<u64, DescriptorError> {
        self.take().map(u64::from_le_bytes)
    }
}
