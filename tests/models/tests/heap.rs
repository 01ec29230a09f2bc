//! What sets each allocator apart.

use std::mem::MaybeUninit;

use pindown_core::heap::{Heap, Strategy};
use pindown_core::{Arena, PageSize, conformance};
use pindown_models::heap::{Counted, STRATEGIES};

/// Runs `test` on a heap of `size` bytes that cannot grow.
fn with_heap(strategy: Strategy, size: usize, test: impl FnOnce(&mut Heap<&Counted, &Counted>)) {
    let source = Counted::new(usize::MAX);
    let mut heap = Heap::new(strategy, &source, &source, 0);
    heap.grow(size, 1).unwrap();
    test(&mut heap);
    heap.audit().unwrap();
}

#[test]
fn an_arena_is_a_source() {
    let mut memory = vec![MaybeUninit::new(1); 1 << 20];
    conformance::source(&Arena::new(&mut memory), PageSize::KIB_4).unwrap();
}

#[test]
fn buddies_fill_a_heap_that_is_no_power_of_two() {
    with_heap(Strategy::Buddy, 4096 * 21 + 48, |heap| {
        let blocks: Vec<_> = std::iter::from_fn(|| heap.allocate(16, 16).ok()).collect();
        assert_eq!(blocks.len(), 256 * 21 + 3);
        assert!(blocks.iter().all(|block| block.get() + 16 <= 4096 * 21 + 48));
    });
}

#[test]
fn memory_moves_from_one_size_to_another() {
    for strategy in STRATEGIES {
        with_heap(strategy, 1 << 20, |heap| {
            for size in [64, 4096, 1 << 20, 256, 65_536] {
                let blocks: Vec<_> = std::iter::from_fn(|| heap.allocate(size, 16).ok()).collect();
                assert_eq!(blocks.len() * size, 1 << 20, "{strategy:?} {size}");
                blocks.into_iter().for_each(|block| heap.free(block).unwrap());
            }
        });
    }
}

#[test]
fn a_large_block_grows_and_shrinks_in_place() {
    for strategy in STRATEGIES {
        with_heap(strategy, 1 << 20, |heap| {
            let block = heap.allocate(128 << 10, 16).unwrap();
            for size in [512 << 10, 1 << 20, 256 << 10] {
                assert_eq!(heap.reallocate(block, size, 16), Ok(block));
                assert_eq!(heap.usable_size(block), Ok(size));
            }
        });
    }
}

#[test]
fn allocators_have_their_old_names_too() {
    let names = ["basic", " PTMALLOC ", "buddy", "slab"].map(Strategy::from_name);
    assert_eq!(names, [Some(Strategy::Tlsf), Some(Strategy::Tlsf), Some(Strategy::Buddy), None]);
}
