//! Descriptors: what is sent comes back, and what was damaged is refused.

use pindown_core::shared::{Backing, SegmentDescriptor};

use crate::Script;

impl Script<'_> {
    pub(crate) fn number(&mut self) -> u64 {
        let bytes = u64::from_le_bytes([(); 8].map(|()| self.byte()));
        bytes >> self.one_of(&[0, 0, 16, 40, 63])
    }

    /// `bytes` with one of them changed, or cut short.
    fn damaged(&mut self, bytes: &[u8]) -> Vec<u8> {
        let (mut bytes, place) = (bytes.to_vec(), self.below(256) * bytes.len() / 256);
        if self.flag() {
            bytes[place] ^= self.byte().max(1)
        } else {
            bytes.truncate(place)
        }
        bytes
    }
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let _ = (
        SegmentDescriptor::from_bytes(bytes),
        String::from_utf8_lossy(bytes).parse::<SegmentDescriptor>(),
    );
    let mut script = Script(bytes);
    let backing = script.one_of(&[Backing::Mmap, Backing::Posix, Backing::Sysv]);
    let path: Vec<_> = (0..script.one_of(&[1, 40, 477])).map(|_| script.byte().max(1)).collect();
    let segment =
        SegmentDescriptor::new(backing, script.number(), [script.number(), script.number()], &path)
            .unwrap();
    assert_eq!(SegmentDescriptor::from_bytes(&segment.to_bytes()).as_ref(), Ok(&segment));
    assert_eq!(format!("{segment}\r\n").parse().as_ref(), Ok(&segment));
    assert!(SegmentDescriptor::from_bytes(&script.damaged(&segment.to_bytes())).is_err());
}
