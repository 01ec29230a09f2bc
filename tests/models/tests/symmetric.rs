//! Translation and the board, without processes.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use pindown_core::shared::Attachment;
use pindown_core::symmetric::{Error, HeapDescriptor, Peer, Target, Translation};
use pindown_core::unstable::{EXCHANGE_BYTES, ExchangeError, SegmentExchange, candidates};
use pindown_core::{DescriptorError, Span};
use pindown_models::descriptors::checksum;

const OWN: usize = 0x1000_0000;
const SIZE: usize = 1 << 20;

fn descriptor(base: usize, rkeys: &[u64]) -> HeapDescriptor {
    HeapDescriptor::new(base as u64, SIZE as u64, [7; 16], rkeys, None).unwrap()
}

fn at(start: usize) -> Span {
    Span::new(start, SIZE).unwrap()
}

#[test]
fn only_the_record_says_whether_a_peer_is_attached() {
    let peers = [
        // Attached elsewhere than its own base, which is ours.
        (OWN, Some(at(0x7000_0000))),
        // On this node, with another base.
        (0x2000_0000, Some(at(0x6000_0000))),
        // Attached at the lowest address that there is.
        (OWN, Some(at(0))),
        // Remote, with our base.
        (OWN, None),
    ];
    let peers =
        peers.map(|(base, attached)| Peer::new(&descriptor(base, &[5, 6]), attached).unwrap());
    let translation = Translation::new(at(OWN), &peers);
    let found = [0, 1, 2, 3].map(|pe| match translation.target(OWN + 64, 8, pe).unwrap() {
        Target::Local(address) => (address.addr() as u64, &[][..]),
        Target::Remote(remote) => (remote.address, remote.rkeys),
    });
    assert_eq!(
        found,
        [(0x7000_0040, &[][..]), (0x6000_0040, &[]), (64, &[]), (0x1000_0040, &[5, 6])]
    );
    assert_eq!(translation.remote(OWN + 64, 8, 1).unwrap().address, 0x2000_0040);
    assert_eq!(Peer::new(&descriptor(OWN, &[]), Span::new(0, SIZE - 1)), None);
}

#[test]
fn the_whole_range_has_to_be_in_the_heap() {
    let peers =
        [Some(at(OWN)), None].map(|attached| Peer::new(&descriptor(OWN, &[]), attached).unwrap());
    let translation = Translation::new(at(OWN), &peers);
    assert!(
        [(OWN, SIZE), (OWN + SIZE - 1, 1), (OWN + SIZE, 0)]
            .iter()
            .all(|&(at, len)| translation.target(at, len, 0).is_ok())
    );
    for (address, len) in [
        (OWN - 1, 1),
        (OWN - 1, 2),
        (OWN, SIZE + 1),
        (OWN + SIZE - 1, 2),
        (OWN + 1, usize::MAX),
        (0, 0),
    ] {
        assert!(matches!(translation.target(address, len, 0), Err(Error::Outside { .. })));
    }
    assert_eq!(
        [1, 2].map(|pe| translation.target(OWN, 1, pe).err()),
        [Some(Error::NoKey(1)), Some(Error::NoSuchPe(2))]
    );
}

#[test]
fn each_of_100_000_pes_has_its_own_translation() {
    let peers: Vec<_> = (1..=100_000)
        .map(|pe| Peer::new(&descriptor(pe << 12, &[pe as u64]), None).unwrap())
        .collect();
    let translation = Translation::new(at(OWN), &peers);
    for pe in 1..=100_000_u64 {
        let remote = translation.remote(OWN + 5, 1, pe as usize - 1).unwrap();
        assert_eq!((remote.address, remote.rkeys), ((pe << 12) + 5, &[pe][..]));
    }
}

#[test]
fn candidates_do_not_overlap_and_version_1_of_a_descriptor_has_these_bytes() {
    let all: Vec<_> = candidates(100 << 20).collect();
    assert!(
        all.len() >= 4
            && all.iter().all(|one| all.iter().filter(|other| one.overlaps(**other)).count() == 1)
    );
    let expected = [
        &b"PDSH\x01\0\x35\0"[..],
        &[0, 0, 0, 16, 0, 0, 0, 0],
        &[0, 0, 16, 0, 0, 0, 0, 0],
        &[7; 16],
        &[1, 2, 1, 0, 0, 0, 0, 0, 0],
    ];
    let bytes = descriptor(OWN, &[0x102]).to_bytes();
    let expected = expected.concat();
    assert_eq!(*bytes, [&expected[..], &checksum(&expected).to_le_bytes()].concat());
}

/// The fuzzer's finding: sound fields of a heap, and then a segment with nothing right but its kind.
#[test]
fn a_damaged_segment_inside_a_heaps_descriptor_is_not_taken_for_another_version() {
    let fields = [&[1; 32][..], &[0], b"PDSG", &[0xFF; 8]].concat();
    let body = [&b"PDSH\x01\0\x39\0"[..], &fields].concat();
    let bytes = [&body[..], &checksum(&body).to_le_bytes()].concat();
    assert_eq!(HeapDescriptor::from_bytes(&bytes), Err(DescriptorError::Malformed));
    pindown_models::descriptors::check(&fields);
}

struct Seats(Vec<AtomicU32>);

// SAFETY: the words stay where they are, and are atomics.
unsafe impl Attachment for Seats {
    fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::from(&self.0[..]).cast(), 4 * self.0.len())
    }

    fn alignment(&self) -> usize {
        4
    }

    fn slot(&self) -> u32 {
        0
    }

    fn is_held(&self, _: u32) -> bool {
        true
    }

    fn wait(&self, _: u32) -> bool {
        false
    }
}

#[test]
fn a_board_refuses_a_pe_of_another_version() {
    for (version, expected) in [(1, None), (2, Some(ExchangeError::Version(1)))] {
        let mut words = vec![0; EXCHANGE_BYTES / 4];
        words[128..132].copy_from_slice(&[2, 2, 1, version]);
        let seats = Seats(words.into_iter().map(AtomicU32::new).collect());
        assert_eq!(SegmentExchange::join(seats, 0, 2, |_, _| false).err(), expected);
    }
}
