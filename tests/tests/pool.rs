//! The registered pool.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::{ptr, thread};

use pindown::{
    Access, Backend, CacheError, Context, Device, DeviceError, ErrorKind, Hints, Keys, Monitor,
    PageKind, Pool, Registrar, Settings, Span,
};
use pindown_core::heap::Heap;
use pindown_hal::{Anonymous, Mappings};
use pindown_models::heap::STRATEGIES;
use pindown_tests::{
    Buffer, arrives, in_child, isolated, limit_memlock, needs, numbering, on_real_devices, page,
    settings, stderr_of,
};

const MIB: usize = 1 << 20;

fn hints(text: &str) -> Hints {
    text.parse().unwrap()
}

fn unmonitored(change: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = settings(Backend::Auto, Monitor::None);
    settings.max_bytes = Some(64 * MIB);
    change(&mut settings);
    settings
}

fn plain(change: impl FnOnce(&mut Settings)) -> (Context, Pool) {
    let context = numbering(&unmonitored(change));
    let pool = context.pool(&Hints::default()).unwrap();
    (context, pool)
}

fn free(context: &Context, block: *mut u8) -> Result<(), ErrorKind> {
    // SAFETY: each test passes a block that it has finished with, or no block at all.
    unsafe { context.free(block) }.map_err(|error| error.kind())
}

/// Keeps a list of its regions, checks that they are still mapped when they end, and can refuse.
#[derive(Clone, Default)]
struct Ledger(Arc<(Mutex<Vec<Span>>, AtomicU64, AtomicBool)>);

impl Ledger {
    fn regions(&self) -> usize {
        self.0.0.lock().unwrap().len()
    }

    fn refuse(&self, refuses: bool) {
        self.0.2.store(refuses, Relaxed);
    }

    fn answer(&self) -> Result<(), DeviceError> {
        if self.0.2.load(Relaxed) { Err(DeviceError::Other(libc::EIO)) } else { Ok(()) }
    }
}

fn is_accessible(pages: Span) -> bool {
    let found =
        Mappings::open().unwrap().visit(pages, |it| std::ops::ControlFlow::Break(it.is_accessible));
    found.unwrap() == Some(true)
}

impl Registrar for Ledger {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        self.answer()?;
        self.0.0.lock().unwrap().push(pages);
        Ok(Keys::numbered(self.0.1.fetch_add(1, Relaxed)))
    }

    unsafe fn deregister(&self, _: Keys, pages: Span) -> Result<(), DeviceError> {
        assert!(is_accessible(pages));
        self.answer()?;
        let mut regions = self.0.0.lock().unwrap();
        let index = regions.iter().position(|&it| it == pages).unwrap();
        regions.remove(index);
        Ok(())
    }
}

fn with_ledgers(count: usize) -> (Context, Vec<Ledger>) {
    let ledgers: Vec<_> = (0..count).map(|_| Ledger::default()).collect();
    let devices = ledgers.iter().cloned().map(Device::custom);
    (Context::with_rails(devices, &unmonitored(|_| ())).unwrap(), ledgers)
}

#[test]
fn any_address_in_a_block_is_found_and_is_a_hit_with_no_monitor() {
    for name in ["bucket", "basic", "buddy"] {
        let context = numbering(&unmonitored(|it| it.allocator = name.into()));
        for size in [0, 1, 100, 5000, 70_000, 3 * MIB] {
            let hints = hints("pool=mine, access=remote_write, alignment=256");
            let block = context.allocate(size, &hints).unwrap().as_ptr();
            let last = block.wrapping_add(size.max(1) - 1);
            let found = context.find(last).unwrap();
            assert!(found.base == block && found.size >= size && block.addr().is_multiple_of(256));
            assert_eq!(found.pool.name(), Some("mine"));

            let misses = context.statistics().unwrap().cache.misses;
            for access in [Access::REMOTE_WRITE, Access::LOCAL_WRITE, Access::empty()] {
                assert_eq!(context.pin(last, 1, access).unwrap().keys(), found.keys[0]);
            }
            assert_eq!(context.statistics().unwrap().cache.misses, misses);
            assert_ne!(context.pin(last, 1, Access::REMOTE_READ).unwrap().keys(), found.keys[0]);
            assert_eq!(free(&context, block), Ok(()));
            assert!(context.find(last).is_none());
        }
    }
}

#[test]
fn misuse_is_an_error_that_changes_nothing() {
    let (context, pool) = plain(|_| ());
    for size in [200, 200_000] {
        let [block, freed] = [(); 2].map(|()| pool.allocate(size).unwrap().as_ptr());
        assert_eq!((free(&context, freed), free(&context, ptr::null_mut())), (Ok(()), Ok(())));
        let before = pool.statistics();
        for wrong in
            [freed, block.wrapping_add(1), block.wrapping_add(64), &raw const size as *mut u8]
        {
            assert_eq!(free(&context, wrong), Err(ErrorKind::InvalidInput));
        }
        for (size, align) in [(usize::MAX, 1), (usize::MAX - 63, 64), (1, 0), (1, 24)] {
            assert_eq!(
                pool.allocate_aligned(size, align).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }
        assert_eq!((pool.statistics(), context.find(block).unwrap().base), (before, block));
    }
    let error = pool.allocate(65 * MIB).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("pool_max_bytes"));
    assert_eq!(
        pool.allocate_aligned(1, 1 << (usize::BITS - 2)).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}

#[test]
fn reallocating_keeps_the_contents_even_when_it_fails() {
    let (_context, pool) = plain(|it| it.pool_max_bytes = Some(8 * MIB));
    // SAFETY: the block is the test's own, and is used within its size.
    unsafe {
        let mut block = pool.reallocate(ptr::null_mut(), 8, 1).unwrap().cast::<u64>();
        block.write(42);
        for (size, align) in [(100, 1), (70_000, 1), (80_000, 4096), (2 * MIB, 1), (8, 1)] {
            block = pool.reallocate(block.as_ptr().cast(), size, align).unwrap().cast();
            assert!(pool.reallocate(block.as_ptr().cast(), 9 * MIB, 1).is_err());
            assert_eq!((block.read(), block.addr().get() % align), (42, 0));
        }
    }
}

#[test]
fn overwriting_every_chunk_leaves_the_allocator_intact() {
    let (context, pool) = plain(|_| ());
    for _ in 0..3 {
        let blocks: Vec<_> = (0..500).map(|index| pool.block(index * 37 + 1).unwrap()).collect();
        let mut chunks: Vec<_> =
            blocks.iter().map(|block| block.lease().unwrap().region()).collect();
        chunks.dedup();
        let kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        for chunk in chunks {
            // SAFETY: the chunk is mapped, and no reference points into it.
            unsafe {
                ptr::with_exposed_provenance_mut::<u8>(chunk.start()).write_bytes(0xFF, chunk.len())
            };
        }
        assert!(
            kept.iter().all(|block| context.find(block.address()).unwrap().base == block.address())
        );
    }
    context.trim().unwrap();
    assert_eq!(pool.statistics().unwrap().chunks, 0);
}

#[test]
fn eight_rails_are_registered_together_or_not_at_all() {
    let (context, ledgers) = with_ledgers(8);
    ledgers[5].refuse(true);
    let error = context.allocate(1, &Hints::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::System(libc::EIO));
    assert!(ledgers.iter().all(|ledger| ledger.regions() == 0));

    ledgers[5].refuse(false);
    let block = context.allocate(1, &Hints::default()).unwrap().as_ptr();
    let keys = (0..8).map(|rail| {
        context.pin_on(rail, block, 1, Access::empty()).unwrap().lease().unwrap().keys()
    });
    assert_eq!(keys.collect::<Vec<_>>(), context.find(block).unwrap().keys);
    assert!(ledgers.iter().all(|ledger| ledger.regions() == 1));
    assert!(context.pin_on(8, block, 1, Access::empty()).is_err());
    context.close().unwrap();
    assert!(ledgers.iter().all(|ledger| ledger.regions() == 0));

    for count in [0, 33] {
        let devices = (0..count).map(|_| Device::custom(Ledger::default()));
        assert!(Context::with_rails(devices, &Settings::default()).is_err());
    }
}

#[test]
fn a_chunk_stays_mapped_while_its_key_works_and_then_no_context_has_one() {
    // Another test could map something where the chunk was.
    isolated(|| {
        let (context, ledgers) = with_ledgers(1);
        let other = numbering(&settings(Backend::Auto, Monitor::Manual));
        let keys_at =
            |block| [&context, &other].map(|it| it.pin(block, 1, Access::empty()).unwrap().keys());
        let block = context.allocate(1, &Hints::default()).unwrap().as_ptr();
        let (old, lease) = (keys_at(block), context.pin(block, 1, Access::empty()).unwrap());
        let chunk = lease.region();
        context.flush().unwrap();
        context.invalidate(block, 1);
        assert_eq!((context.revoke(block, 1), keys_at(block)), (Err(CacheError::Owned), old));

        free(&context, block).unwrap();
        assert_eq!(context.trim(), Ok(0));
        ledgers[0].refuse(true);
        drop(lease);
        assert!(context.trim().is_err() && is_accessible(chunk));
        ledgers[0].refuse(false);
        assert_eq!((context.trim(), is_accessible(chunk)), (Ok(chunk.len()), false));

        for it in [&context, &other] {
            assert!(it.lookup(block, 1, Access::empty()).unwrap().is_none());
        }
    });
}

#[test]
fn a_leased_block_cannot_be_freed_when_leases_are_checked() {
    let (context, pool) = plain(|it| it.check_leases = true);
    let [block, neighbour] = [(); 2].map(|()| pool.allocate(256).unwrap().as_ptr());
    for _ in 0..3 {
        let lease = context.pin(block.wrapping_add(100), 50, Access::empty()).unwrap();
        assert_eq!(free(&context, block), Err(ErrorKind::Busy));
        let slice = lease.into_owned().unwrap().slice(10..).unwrap();
        assert_eq!(free(&context, block), Err(ErrorKind::Busy));
        drop(slice);
    }
    let _lease = context.pin(neighbour, 256, Access::empty()).unwrap();
    assert_eq!(free(&context, block), Ok(()));
}

#[test]
fn rust_values_live_only_where_no_peer_writes_and_outlive_the_context() {
    let (context, pool) = plain(|it| it.check_leases = true);
    for rights in ["access=remote_write", "access=atomic+remote_read"] {
        let exposed = context.pool(&hints(rights)).unwrap();
        assert!(
            exposed.buffer(1).is_err() && exposed.allocator().is_err() && exposed.block(1).is_ok()
        );
    }
    pool.buffer(300).unwrap().fill(7);
    let buffer = pool.buffer(300).unwrap();
    let address = buffer.as_ptr();
    let bytes = bytes::Bytes::from(buffer);
    let boxed = allocator_api2::boxed::Box::new_in([5_u64; 100], pool.allocator().unwrap());
    assert!(bytes.as_ptr() == address && context.find(boxed.as_ptr().cast()).is_some());

    let slice = pool.block(999).unwrap().into_lease().unwrap().slice(1..).unwrap();
    let address = slice.address();
    assert!(context.find(address).is_some());
    drop(slice);
    assert!(context.find(address).is_none());
    drop((context, pool));
    assert_eq!((&bytes[..], boxed[99]), (&[0; 300][..], 5));
}

#[test]
fn wrong_hints_and_allocators_are_named_with_the_right_ones() {
    let complaint = |text: &str| text.parse::<Hints>().unwrap_err().to_string();
    assert!(complaint("colour=red").contains("pool, access, alignment, page_size"));
    for wrong in ["alignment=3", "page_size=big", "access=all", "require", "numa_node=-1", "pool="]
    {
        assert!(complaint(wrong).contains("give"), "{wrong}");
    }
    let (context, _) = plain(|it| it.allocator = "slab".into());
    assert!(context.statistics().unwrap().fallbacks[0].contains("bucket, tlsf"));
    context.pool(&hints("pool=a,access=remote_read")).unwrap();
    assert!(context.pool(&hints("pool=a")).unwrap().access().contains(Access::REMOTE_READ));
    assert!(context.pool(&hints("pool=a,access=atomic")).is_err());
    let made = (0..99).take_while(|index| context.pool(&hints(&format!("pool={index}"))).is_ok());
    assert_eq!(made.count(), 62);
}

#[test]
fn a_preference_falls_back_and_says_so_and_a_requirement_fails() {
    let (context, _) = plain(|_| ());
    let found =
        |text| context.allocate(1, &hints(text)).map(|it| context.find(it.as_ptr()).unwrap());
    // No processor has pages of 16 MiB beside those of 4 KiB or 64 KiB.
    assert!(found("page_size=16m").unwrap().pages.size().bytes() < 16 * MIB);
    assert_eq!(found("numa_node=999").unwrap().numa_node, None);
    let fallbacks = context.statistics().unwrap().fallbacks;
    assert!(fallbacks[0].contains("instead") && fallbacks[1].contains("999"), "{fallbacks:?}");
    assert!(
        found("page_size=16m,require=on").is_err() && found("numa_node=999,require=1").is_err()
    );
}

#[test]
fn a_pool_is_bound_to_the_node_that_was_asked_for() {
    needs!(Mbind);
    let (context, _) = plain(|_| ());
    let block = context.allocate(1, &hints("numa_node=0")).unwrap();
    assert_eq!(context.find(block.as_ptr()).unwrap().numa_node, Some(0));
}

#[test]
fn leaks_are_listed_at_close_as_far_as_asked() {
    isolated(|| {
        let listed = |show_leaks| {
            stderr_of(|| {
                let (_context, pool) = plain(|it| it.show_leaks = show_leaks);
                (0..3).for_each(|_| _ = pool.allocate(128).unwrap());
                drop(pool.block(128));
            })
        };
        assert_eq!(listed(0), "");
        assert_eq!(listed(-1).matches("128 bytes at 0x").count(), 3);
        assert!(
            listed(1)
                .ends_with("still allocated\npindown: and 2 more blocks, of 256 bytes in all\n")
        );
    });
}

#[test]
fn threads_free_each_others_blocks_and_return_what_they_kept() {
    let (context, pool) = plain(|it| it.pool_max_bytes = Some(16 * MIB));
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..4).map(|_| mpsc::channel()).unzip();
    let (start, pool) = (Barrier::new(4), &pool);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..)
            .zip(receivers)
            .map(|(number, receiver)| {
                let (next, start, context) = (senders[(number + 1) % 4].clone(), &start, &context);
                scope.spawn(move || {
                    start.wait();
                    for step in 0..5000_usize {
                        let mut buffer = pool.buffer(1 + step * 7919 % 9000).unwrap();
                        buffer.fill(step as u8);
                        next.send(buffer).unwrap();
                        let received: pindown::Buffer = receiver.recv().unwrap();
                        assert!(received.iter().all(|&byte| byte == step as u8));
                        if step % 500 == number {
                            context.trim().unwrap();
                        }
                    }
                })
            })
            .collect();
        // Unlike the end of the scope, this waits for their destructors.
        workers.into_iter().for_each(|worker| worker.join().unwrap());
    });
    assert_eq!(pool.statistics().unwrap().blocks, 0);
}

#[test]
fn blocks_that_an_idle_thread_keeps_do_not_exhaust_the_pool() {
    let (_context, pool) = plain(|it| it.pool_max_bytes = Some(4 * MIB));
    let meeting = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(pool.block(64));
            meeting.wait();
            meeting.wait();
        });
        meeting.wait();
        let whole = pool.block(4 * MIB);
        meeting.wait();
        whole.unwrap();
    });
}

#[test]
fn a_forked_child_cannot_use_its_parents_pool() {
    isolated(|| {
        let (context, pool) = plain(|_| ());
        let block = pool.allocate(64).unwrap().as_ptr();
        assert!(in_child(|| {
            assert_eq!(pool.allocate(64).unwrap_err().kind(), ErrorKind::Inherited);
            assert_eq!(free(&context, block), Err(ErrorKind::Inherited));
        }));
        assert_eq!(free(&context, block), Ok(()));
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn heaps_above_4_gib_work() {
    for strategy in STRATEGIES {
        let mut heap = Heap::new(strategy, Anonymous, Anonymous, 0);
        heap.grow(13 << 30, 1).unwrap();
        let blocks = [(4 << 30) + 1, 4 << 30, 1 << 30].map(|size| heap.allocate(size, 16).unwrap());
        assert!(heap.usable_size(blocks[0]).unwrap() > 4 << 30 && blocks[1].get() > 4 << 30);
        heap.audit().unwrap();
        blocks.into_iter().for_each(|block| heap.free(block).unwrap());
        assert_eq!(heap.trim(), 13 << 30);
    }
}

fn receives(context: &Context, hints: &Hints) -> PageKind {
    let block = context.pool(hints).unwrap().block(100_000).unwrap();
    let keys = block.lease().unwrap().keys();
    // SAFETY: the block is the test's own.
    assert!(unsafe { arrives(context, block.address().add(99_999), keys) }.unwrap());
    context.find(block.address()).unwrap().pages
}

fn data_arrives_in_pool_memory_also_after_a_trim(backend: Backend) {
    let context = Context::open(&settings(backend, Monitor::None)).unwrap();
    for _ in 0..2 {
        assert_eq!(receives(&context, &hints("access=remote_write")), PageKind::Ordinary);
        assert_ne!(context.trim().unwrap(), 0);
    }
}

fn the_pool_and_the_cache_relieve_each_other_under_8_mib(backend: Backend) {
    limit_memlock(8 * MIB);
    let context = Context::open(&settings(backend, Monitor::Manual)).unwrap();
    let (pool, foreign) = (context.pool(&Hints::default()).unwrap(), Buffer::new(5 * MIB / page()));
    for _ in 0..3 {
        drop(pindown_tests::patiently(|| foreign.pin(&context)));
        let blocks: Vec<_> =
            (0..50).map(|_| pindown_tests::patiently(|| pool.block(100 << 10))).collect();
        assert!(matches!(foreign.pin(&context), Err(CacheError::NoRoom { .. })));
        drop(blocks);
    }
}

on_real_devices!(
    data_arrives_in_pool_memory_also_after_a_trim,
    the_pool_and_the_cache_relieve_each_other_under_8_mib,
    a_block_whose_pages_were_replaced_gets_keys_that_reach_them,
);

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device and 32 huge pages: tests/run devices"]
fn data_arrives_in_huge_pages_and_a_shortage_is_an_error() {
    isolated(|| {
        let context = Context::open(&settings(Backend::Verbs, Monitor::None)).unwrap();
        let size = pindown::PageSize::MIB_2;
        let huge = |more| hints(&format!("access=remote_write,page_size=2m,{more}"));
        assert_eq!(receives(&context, &huge("require=on")), PageKind::Hugetlb(size));
        assert_eq!(receives(&context, &huge("transparent=on")), PageKind::Transparent(size));
        assert_eq!(receives(&context, &huge("page_size=1g")), PageKind::Hugetlb(size));
        let error = context.allocate(100 * MIB, &huge("require=on,transparent=off")).unwrap_err();
        assert!(error.to_string().contains("hugepages"), "{error}");
    });
}

#[test]
fn closing_says_so_if_the_key_of_a_live_block_stays() {
    let (context, ledgers) = with_ledgers(1);
    context.allocate(1, &Hints::default()).unwrap();
    ledgers[0].refuse(true);
    assert!(matches!(context.close(), Err(CacheError::Deregister { .. })));
}

#[test]
fn memory_is_returned_if_a_key_that_closing_could_not_end_goes_at_the_last_attempt() {
    /// Refuses that many deregistrations.
    struct Reluctant(Ledger, AtomicU64);
    impl Registrar for Reluctant {
        type Key = Keys;

        fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
            self.0.register(pages, access)
        }

        unsafe fn deregister(&self, key: Keys, pages: Span) -> Result<(), DeviceError> {
            self.0.refuse(self.1.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok());
            // SAFETY: the caller's promise.
            unsafe { self.0.deregister(key, pages) }
        }
    }
    isolated(|| {
        let ledger = Ledger::default();
        let device = Device::custom(Reluctant(ledger.clone(), 1.into()));
        let context = Context::with_device(device, &unmonitored(|_| ())).unwrap();
        let block = context.allocate(1, &Hints::default()).unwrap();
        assert!(context.close().is_err());
        assert!(ledger.regions() == 0 && !is_accessible(Span::new(block.addr().get(), 1).unwrap()));
    });
}

fn a_block_whose_pages_were_replaced_gets_keys_that_reach_them(backend: Backend) {
    let context = Context::open(&pindown_tests::settings(backend, Monitor::Auto)).unwrap();
    let pool = context.pool(&"access=remote_write".parse().unwrap()).unwrap();
    let [block, other] = [(); 2].map(|()| pool.allocate_aligned(page(), page()).unwrap().as_ptr());
    let others_keys = context.find(other).unwrap().keys[0];
    // SAFETY: the blocks are the test's own.
    unsafe {
        for _ in 0..3 {
            pindown_tests::Way::Libc.discard(block.addr());
            let lease = context.pin(block, 1, Access::REMOTE_WRITE).unwrap();
            let found = context.find(block).unwrap().keys[0];
            for (address, keys) in [(block, lease.keys()), (block, found), (other, others_keys)] {
                assert!(pindown_tests::arrives(&context, address, keys).unwrap());
            }
        }
        [block, other].into_iter().for_each(|it| pool.free(it).unwrap());
    }
    context.trim().unwrap();
    assert_eq!(context.statistics().unwrap().cache.regions, 0);
}

#[test]
fn of_two_frees_of_a_block_at_one_moment_one_fails() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let context = pindown_tests::numbering(&pindown_tests::under(Monitor::None));
    let pool = context.pool(&Hints::default()).unwrap();
    let [block, arrived, freed] = [(); 3].map(|()| AtomicUsize::new(0));
    let race = |me: usize| {
        for round in 0..20_000 {
            let meet = |step| {
                arrived.fetch_add(1, SeqCst);
                (0..).take_while(|_| arrived.load(SeqCst) < 4 * round + step).for_each(|spins| {
                    if spins > 2000 {
                        std::thread::yield_now()
                    }
                });
            };
            if round % 2 == me {
                block.store(pool.allocate(256).unwrap().addr().get(), SeqCst);
            }
            meet(2);
            (0..round % (59 + me)).for_each(|it| _ = std::hint::black_box(it));
            // SAFETY: nothing uses the block.
            freed.fetch_add(unsafe { pool.free(block.load(SeqCst) as _) }.is_ok().into(), SeqCst);
            meet(4);
        }
    };
    std::thread::scope(|scope| (scope.spawn(|| race(1)), race(0)).1);
    assert_eq!(freed.load(SeqCst), 20_000);
}
