//! The allocator workloads.

use std::alloc::Layout;
use std::hint::black_box;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Row;
use crate::heaps::{Allocator, Core, Registered, Rlsf, Shared, Talc};
use crate::measure::{
    Random, Workers, below, median, median_of_two, pin_to, resident_growth, shared, timed,
};

const HEAP_BYTES: usize = 512 << 20;
const PAIRS: usize = 50_000;
const CHURNS: usize = 5000;
const HANDOFFS: usize = 10_000;
const LIVE: usize = 10_000;
const RING: usize = 1024;

pub(crate) fn rows() -> Vec<Row> {
    let one = [("pair", 64), ("churn", 1024), ("churn", 65_536), ("churn_among", LIVE)];
    let two = [("churn_2", 65_536), ("handoff_2", 64)];
    let fixed = [("efficiency_percent", 1024), ("efficiency_percent", 65_536)];
    let mut rows = Vec::new();
    let mut add = |peers: &[&'static str], workloads: &[(&'static str, usize)]| {
        for &peer in peers {
            rows.extend(
                one.iter().chain(workloads).map(|&(name, parameter)| (peer, name, parameter)),
            );
        }
    };
    add(&["pindown-bucket", "pindown-tlsf", "pindown-buddy", "talc", "rlsf"], &fixed);
    add(&["pindown-pool", "pindown-shared"], &two);
    add(&["pindown-symmetric"], &[]);
    rows
}

pub(crate) fn run(peer: &str, workload: &str, parameter: usize) -> f64 {
    let bytes = if workload == "efficiency_percent" { 1024 * parameter } else { HEAP_BYTES };
    match peer {
        "talc" => alone(Talc::opener(bytes), workload, parameter),
        "rlsf" => alone(Rlsf::opener(bytes), workload, parameter),
        "pindown-pool" => {
            together(Registered::opener(bytes), Workers::Threads, workload, parameter)
        }
        "pindown-shared" => {
            together(Shared::opener(bytes), Workers::Processes, workload, parameter)
        }
        "pindown-symmetric" => {
            alone(|| crate::symmetric::open(0, 1, bytes, std::process::id()), workload, parameter)
        }
        _ => alone(Core::opener(peer, bytes), workload, parameter),
    }
}

#[inline(always)]
fn random_size(random: &mut Random, bound: usize) -> usize {
    let random = random.next();
    let base = 16 << below(random, bound.ilog2() as usize - 4);
    base + (random as usize & (base - 1))
}

/// The heap is opaque, so that nothing of it is kept in registers between calls.
#[inline(always)]
fn allocate_and_touch(heap: &mut impl Allocator, size: usize) -> NonNull<u8> {
    let block = black_box(heap).allocate(size).unwrap();
    // SAFETY: the block is ours, and not empty.
    unsafe { block.write_volatile(1) };
    block
}

#[inline(always)]
fn free(heap: &mut impl Allocator, block: NonNull<u8>, size: usize) {
    // SAFETY: every workload frees each block once, with its size. Any size here makes a layout.
    unsafe { black_box(heap).free(block, Layout::from_size_align_unchecked(size, 16)) };
}

/// Fills the slots, warms up, and returns one repetition.
fn churner<const LIVE: usize, A: Allocator>(
    mut heap: A,
    worker: usize,
    bound: usize,
) -> impl FnMut() {
    let mut random = Random(Random::SEEDED.0 + worker as u64);
    let mut sizes: Vec<_> = (0..LIVE).map(|_| random_size(&mut random, bound) as u32).collect();
    let mut blocks: Vec<_> =
        sizes.iter().map(|&size| allocate_and_touch(&mut heap, size as usize)).collect();
    let mut steps = move |count| {
        let (mut state, blocks, sizes) = (random, &mut blocks[..LIVE], &mut sizes[..LIVE]);
        for _ in 0..count {
            let slot = below(state.next(), LIVE);
            free(&mut heap, blocks[slot], if A::NEEDS_SIZE { sizes[slot] as usize } else { 0 });
            let size = random_size(&mut state, bound);
            blocks[slot] = allocate_and_touch(&mut heap, size);
            if A::NEEDS_SIZE {
                sizes[slot] = size as u32;
            }
        }
        random = state;
    };
    steps(100_000);
    move || steps(CHURNS)
}

fn alone<A: Allocator>(open: impl FnOnce() -> A, workload: &str, parameter: usize) -> f64 {
    pin_to(0);
    match workload {
        "pair" => {
            let mut heap = open();
            let mut pair = || {
                let block = allocate_and_touch(&mut heap, parameter);
                free(&mut heap, block, parameter);
            };
            median(PAIRS, || timed(|| (0..PAIRS).for_each(|_| pair())))
        }
        "churn" => {
            let mut work = churner::<LIVE, _>(open(), 0, parameter);
            median(CHURNS, || timed(&mut work))
        }
        "churn_among" if parameter == LIVE => alone(open, "churn", 1024),
        "churn_among" if parameter == 10 * LIVE => {
            let mut work = churner::<{ 10 * LIVE }, _>(open(), 0, 1024);
            median(CHURNS, || timed(&mut work))
        }
        "efficiency_percent" => efficiency(open, parameter),
        _ => panic!("no workload is named {workload}"),
    }
}

/// `open` gives each worker a handle of the same heap.
fn together<A: Allocator>(
    open: impl Fn() -> A + Sync,
    workers: Workers,
    workload: &str,
    parameter: usize,
) -> f64 {
    pin_to(0);
    match workload {
        "churn_2" => {
            median_of_two(workers, CHURNS, |worker| churner::<LIVE, _>(open(), worker, parameter))
        }
        "handoff_2" => {
            let ring = shared([const { AtomicPtr::new(ptr::null_mut()) }; RING]);
            median_of_two(workers, HANDOFFS, |worker| {
                let (mut heap, mut slots) = (open(), ring.iter().cycle());
                move || {
                    slots
                        .by_ref()
                        .take(HANDOFFS)
                        .for_each(|slot| hand_off(&mut heap, slot, worker, parameter))
                }
            })
        }
        _ => alone(open, workload, parameter),
    }
}

/// Acquire and release: the slot passes the block on, and then itself back.
#[inline(always)]
fn hand_off(heap: &mut impl Allocator, slot: &AtomicPtr<u8>, worker: usize, size: usize) {
    if worker == 0 {
        let block = allocate_and_touch(heap, size);
        while !slot.load(Acquire).is_null() {}
        slot.store(block.as_ptr().wrapping_sub(heap.base()), Release);
    } else {
        let block = loop {
            if let Some(block) = NonNull::new(slot.load(Acquire)) {
                break block;
            }
        };
        slot.store(ptr::null_mut(), Release);
        free(heap, block.map_addr(|it| it.saturating_add(heap.base())), size);
    }
}

/// Metadata that lies outside the heap counts as part of its size, as far as it is resident.
fn efficiency<A: Allocator>(open: impl FnOnce() -> A, bound: usize) -> f64 {
    let mut slots = vec![(NonNull::dangling(), 1); 1 << 16];
    let (mut random, mut count, mut live, mut kept) = (Random::SEEDED, 0, 0, None);
    let metadata = resident_growth(|| {
        let heap = kept.insert(open());
        for step in 0.. {
            let slot = if step % 9 == 0 { count } else { below(random.next(), count) };
            if slot == count {
                count += 1;
            } else {
                free(heap, slots[slot].0, slots[slot].1);
                live -= slots[slot].1;
            }
            let size = random_size(&mut random, bound);
            let Some(block) = heap.allocate(size) else { break };
            (slots[slot], live) = ((block, size), live + size);
        }
    });
    100.0 * live as f64 / ((1024 * bound) as f64 + metadata)
}
