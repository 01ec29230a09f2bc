//! A kernel with no operating system under it, which runs pindown's cache and allocators.

#![no_std]
#![no_main]
#![deny(unsafe_code)]

extern crate alloc;

mod machine;
mod port;

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::error::Error;
use core::fmt::Write;
use core::mem::MaybeUninit;

use machine::Serial;
use pindown_core::cache::{Cache, Config, Environment, Reader};
use pindown_core::heap::{Heap, Strategy};
use pindown_core::{Access, PageSize, Span, SpinLock, Storage, conformance};
use port::{Card, GLOBAL, PAGES};

type Outcome = Result<(), Box<dyn Error>>;

const PAGE: PageSize = PageSize::KIB_4;
/// Somewhere in memory. The card never touches it.
const BUFFER: usize = 64 << 20;
const CONFIG: Config = Config::new(PAGE, 32, 1 << 20);

fn suites() -> Outcome {
    let [memory, hole] =
        [BUFFER, 1 << 30].map(|start| Span::new(start, 4 * PAGE.bytes()).ok_or("no span"));
    conformance::registrar(&Card::new(), PAGE, memory?, hole?)?;
    conformance::source(&PAGES, PAGE)?;
    let on_this_processor = |work: &(dyn Fn() + Sync)| [work()].len();
    Ok(conformance::lock::<SpinLock>(on_this_processor)?)
}

#[allow(unsafe_code, reason = "lends static storage")]
fn cache() -> Outcome {
    static mut METADATA: [MaybeUninit<u8>; CONFIG.storage_bytes::<u32>()] =
        [MaybeUninit::uninit(); _];
    let metadata = &raw mut METADATA;
    // SAFETY: this runs once, on the only processor, and no interrupt handler uses the cache.
    let (metadata, reader) = unsafe { (&mut *metadata, Reader::new(0)) };
    let card = Card::new();
    let cache: Cache<_> = Cache::new(&card, CONFIG, Environment::BARE, Storage::new(metadata))?;
    let pin = |index: usize| {
        cache.pin(reader, BUFFER + index * 2 * PAGE.bytes(), 100, Access::REMOTE_WRITE)
    };

    let held = pin(0)?;
    assert_eq!(pin(0)?.key(), held.key());
    // A kernel calls this wherever it unmaps pages, and keeps their frames until it may reclaim them.
    let unmapped = held.region();
    cache.invalidate(unmapped);
    assert_ne!(pin(0)?.key(), held.key());
    assert!(!cache.reclaim(unmapped) && card.regions() == 2);
    drop(held);
    assert!(cache.reclaim(unmapped) && card.regions() == 1);
    (1..100).try_for_each(|index| pin(index).map(drop))?;
    let statistics = cache.statistics()?;
    assert_eq!((statistics.hits, statistics.evictions, card.regions()), (1, 68, 32));
    drop(cache);
    assert_eq!(card.regions(), 0);

    let bytes = |regions| Config::new(PAGE, regions, 0).storage_bytes::<u32>();
    Ok(writeln!(
        Serial,
        "storage: {} bytes for 32 regions, {} for each region",
        bytes(32),
        (bytes(2048) - bytes(1024)) / 1024
    )?)
}

fn allocators() -> Outcome {
    for strategy in [Strategy::Bucket, Strategy::Tlsf, Strategy::Buddy] {
        let mut heap = Heap::new(strategy, &PAGES, &PAGES, 1 << 20);
        let mut blocks: Vec<_> = (1..200)
            .map(|index| heap.allocate(index * 37, 1 << (index % 9)))
            .collect::<Result<_, _>>()?;
        for block in blocks.iter_mut().step_by(3) {
            *block = heap.reallocate(*block, 5000, 64)?;
        }
        heap.audit()?;
        blocks.iter().try_for_each(|&block| heap.free(block))?;
        assert!(heap.free(blocks[0]).is_err() && heap.trim() >= 1 << 20);
    }
    Ok(())
}

fn collections() -> Outcome {
    let squares: BTreeMap<_, _> =
        (0..2000_u64).map(|number| (number, Box::new(number * number))).collect();
    assert_eq!(squares.values().map(|square| **square).sum::<u64>(), 2_664_667_000);
    assert!(GLOBAL.with(|heap| heap.statistics().blocks) > 2000);
    drop(squares);
    assert_eq!(GLOBAL.with(|heap| heap.statistics().blocks), 0);
    Ok(GLOBAL.with(|heap| heap.audit())?)
}

#[allow(unsafe_code, reason = "the boot code calls it by name")]
#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    let parts: [(_, fn() -> Outcome); 4] = [
        ("conformance suites", suites),
        ("cache", cache),
        ("allocators", allocators),
        ("global allocator", collections),
    ];
    for (name, part) in parts {
        part().unwrap_or_else(|error| panic!("{name}: {error}"));
        let _ = writeln!(Serial, "{name}: ok");
    }
    machine::exit(21)
}
