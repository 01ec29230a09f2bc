//! What users stored with a release opens whole. The files under `released/` never change.

use pindown_core::heap::Strategy;
use pindown_core::shared::{Backing, Error, Owner, SegmentDescriptor};
use pindown_core::symmetric::HeapDescriptor;
use pindown_models::rig::reader;
use pindown_models::shared::Node;

/// Each line is an offset, and the 16 bytes there in hexadecimal. The rest is zeros.
fn segment(text: &str) -> Node {
    let node = Node::new(&[]);
    for (offset, digits) in text.lines().map(|line| line.split_once(' ').unwrap()) {
        node.write(
            offset.parse().unwrap(),
            &u128::from_str_radix(digits, 16).unwrap().to_be_bytes(),
        );
    }
    node
}

/// Each has two blocks, and a process that died in the middle of allocating a third.
#[test]
#[cfg(target_endian = "little")]
fn the_shared_pools() {
    for (strategy, text) in [
        (Strategy::Bucket, include_str!("../released/1.0/bucket.pool")),
        (Strategy::Tlsf, include_str!("../released/1.0/tlsf.pool")),
        (Strategy::Buddy, include_str!("../released/1.0/buddy.pool")),
        (Strategy::Bucket, include_str!("../released/1.1/bucket.pool")),
        (Strategy::Tlsf, include_str!("../released/1.1/tlsf.pool")),
        (Strategy::Buddy, include_str!("../released/1.1/buddy.pool")),
    ] {
        let opened = segment(text).join(|heap| {
            assert_eq!((heap.strategy(), heap.statistics().unwrap().blocks), (strategy, 2));
            for (name, size) in [("small", 100), ("large", 20_000)] {
                heap.audit().unwrap();
                let offset = heap.root(name).unwrap().unwrap();
                assert!((size..2 * size).contains(&heap.usable_size(offset).unwrap()));
                heap.free(reader(0), offset).unwrap();
            }
            heap.allocate(reader(0), 128 << 10, 1).map(drop)
        });
        assert_eq!(opened, Ok(Ok(())));
    }
}

/// Each has two roots, and a block of a process that died in the middle of allocating another.
#[test]
#[cfg(target_endian = "little")]
fn the_shared_pools_with_owners() {
    for text in [
        include_str!("../released/1.2/bucket.pool"),
        include_str!("../released/1.2/tlsf.pool"),
        include_str!("../released/1.2/buddy.pool"),
    ] {
        let opened = segment(text).join(|heap| {
            assert_eq!((heap.free_abandoned(None), heap.audit()), (Ok(4096), Ok(())));
            for (name, size) in [("small", 100), ("large", 20_000)] {
                let offset = heap.root(name).unwrap().unwrap();
                assert!((size..2 * size).contains(&heap.usable_size(offset).unwrap()));
                assert_eq!(heap.owner_of(offset), Ok(Owner::POOL));
            }
            heap.statistics().unwrap().blocks
        });
        assert_eq!(opened, Ok(2));
    }
}

#[test]
#[cfg(target_endian = "little")]
fn a_pool_is_refused_while_its_release_uses_it_and_that_release_is_refused_afterwards() {
    let version = |node: &Node| node.metadata()[8];
    for text in
        [include_str!("../released/1.0/tlsf.pool"), include_str!("../released/1.1/tlsf.pool")]
    {
        let node = segment(text);
        // It holds the slot of the process that wrote the fixture, as if that still lived.
        let (writer, before) = (node.process(), node.metadata());
        assert_eq!(node.join(|_| ()), Err(Error::EarlierRelease));
        assert!(node.metadata() == before && version(&node) == 1);
        drop(writer);
        // A death at any store of the upgrade leaves a pool that opens whole.
        for metadata in node.film(|| node.join(|_| ()).unwrap()) {
            let blocks = Node::new(&metadata).join(|heap| heap.statistics().unwrap().blocks);
            assert_eq!(blocks, Ok(2));
        }
        assert_eq!(version(&node), 2);
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_files_with_every_setting() {
    for path in ["1.0", "1.1", "1.2"].map(|it| format!("released/{it}/settings.toml")) {
        let mut settings = pindown::Settings::default();
        settings.read_file(path.as_ref()).unwrap();
        let now = settings.describe();
        for line in std::fs::read_to_string(path).unwrap().lines() {
            let is_it = |it: &pindown::Setting| line == format!("{} = {:?}", it.name, it.value);
            assert!(now.iter().any(is_it), "{line}");
        }
    }
}

fn from_digits(digits: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.trim().len()).step_by(2).map(byte).collect()
}

#[test]
fn the_descriptor_of_a_heap_on_32_rails() {
    let bytes = from_digits(include_str!("../released/1.2/heap.descriptor"));
    let heap =
        HeapDescriptor::new(0x2000_0000_0000, 1 << 42, [9; 16], &Vec::from_iter(1..=32), None);
    assert_eq!(HeapDescriptor::from_bytes(&bytes), Ok(heap.unwrap()));
}

#[test]
fn the_descriptor_of_a_heap_whose_keys_take_offsets() {
    let bytes = from_digits(include_str!("../released/1.1/heap.descriptor"));
    let segment = SegmentDescriptor::new(Backing::Sysv, 1 << 20, [3, 4], b"/dev/shm/heap");
    let heap = HeapDescriptor::new(0x2000_0000_0000, 1 << 20, [9; 16], &[0x11, 0x22], segment);
    assert_eq!(HeapDescriptor::from_bytes(&bytes), Ok(heap.unwrap().zero_based()));
}
