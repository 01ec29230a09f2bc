//! Descriptors: what is sent comes back, and what was damaged is refused.

use pindown_core::Span;
use pindown_core::shared::{Backing, SegmentDescriptor};
use pindown_core::symmetric::{HeapDescriptor, Peer, Translation};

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
    let path: Vec<_> = (0..script.one_of(&[1, 40, 475])).map(|_| script.byte().max(1)).collect();
    let segment =
        SegmentDescriptor::new(backing, script.number(), [script.number(), script.number()], &path)
            .unwrap();
    assert_eq!(SegmentDescriptor::from_bytes(&segment.to_bytes()).as_ref(), Ok(&segment));
    assert_eq!(format!("{segment}\r\n").parse().as_ref(), Ok(&segment));
    assert!(SegmentDescriptor::from_bytes(&script.damaged(&segment.to_bytes())).is_err());

    let _ = HeapDescriptor::from_bytes(bytes);
    let rkeys: Vec<_> = (0..script.below(10)).map(|_| script.number()).collect();
    let (base, size, segment) =
        (script.number(), script.number(), script.flag().then_some(segment));
    let Some(heap) = HeapDescriptor::new(base, size, [script.byte(); 16], &rkeys, segment) else {
        return;
    };
    assert_eq!(HeapDescriptor::from_bytes(&heap.to_bytes()).as_ref(), Ok(&heap));
    assert!(HeapDescriptor::from_bytes(&script.damaged(&heap.to_bytes())).is_err());
    assert!(SegmentDescriptor::from_bytes(&heap.to_bytes()).is_err());

    let (own, peers) = (Span::new(4096, 1 << 20).unwrap(), [Peer::new(&heap, None).unwrap()]);
    let (offset, len) = (script.number() as usize, script.number() as usize);
    let is_inside = offset.checked_add(len).is_some_and(|end| end as u64 <= size.min(1 << 20));
    let found = Translation::new(own, &peers).remote(offset.wrapping_add(4096), len, 0).ok();
    let expected = (is_inside && !rkeys.is_empty()).then(|| (base + offset as u64, &rkeys[..]));
    assert_eq!(found.map(|remote| (remote.address, remote.rkeys)), expected);
}
