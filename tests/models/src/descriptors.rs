//! Descriptors: what is sent comes back, and what was damaged is refused.
//!
//! Damage alone stops at the checksum. So the model also seals arbitrary fields in a sound envelope,
//! and compares the parsers' verdict with its own reading of the format.

use pindown_core::shared::{Backing, SegmentDescriptor};
use pindown_core::symmetric::{HeapDescriptor, Peer, Translation};
use pindown_core::{DescriptorError, Span};

use crate::Script;

const SEGMENT: &[u8; 4] = b"PDSG";
const HEAP: &[u8; 4] = b"PDSH";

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

    /// `fields` after a few edits, each of which sets some bytes, adds some or cuts the rest off.
    fn forged(&mut self, fields: &[u8]) -> Vec<u8> {
        let mut fields = fields.to_vec();
        for _ in 0..self.one_of(&[1, 1, 2, 4]) {
            // The fields that have rules are at the front.
            let place = self.below(256) * fields.len().min(self.one_of(&[40, 1000])) / 256;
            let (any, count) = (self.byte(), self.one_of(&[1, 1, 8]));
            let run = std::iter::repeat_n(self.one_of(&[0, 255, any % 16, any]), count);
            match self.below(4) {
                0 => fields.truncate(place),
                1 => fields.extend(run),
                _ => fields[place..].iter_mut().zip(run).for_each(|(old, new)| *old = new),
            }
        }
        fields
    }
}

/// The 32-bit FNV-1a hash, which ends every descriptor.
pub fn checksum(bytes: &[u8]) -> u32 {
    let step = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    bytes.iter().fold(0x811C_9DC5, step)
}

/// Any `fields` in a sound envelope, which a fuzzer would never find by itself.
fn sealed(kind: &[u8; 4], fields: &[u8]) -> Vec<u8> {
    sealed_as(kind, 1, fields)
}

fn sealed_as(kind: &[u8; 4], version: u16, fields: &[u8]) -> Vec<u8> {
    let len = (fields.len() + 12) as u16;
    let body = [kind, &version.to_le_bytes()[..], &len.to_le_bytes(), fields].concat();
    [&body[..], &checksum(&body).to_le_bytes()].concat()
}

/// The fields of a descriptor that is at least as long as its envelope.
fn unsealed(bytes: &[u8]) -> &[u8] {
    &bytes[8..bytes.len() - 4]
}

fn number_at(fields: &[u8], place: usize) -> u64 {
    u64::from_le_bytes(fields[place..place + 8].try_into().unwrap())
}

/// Whether `docs/shared-format.md` allows these fields for a segment.
fn is_segment(fields: &[u8]) -> bool {
    (26..=500).contains(&fields.len()) && (1..=3).contains(&fields[0]) && !fields[25..].contains(&0)
}

/// What it says of these fields for a symmetric heap.
fn verdict_on_heap(fields: &[u8]) -> Result<(), DescriptorError> {
    let rails = fields.get(32).map(|&count| usize::from(count)).filter(|&count| count <= 32);
    let segment = rails.and_then(|count| fields.get(33 + 8 * count..));
    let segment = segment.filter(|it| it.is_empty() || it.len() >= 12);
    let segment = segment.ok_or(DescriptorError::Malformed)?;
    let (base, size) = (number_at(fields, 0), number_at(fields, 8));
    let mut is_sound = base != 0 && size != 0 && base.checked_add(size).is_some();
    if !segment.is_empty() {
        let (version, fields) = (u16::from_le_bytes([segment[4], segment[5]]), unsealed(segment));
        let is_whole = segment == sealed_as(SEGMENT, version, fields);
        if is_whole && version != 1 {
            return Err(DescriptorError::Version(version));
        }
        is_sound &= is_whole && is_segment(fields) && number_at(fields, 1) >= size;
    }
    is_sound.then_some(()).ok_or(DescriptorError::Malformed)
}

/// Checks that sealed `fields` are accepted only where the format allows, and then lose nothing.
fn check_segment(fields: &[u8]) {
    let bytes = sealed(SEGMENT, fields);
    let found = SegmentDescriptor::from_bytes(&bytes);
    let expected = is_segment(fields).then(|| bytes.clone()).ok_or(DescriptorError::Malformed);
    assert_eq!(found.clone().map(|it| it.to_bytes().to_vec()), expected);
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    let text: String = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(digit).collect();
    assert_eq!(text.parse(), found);
}

/// Checks the sealed `fields` of a symmetric heap, as `check_segment` does a segment's.
fn check_heap(fields: &[u8]) {
    let bytes = sealed(HEAP, fields);
    let found = HeapDescriptor::from_bytes(&bytes).map(|it| it.to_bytes().to_vec());
    assert_eq!(found, verdict_on_heap(fields).map(|()| bytes));
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    check_segment(bytes);
    check_heap(bytes);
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
    let forged_segment = script.forged(unsealed(&segment.to_bytes()));
    check_segment(&forged_segment);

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
    let fields = unsealed(&heap.to_bytes()).to_vec();
    check_heap(&script.forged(&fields));
    let inner = sealed_as(SEGMENT, script.one_of(&[1, 1, 2]), &forged_segment);
    for inner in [&inner, &script.damaged(&inner)] {
        check_heap(&[&fields[..33 + 8 * rkeys.len()], inner].concat());
    }

    let (own, peers) = (Span::new(4096, 1 << 20).unwrap(), [Peer::new(&heap, None).unwrap()]);
    let (offset, len) = (script.number() as usize, script.number() as usize);
    let is_inside = offset.checked_add(len).is_some_and(|end| end as u64 <= size.min(1 << 20));
    let found = Translation::new(own, &peers).remote(offset.wrapping_add(4096), len, 0).ok();
    let expected = (is_inside && !rkeys.is_empty()).then(|| (base + offset as u64, &rkeys[..]));
    assert_eq!(found.map(|remote| (remote.address, remote.rkeys)), expected);

    // Version 2 differs only in saying that the keys take offsets.
    let heap = heap.zero_based();
    assert_eq!((heap.to_bytes()[4], unsealed(&heap.to_bytes())), (2, &fields[..]));
    assert_eq!(HeapDescriptor::from_bytes(&heap.to_bytes()).as_ref(), Ok(&heap));
    assert!(HeapDescriptor::from_bytes(&script.damaged(&heap.to_bytes())).is_err());
    let peers = [Peer::new(&heap, None).unwrap()];
    let found = Translation::new(own, &peers).remote(offset.wrapping_add(4096), len, 0).ok();
    assert_eq!(found.map(|remote| remote.address), expected.map(|_| offset as u64));
}
