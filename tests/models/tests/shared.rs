//! The shared heap, without processes.

use pindown_core::heap::Strategy;
use pindown_core::shared::{self, Backing, Error, SegmentDescriptor};
use pindown_core::{DescriptorError, PageSize, conformance};
use pindown_models::descriptors::checksum;
use pindown_models::heap::STRATEGIES;
use pindown_models::rig::reader;
use pindown_models::shared::{Node, Process, check_with};

#[test]
fn the_stand_in_conforms() {
    let node = Node::new(&[]);
    conformance::attachment(|| node.process()).unwrap();
}

#[test]
fn every_call_of_every_allocator_can_be_cut_off_at_every_store() {
    let script: Vec<_> =
        (1..600_u32).map(|index| (index.pow(3).wrapping_mul(0x9E37_79B9) >> 24) as u8).collect();
    for strategy in STRATEGIES {
        assert!(check_with(strategy, &script, 1) > 2000);
    }
}

#[test]
fn attaching_tells_an_unfinished_pool_from_another_version_and_from_other_bytes() {
    let outcome = |node: &Node| node.join(|_| ()).err();
    let node = Node::new(&[]);
    let mut film =
        node.film(|| shared::format(&node.process(), Strategy::Buddy, PageSize::KIB_4).unwrap());
    assert_eq!(outcome(&Node::new(&film.pop().unwrap())), None);
    assert!(film.iter().all(|metadata| outcome(&Node::new(metadata)) == Some(Error::NotReady)));
    assert!(shared::format(&node.process(), Strategy::Buddy, PageSize::KIB_4).is_err());

    for (offset, expected) in [(20, Error::Corrupt), (8, Error::Version(9)), (0, Error::NotAPool)] {
        node.write(offset, &[9]);
        assert_eq!(outcome(&node), Some(expected));
    }
}

#[test]
fn a_live_holder_of_the_lock_is_waited_for_and_never_repaired() {
    let node = Node::formatted(Strategy::Tlsf);
    let film = node.join(|heap| node.film(|| _ = heap.allocate(reader(0), 5000, 1))).unwrap();
    let node = Node::new(&film[film.len() / 2]);
    let stopped = node.process();
    let wait = |heap: &shared::Heap<'_, Process<'_>>| {
        let before = node.metadata();
        assert!(matches!(heap.allocate(reader(0), 5000, 1), Err(Error::TimedOut { slot: 0, .. })));
        assert!(node.metadata() == before);
        drop(stopped);
        heap.allocate(reader(0), 5000, 1).unwrap();
    };
    node.join(wait).unwrap();
}

#[test]
fn after_one_refusal_a_full_heap_refuses_without_a_sweep_and_still_takes_frees() {
    for strategy in STRATEGIES {
        let node = Node::formatted(strategy);
        let test = |heap: &shared::Heap<'_, Process<'_>>| {
            let allocate = |size| heap.allocate(reader(0), size, 1);
            let blocks: Vec<_> = std::iter::from_fn(|| allocate(64).ok()).collect();
            for block in blocks.into_iter().step_by(20).take(50) {
                heap.free(reader(0), block).unwrap();
                // A sweep would take the lock, which is two stores, and then count anew.
                let stores = node.film(|| assert!(allocate(64 << 10).is_err())).len();
                assert!(stores <= 2, "{stores}");
                allocate(64).unwrap();
            }
        };
        node.join(test).unwrap();
    }
}

#[test]
fn the_first_root_of_a_name_wins_and_there_are_sixteen() {
    let test = |heap: &shared::Heap<'_, Process<'_>>| {
        let [first, second] = [(); 2].map(|()| heap.allocate(reader(0), 1, 1).unwrap());
        assert_eq!([first, second].map(|it| heap.publish_root("α", it)), [Ok(first); 2]);
        assert_eq!([heap.root("α"), heap.root("β")], [Ok(Some(first)), Ok(None)]);
        assert!(
            ["", "a\0", &"x".repeat(33)].iter().all(|name| heap.publish_root(name, first).is_err())
        );
        assert!(heap.publish_root("inside", first + 1).is_err());
        let published =
            (0..99).take_while(|index| heap.publish_root(&format!("{index:32}"), second).is_ok());
        assert_eq!(published.count(), 15);
        assert_eq!([heap.remove_root("α"), heap.root("α")], [Ok(Some(first)), Ok(None)]);
    };
    Node::formatted(Strategy::Bucket).join(test).unwrap();
}

#[test]
fn version_1_of_a_descriptor_has_these_bytes() {
    let text = "5044534701002700020000100000000000010000000000000002000000000000002f61f66fdb0b";
    let descriptor = SegmentDescriptor::new(Backing::Posix, 1 << 20, [1, 2], b"/a").unwrap();
    assert_eq!((descriptor.to_string(), text.parse()), (text.into(), Ok(descriptor)));
}

#[test]
fn a_changed_version_is_damage_unless_the_checksum_agrees() {
    let segment = SegmentDescriptor::new(Backing::Posix, 1 << 20, [1, 2], b"/a").unwrap();
    let mut bytes = segment.to_bytes().to_vec();
    bytes[4] = 7;
    assert_eq!(SegmentDescriptor::from_bytes(&bytes), Err(DescriptorError::Malformed));
    let (body, sum) = bytes.split_last_chunk_mut().unwrap();
    *sum = checksum(body).to_le_bytes();
    assert_eq!(SegmentDescriptor::from_bytes(&bytes), Err(DescriptorError::Version(7)));
}

/// Fuzzing found it.
#[test]
fn a_descriptor_that_is_cut_where_its_path_looks_like_a_checksum_is_refused() {
    let encoded = |path: &[u8]| {
        SegmentDescriptor::new(Backing::Mmap, 4096, [1, 2], path).unwrap().to_bytes().to_vec()
    };
    let mut path = *b"/a----/b";
    let cut = encoded(&path).windows(4).position(|it| it == b"----").unwrap();
    let checksum = checksum(&encoded(&path)[..cut]);
    path[2..6].copy_from_slice(&checksum.to_le_bytes());
    assert_eq!(
        SegmentDescriptor::from_bytes(&encoded(&path)[..cut + 4]),
        Err(DescriptorError::Malformed)
    );
}
