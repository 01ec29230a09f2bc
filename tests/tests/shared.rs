//! The shared pool, with real processes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use pindown::{Access, Backend, Context, ErrorKind, Monitor, Owner, Settings, SharedPool};
use pindown_tests::{
    Child, Random, arrives, isolated, on_real_devices, own_job, settings, shared_counter, until,
};

const MIB: usize = 1 << 20;
const MAILBOXES: usize = 256;

/// `count` words at `offset`. Every process uses these blocks only through atomics.
fn words(pool: &SharedPool, offset: u64, count: usize) -> &[AtomicU64] {
    // SAFETY: as above, and the pool has checked the range.
    unsafe {
        std::slice::from_raw_parts(pool.address(offset, 8 * count).unwrap().cast().as_ptr(), count)
    }
}

/// A block whose every line starts with its offset and its length.
fn stamped(pool: &SharedPool, offset: u64, lines: usize) -> u64 {
    words(pool, offset, 8 * lines)
        .iter()
        .step_by(8)
        .for_each(|word| word.store(offset << 16 | lines as u64, SeqCst));
    offset
}

fn check_stamp(pool: &SharedPool, offset: u64) {
    let stamp = words(pool, offset, 1)[0].load(SeqCst);
    assert_eq!(stamp >> 16, offset);
    assert!(
        words(pool, offset, 8 * (stamp as u16 as usize))
            .iter()
            .step_by(8)
            .all(|word| word.load(SeqCst) == stamp)
    );
}

/// Takes over the block that a mailbox held, unless it was freed when its sender died, and frees it.
fn receive(pool: &SharedPool, message: u64) {
    let (offset, sender) = (message >> 32, Owner::from_bits(message as u32));
    match pool.transfer(offset, sender, pool.owner()) {
        Ok(()) => {
            check_stamp(pool, offset);
            assert_eq!(words(pool, offset, 2)[1].swap(0, SeqCst), message, "it was held twice");
            pool.free(offset).unwrap();
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::NotFound),
    }
}

/// Swaps new blocks into the mailboxes, and receives what comes out.
fn work(settings: &Settings, seed: u64, steps: &AtomicU64) {
    let (pool, mut random) = (SharedPool::open("pool", settings).unwrap(), Random(seed));
    let mailboxes = words(&pool, pool.root("mailboxes").unwrap().unwrap(), MAILBOXES);
    loop {
        let lines = 1 + random.below([2, 40, 1100][seed as usize % 3]);
        let mut new = pool.allocate_aligned(64 * lines, [64, 128][random.below(2)]).unwrap();
        if random.below(4) == 0 {
            // SAFETY: no other process knows the block yet.
            new = unsafe { pool.reallocate(new, 64 * (lines + random.below(9)), 1) }.unwrap();
        }
        let message = stamped(&pool, new, lines.min(16)) << 32 | u64::from(pool.owner().to_bits());
        words(&pool, new, 2)[1].store(message, SeqCst);
        match mailboxes[random.below(MAILBOXES)].swap(message, SeqCst) {
            0 => {}
            old => receive(&pool, old),
        }
        if seed.is_multiple_of(16) && random.below(100) == 0 {
            pool.free_abandoned(None).unwrap();
        }
        steps.fetch_add(1, SeqCst);
    }
}

fn survive_kills(allocator: &str, kills: usize) {
    let mut settings = own_job(48 * MIB);
    (settings.allocator, settings.free_abandoned) = (allocator.into(), true);
    let pool = SharedPool::open("pool", &settings).unwrap();
    let mailboxes = pool.publish_root("mailboxes", pool.allocate(8 * MAILBOXES).unwrap()).unwrap();
    let kept: Vec<_> =
        (1..200).map(|lines| stamped(&pool, pool.allocate(64 * lines).unwrap(), lines)).collect();

    let (steps, mut random) = (shared_counter(), Random(1));
    let start = |seed| Child::fork(|| work(&settings, seed, steps));
    let mut workers: Vec<_> = (0..3).map(start).collect();
    for seed in 3..3 + kills as u64 {
        thread::sleep(Duration::from_micros(random.below(3000) as u64));
        // Some die soon after another, while they attach or repair.
        let victim = std::mem::replace(&mut workers[random.below(3)], start(seed));
        victim.kill();
        if seed % 8 == 0 {
            let before = steps.load(SeqCst);
            until(|| steps.load(SeqCst) > before + 100);
        }
    }
    workers.into_iter().for_each(Child::kill);

    pool.free_abandoned(None).unwrap();
    for offset in kept {
        check_stamp(&pool, offset);
        pool.free(offset).unwrap();
    }
    assert_eq!(pool.remove_root("mailboxes"), Ok(Some(mailboxes)));
    pool.free(mailboxes).unwrap();
    pool.audit().unwrap();
    let capacity = pool.statistics().unwrap().capacity;
    assert_eq!(pool.blocks(), Ok(Vec::new()));
    pool.allocate(if allocator == "buddy" { 1 << capacity.ilog2() } else { capacity }).unwrap();
}

#[test]
fn survivors_of_kill_9_keep_their_blocks_and_get_the_rest_back() {
    let kills = std::env::var("TEST_KILLS").map_or(60, |text| text.parse().unwrap());
    isolated(|| {
        ["bucket", "tlsf", "buddy"]
            .into_iter()
            .for_each(|allocator| survive_kills(allocator, kills))
    });
}

/// Has a process allocate a MiB, and kills it. Returns the block's offset.
fn abandon(settings: &Settings) -> u64 {
    let offset = shared_counter();
    let child = Child::fork(|| {
        let pool = SharedPool::open("pool", settings).unwrap();
        offset.store(pool.allocate(MIB).unwrap(), SeqCst);
        loop {
            thread::park();
        }
    });
    until(|| offset.load(SeqCst) != 0);
    child.kill();
    offset.load(SeqCst)
}

#[test]
fn by_default_the_blocks_of_the_dead_stay_until_a_survivor_takes_or_frees_them() {
    isolated(|| {
        let settings = own_job(4 * MIB);
        let pool = SharedPool::open("pool", &settings).unwrap();
        let [taken, freed, last] = [(); 3].map(|()| abandon(&settings));
        let error = pool.allocate(MIB).unwrap_err().to_string();
        assert!(error.contains("hold 3 MiB") && error.contains("free_abandoned"), "{error}");
        let blocks = pool.blocks().unwrap();
        assert!(blocks.len() == 3 && blocks.iter().all(|it| it.is_abandoned && it.size == MIB));

        let [first, second] = [taken, freed].map(|it| pool.owner_of(it).unwrap());
        let refused = pool.transfer(taken, second, pool.owner()).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::NotFound);
        pool.transfer(taken, first, pool.owner()).unwrap();
        assert!(pool.free_abandoned(Some(pool.owner())).is_err());
        assert_eq!(pool.free_abandoned(Some(second)), Ok(MIB));
        pool.publish_root("last", last).unwrap();
        assert_eq!(pool.free_abandoned(None), Ok(0));
        let owners = [taken, last].map(|it| pool.owner_of(it).unwrap());
        assert_eq!(owners, [pool.owner(), Owner::POOL]);
    });
}

#[test]
fn a_pool_may_be_made_to_free_the_blocks_of_the_dead_when_it_is_full() {
    isolated(|| {
        let mut settings = own_job(4 * MIB);
        settings.free_abandoned = true;
        let pool = SharedPool::open("pool", &settings).unwrap();
        let kept = stamped(&pool, pool.allocate(MIB).unwrap(), 100);
        // It is a property of the pool.
        settings.free_abandoned = false;
        assert!((0..20).all(|_| abandon(&settings) != kept));
        check_stamp(&pool, kept);

        // A block that is being moved is not freed to make room for itself.
        pool.free_abandoned(None).unwrap();
        let last = [(); 2].map(|()| abandon(&settings)).into_iter().min().unwrap();
        // SAFETY: its owner is dead.
        let moved =
            unsafe { pool.reallocate(stamped(&pool, last, 100), MIB + MIB / 8, 1) }.unwrap();
        assert_eq!(
            (words(&pool, moved, 1)[0].load(SeqCst) >> 16, pool.owner_of(moved)),
            (last, Ok(pool.owner()))
        );
    });
}

#[test]
fn a_stopped_process_is_never_repaired() {
    isolated(|| {
        let mut settings = own_job(32 * MIB);
        // So that this file's tests fit a container's /dev/shm together.
        settings.shm_backend = pindown::ShmBackend::Sysv;
        let pool = SharedPool::open("pool", &settings).unwrap();
        pool.publish_root("mailboxes", pool.allocate(8 * MAILBOXES).unwrap()).unwrap();
        let steps = shared_counter();
        let worker = Child::fork(|| work(&settings, 2, steps));
        settings.timeout = Duration::from_millis(5);
        let impatient = SharedPool::open("pool", &settings).unwrap();
        let mut times_locked = 0;
        until(|| {
            let before = steps.load(SeqCst);
            until(|| steps.load(SeqCst) > before + 10);
            worker.signal(libc::SIGSTOP);
            times_locked +=
                impatient.root("x").is_err_and(|it| it.kind() == ErrorKind::TimedOut) as u32;
            worker.signal(libc::SIGCONT);
            times_locked == 10
        });
        worker.kill();
        pool.audit().unwrap();
    });
}

#[test]
fn three_hundred_processes_share_a_pool_and_the_limit_is_an_error() {
    isolated(|| {
        let (settings, stage) = (own_job(16 * MIB), shared_counter());
        let pool = SharedPool::open("pool", &settings).unwrap();
        let member = || {
            let pool = SharedPool::open("pool", &settings).unwrap();
            let offset = stamped(&pool, pool.allocate(640).unwrap(), 10);
            stage.fetch_add(1, SeqCst);
            while stage.load(SeqCst) <= 300 {
                thread::sleep(Duration::from_millis(50));
            }
            check_stamp(&pool, offset);
        };
        let members: Vec<_> = (0..300).map(|_| Child::fork(member)).collect();
        until(|| stage.load(SeqCst) == 300);
        let mut handles = Vec::new();
        let error = loop {
            match SharedPool::attach(pool.descriptor(), &settings) {
                Ok(handle) => handles.push(handle),
                Err(error) => break error,
            }
        };
        assert!(handles.len() == 1024 - 301 && error.to_string().contains("1024"), "{error}");
        stage.store(301, SeqCst);
        assert!(members.into_iter().all(Child::succeeds));
        assert_eq!(pool.statistics().unwrap().blocks, 300);
    });
}

#[test]
fn bad_offsets_and_sizes_are_errors() {
    let pool = SharedPool::open("pool", &own_job(MIB)).unwrap();
    let (block, freed) = (pool.allocate(0).unwrap(), pool.allocate(1).unwrap());
    assert_eq!([pool.free(freed), pool.free(0)], [Ok(()), Ok(())]);
    for wrong in [freed, block + 1, 64, MIB as u64, block + (1 << 38), u64::MAX] {
        assert_eq!(pool.free(wrong).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert!(
        pool.address(0, 1).is_err()
            && pool.address(block, usize::MAX).is_err()
            && pool.offset_of(&0).is_err()
    );
    assert!(
        [(usize::MAX, 1), (1, 3), (1, MIB)]
            .iter()
            .all(|&(size, align)| pool.allocate_aligned(size, align).is_err())
    );
    assert_eq!(
        pool.address(pool.allocate_aligned(1, MIB / 128).unwrap(), 1).unwrap().addr().get()
            % (MIB / 128),
        0
    );
    assert_eq!(pool.statistics().unwrap().blocks, 2);
}

fn blocks_of_a_registered_pool_receive_data_and_its_metadata_cannot(backend: Backend) {
    let context = Context::open(&settings(backend, Monitor::None)).unwrap();
    let pool = SharedPool::open("pool", &own_job(MIB)).unwrap();
    let keys = pool.register(&context, Access::REMOTE_WRITE).unwrap()[0];
    let block = pool.address(pool.allocate(100).unwrap(), 100).unwrap().as_ptr();
    let lease = context.pin(block, 100, Access::REMOTE_WRITE).unwrap();
    assert_eq!((lease.keys(), lease.region().len()), (keys, pool.statistics().unwrap().capacity));
    let last_of_metadata = block.with_addr(lease.region().start() - 1);
    // SAFETY: the block is the test's own, and the device refuses the other write.
    let [inside, outside] =
        [block, last_of_metadata].map(|address| unsafe { arrives(&context, address, keys) });
    assert!(inside.unwrap() && outside.is_err());
    drop((lease, pool));
    assert_eq!(context.statistics().unwrap().cache.regions, 0);
}

on_real_devices!(blocks_of_a_registered_pool_receive_data_and_its_metadata_cannot);

#[test]
fn the_last_handle_leaves_the_pool_though_a_thread_that_used_it_is_exiting() {
    isolated(|| {
        let settings = own_job(MIB);
        for _ in 0..200 {
            let pool = SharedPool::create("brief", &settings).unwrap();
            // A scope does not wait for its threads' destructors.
            let work =
                || (1..80).for_each(|lines| pool.free(pool.allocate(64 * lines).unwrap()).unwrap());
            thread::scope(|scope| _ = scope.spawn(work));
        }
        let reserved = SharedPool::open("pindown-exchange", &settings);
        assert_eq!(reserved.unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}
