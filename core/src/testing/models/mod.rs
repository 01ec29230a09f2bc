//! The real cache and heap under loom, which tries every interleaving and every stale read.
//!
//! A key or a block stands for a cell, so loom reports any use that is not ordered with its end.
#![allow(
    unsafe_code,
    clippy::unwrap_used,
    reason = "the tests vouch for their readers and their host"
)]

extern crate std;

mod monitors;

use core::mem::MaybeUninit;
use std::boxed::Box;
use std::vec;
use std::vec::Vec;

use loom::cell::UnsafeCell;
use loom::thread;

use crate::cache::{Cache, Config, Environment, Host, Lease, Reader, hit};
use crate::heap::{Heap, Strategy, concurrent::Concurrent};
use crate::sync::{Acquire, AtomicBool, AtomicUsize, Relaxed, Release, SeqCst, fence, shadow};
use crate::{Access, Arena, DeviceError, Lock, PageSize, Registrar, Span, Storage};

const PAGE: usize = 4096;

struct Yielding(AtomicBool);

// SAFETY: only the thread that sets the flag holds it.
unsafe impl Lock for Yielding {
    const UNLOCKED: Self = Self(AtomicBool::new(false));

    fn lock(&self) {
        while !self.try_lock() {
            thread::yield_now();
        }
    }

    fn try_lock(&self) -> bool {
        self.0.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    unsafe fn unlock(&self) {
        self.0.swap(false, Release);
    }
}

struct Machine {
    has_barrier: bool,
}

// SAFETY: with a barrier, the shadow makes each compiler fence a real one.
unsafe impl Host for Machine {
    fn barrier(&self) -> bool {
        fence(SeqCst);
        self.has_barrier
    }

    fn pause(&self, _: u32) {
        thread::yield_now();
    }
}

/// A cell for each key, which says whether the key has ended.
struct Card(AtomicUsize, [UnsafeCell<bool>; 4]);

// SAFETY: loom checks each use of the cells.
unsafe impl Sync for Card {}

impl Card {
    fn new() -> &'static Self {
        leaked(Self(AtomicUsize::new(0), core::array::from_fn(|_| UnsafeCell::new(false))))
    }

    fn has_ended(&self, key: usize) -> bool {
        // SAFETY: loom checks it.
        self.1[key].with(|has_ended| unsafe { *has_ended })
    }

    fn end(&self, key: usize) -> bool {
        // SAFETY: loom checks it.
        self.1[key].with_mut(|has_ended| unsafe { has_ended.replace(true) })
    }
}

impl Registrar for Card {
    type Key = usize;

    fn register(&self, _: Span, _: Access) -> Result<usize, DeviceError> {
        Ok(self.0.fetch_add(1, Relaxed))
    }

    unsafe fn deregister(&self, key: usize, _: Span) -> Result<(), DeviceError> {
        assert!(!self.end(key));
        Ok(())
    }
}

fn leaked<T>(value: T) -> &'static mut T {
    Box::leak(Box::new(value))
}

fn bytes(len: usize) -> &'static mut [MaybeUninit<u8>] {
    vec![MaybeUninit::uninit(); len].leak()
}

fn reader(number: usize) -> Reader {
    // SAFETY: each model gives a number to one thread at a time.
    unsafe { Reader::new(number) }
}

fn check(
    words: usize,
    has_barrier: bool,
    model: impl Fn(&'static Machine) + Send + Sync + 'static,
) {
    let mut builder = loom::model::Builder::new();
    (builder.max_branches, builder.preemption_bound) =
        (20_000, builder.preemption_bound.or(Some(2)));
    builder.check(move || {
        shadow::reset(words, has_barrier);
        model(leaked(Machine { has_barrier }));
    });
}

type Model = Cache<'static, &'static Card, Yielding>;

fn pin(cache: &Model) -> Lease<'_, usize> {
    cache.pin(reader(0), PAGE, 1, Access::empty()).unwrap()
}

fn transfer(cache: &Model, lease: Lease<'_, usize>) -> usize {
    assert!(!cache.registrar().has_ended(lease.key()));
    lease.key()
}

/// Runs `model` on a cache in which key 0 has been hit, with a barrier and without.
fn check_cache(model: fn(&'static Model)) {
    for has_barrier in [true, false] {
        check(100, has_barrier, move |machine| {
            let (mut config, mut environment) =
                (Config::new(PageSize::KIB_4, 3, usize::MAX), Environment::BARE);
            (config.max_readers, config.spare_slots, environment.host) = (1, 1, machine);
            let storage = Storage::new(bytes(config.storage_bytes::<usize>()));
            let cache = leaked(Model::new(Card::new(), config, environment, storage).unwrap());
            (0..3).for_each(|_| drop(pin(cache)));
            model(cache);
        });
    }
}

#[test]
fn a_hit_against_eviction() {
    check_cache(|cache| {
        let user = thread::spawn(|| transfer(cache, pin(cache)));
        cache.evict().unwrap();
        user.join().unwrap();
    });
}

#[test]
fn a_hit_against_invalidation() {
    check_cache(|cache| {
        let user = thread::spawn(|| transfer(cache, pin(cache)));
        cache.invalidate(Span::ALL);
        cache.collect().unwrap();
        user.join().unwrap();
        // One of the two was last, and has deregistered it.
        assert!(cache.registrar().has_ended(0) && transfer(cache, pin(cache)) != 0);
    });
}

#[test]
fn a_hit_in_a_new_chunk_of_slots_against_invalidation() {
    check_cache(|cache| {
        let user = thread::spawn(|| {
            let (first, second) = (pin(cache), pin(cache));
            drop(first);
            transfer(cache, second);
        });
        cache.invalidate(Span::ALL);
        cache.collect().unwrap();
        user.join().unwrap();
        assert!(cache.registrar().has_ended(0));
    });
}

#[test]
fn a_hit_against_a_request_to_give_slots_back() {
    check_cache(|cache| {
        drop((pin(cache), pin(cache)));
        let user = thread::spawn(|| [(); 2].map(|()| transfer(cache, pin(cache))));
        cache.evict().unwrap();
        user.join().unwrap();
    });
}

#[test]
fn two_slots_that_hold_a_retired_region_are_freed_at_once() {
    check_cache(|cache| {
        let (first, second) = (pin(cache), pin(cache));
        assert!(!first.is_counted() && !second.is_counted());
        cache.invalidate(Span::ALL);
        let holder = thread::spawn(|| transfer(cache, first));
        cache.collect().unwrap();
        transfer(cache, second);
        holder.join().unwrap();
        assert!(cache.registrar().has_ended(0));
    });
}

#[test]
fn a_raw_lease_that_is_counted_against_invalidation() {
    check_cache(|cache| {
        let raw = hit::into_raw(reader(0), pin(cache).try_clone().unwrap()).unwrap();
        let holder = thread::spawn(move || {
            assert!(!cache.registrar().has_ended(0));
            // SAFETY: the lease is this thread's.
            unsafe {
                assert_eq!(hit::release_fast::<usize>(raw), hit::Release::Unfinished);
                hit::release_slow(cache, raw);
            }
        });
        transfer(cache, pin(cache));
        cache.invalidate(Span::ALL);
        cache.collect().unwrap();
        holder.join().unwrap();
        assert!(cache.registrar().has_ended(0));
    });
}

#[test]
fn a_lease_by_region_against_invalidation() {
    check_cache(|cache| {
        let user = thread::spawn(|| {
            let lease = pin(cache);
            let (key, region) = (lease.key(), hit::into_region(lease).unwrap());
            assert!(!cache.registrar().has_ended(key));
            // SAFETY: the lease is this thread's.
            assert!(unsafe { hit::release_region(cache, region) });
        });
        cache.invalidate(Span::ALL);
        cache.collect().unwrap();
        user.join().unwrap();
        assert!(cache.registrar().has_ended(0));
    });
}

#[test]
fn a_hit_against_an_eviction_that_reuses_an_earlier_barrier() {
    check_cache(|cache| {
        let other = || drop(cache.pin(Reader::SHARED, 4 * PAGE, 1, Access::empty()).unwrap());
        (0..2).for_each(|_| other());
        let user = thread::spawn(|| transfer(cache, pin(cache)));
        (0..2).for_each(|_| _ = cache.evict().unwrap());
        user.join().unwrap();
    });
}

#[test]
fn the_last_release_against_parking() {
    check_cache(|cache| {
        let lease = pin(cache).try_clone().unwrap();
        let holder = thread::spawn(|| transfer(cache, lease));
        let has_evicted = cache.evict().unwrap();
        holder.join().unwrap();
        assert!(has_evicted || cache.evict().unwrap(), "the region stays parked");
    });
}

#[test]
fn a_lease_outlives_its_thread_whose_slot_goes_to_the_next() {
    check_cache(|cache| {
        let lease = thread::spawn(|| pin(cache)).join().unwrap();
        let holder = thread::spawn(|| transfer(cache, lease));
        transfer(cache, pin(cache));
        cache.evict().unwrap();
        holder.join().unwrap();
    });
}

type Carver = Concurrent<'static, &'static Arena<'static>, &'static Arena<'static>, Yielding>;

/// One of a page, for two readers.
fn carver() -> &'static Carver {
    let [data, metadata] = [2 * PAGE, 160 * PAGE].map(|len| &*leaked(Arena::new(bytes(len))));
    let mut heap = Heap::new(Strategy::Tlsf, data, metadata, 0);
    heap.grow(PAGE, 1).unwrap();
    let storage = Storage::new(bytes(Carver::storage_bytes(2)));
    leaked(Carver::new(heap, 2, PAGE, storage).unwrap())
}

#[test]
fn of_two_frees_of_one_block_one_fails() {
    for is_shared in [false, true] {
        check(400, true, move |machine| {
            let heap = carver();
            let allocate = |number| heap.allocate(reader(number), PAGE / 4, 1).unwrap().get();
            if is_shared {
                heap.free(reader(1), allocate(0), machine).unwrap();
            }
            let block = allocate(0);
            let other = thread::spawn(move || heap.free(reader(1), block, machine).is_ok());
            assert_ne!(heap.free(reader(0), block, machine).is_ok(), other.join().unwrap());
        });
    }
}

#[test]
fn a_free_from_another_thread_against_taking_its_stack() {
    check(200, true, |machine| {
        let heap = carver();
        // The first free opens the stacks, so that the second takes no lock.
        let blocks: Vec<_> =
            (0..2).map(|_| heap.allocate(Reader::SHARED, PAGE / 2, 1).unwrap().get()).collect();
        heap.free(reader(0), blocks[0], machine).unwrap();
        let card = Card::new();
        let other = thread::spawn(move || {
            card.end(0);
            heap.free(reader(0), blocks[1], machine).unwrap();
        });
        heap.drain_all(Reader::SHARED, machine, true);
        let has_all = heap.allocate(Reader::SHARED, PAGE, 1).is_ok();
        assert!(!has_all || card.has_ended(0));
        other.join().unwrap();
        heap.drain_all(reader(0), machine, true);
        assert!(has_all || heap.allocate(Reader::SHARED, PAGE, 1).is_ok(), "a block was lost");
    });
}
