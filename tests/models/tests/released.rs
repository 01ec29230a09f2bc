//! What users stored with a release opens whole. The files under `released/` never change.

use pindown_core::heap::Strategy;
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
fn the_shared_pools_of_1_0() {
    for (strategy, text) in [
        (Strategy::Bucket, include_str!("../released/1.0/bucket.pool")),
        (Strategy::Tlsf, include_str!("../released/1.0/tlsf.pool")),
        (Strategy::Buddy, include_str!("../released/1.0/buddy.pool")),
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

#[test]
#[cfg(target_pointer_width = "64")]
fn a_file_with_every_setting_of_1_0() {
    let (path, mut settings) = ("released/1.0/settings.toml", pindown::Settings::default());
    settings.read_file(path.as_ref()).unwrap();
    let now = settings.describe();
    for line in std::fs::read_to_string(path).unwrap().lines() {
        let is_it = |it: &pindown::Setting| line == format!("{} = {:?}", it.name, it.value);
        assert!(now.iter().any(is_it), "{line}");
    }
}
