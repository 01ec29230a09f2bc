//! Copying to a peer, and translating.

use std::hint::black_box;
use std::ptr;

use pindown::{NodeExchange, Settings, Span, SymmetricHeap};
use pindown_core::symmetric::{HeapDescriptor, Peer, Translation};

use crate::Row;
use crate::measure::{KIB, Random, below, median, percentage, pin_to, timed};

pub(crate) fn rows() -> Vec<Row> {
    let copies = [64 * KIB, 1024 * KIB].map(|len| ("pindown-symmetric", "put_percent", len));
    [copies, [10, 100_000].map(|pes| ("pindown-symmetric", "translate", pes))].concat()
}

pub(crate) fn open(rank: usize, size: usize, bytes: usize, job: u32) -> SymmetricHeap {
    let mut settings = Settings::default();
    settings
        .apply(&format!(
            "job=rows-{job},symmetric_size={bytes},symmetric_backend=sysv,use_hugepages=off"
        ))
        .unwrap();
    SymmetricHeap::open(NodeExchange::open(rank, size, &settings).unwrap(), &settings).unwrap()
}

pub(crate) fn run(_: &str, workload: &str, parameter: usize) -> f64 {
    pin_to(0);
    if workload == "translate" { translate(parameter) } else { put(parameter) }
}

/// The time of `put` as a percentage of `memcpy`'s, between the same two heaps.
fn put(len: usize) -> f64 {
    let job = std::process::id();
    // SAFETY: this process has one thread, and the child never returns.
    if unsafe { libc::fork() } == 0 {
        open(1, 2, 2 * len, job).allocate_aligned(len, 4096).unwrap();
        std::process::exit(0);
    }
    let heap = open(0, 2, 2 * len, job);
    let (block, count) = (heap.allocate_aligned(len, 4096).unwrap().as_ptr(), (8 << 20) / len);
    let Ok(pindown::Target::Local(theirs)) = heap.translate(block, len, 1) else {
        panic!("the peer is not attached")
    };
    // SAFETY: both blocks are mapped, and nothing else uses them.
    let copy = |is_bare| unsafe {
        match is_bare {
            true => ptr::copy_nonoverlapping(black_box(block), black_box(theirs), len),
            false => black_box(&heap).put(black_box(block), black_box(block), len, 1).unwrap(),
        }
    };
    let copies = |is_bare| timed(|| (0..count).for_each(|_| copy(is_bare)));
    percentage(|| copies(false), || copies(true))
}

/// Ten PEs are asked for, spread over all of them, so that only the lookup can differ.
fn translate(pes: usize) -> f64 {
    const COUNT: usize = 20_000;
    let describe =
        |pe: usize| HeapDescriptor::new(4096, 4096, [0; 16], &[pe as u64], None).unwrap();
    let peers: Vec<_> = (0..pes).map(|pe| Peer::new(&describe(pe), None).unwrap()).collect();
    let (translation, mut random) =
        (Translation::new(Span::new(4096, 4096).unwrap(), &peers), Random::SEEDED);
    let mut look_up = || {
        black_box(black_box(&translation).target(4096, 8, below(random.next(), 10) * (pes / 10)))
            .is_ok()
    };
    median(COUNT, || timed(|| assert!((0..COUNT).all(|_| look_up()))))
}
