//! A job that fits without a cache fits with one, and is refused nothing that it would get without.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use pindown::{
    Access, Backend, CacheError, Context, Device, DeviceError, Hints, Keys, Monitor, Registrar,
    Settings, Span,
};
use pindown_hal::{MemoryLimits, Pages, host};
use pindown_tests::{
    Buffer, Numbering, in_child, isolated, isolated_with, key, limit_memlock, needs, numbering,
    on_real_devices, page, patiently, settings, status_bytes, until,
};

const MIB: usize = 1 << 20;

#[derive(Default)]
struct State {
    numbering: Numbering,
    regions: AtomicUsize,
    /// With this many regions, it answers `refusal`, unless that is 0.
    room: usize,
    refusal: AtomicI32,
    is_thread_bound: bool,
    callers: Mutex<Vec<ThreadId>>,
}

struct Card(Arc<State>);

impl Registrar for Card {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        match self.0.refusal.load(SeqCst) {
            code if code == 0 || self.0.regions.load(SeqCst) < self.0.room => {}
            libc::EFAULT => return Err(DeviceError::BadAddress),
            code => return Err(DeviceError::Other(code)),
        }
        self.0.regions.fetch_add(1, SeqCst);
        self.0.numbering.register(pages, access)
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        self.0.callers.lock().unwrap().push(thread::current().id());
        self.0.regions.fetch_sub(1, SeqCst);
        Ok(())
    }

    fn is_thread_bound(&self) -> bool {
        self.0.is_thread_bound
    }
}

fn open(state: State) -> (Context, Arc<State>) {
    let (state, mut settings) = (Arc::new(state), Settings::default());
    settings.max_bytes = Some(usize::MAX);
    (Context::with_device(Device::custom(Card(Arc::clone(&state))), &settings).unwrap(), state)
}

fn pin_all(context: &Context, pages: &Pages) -> Result<u64, CacheError> {
    let lease = context.pin(pages.start().as_ptr(), pages.span().len(), Access::REMOTE_READ)?;
    Ok(lease.keys().rkey)
}

/// Memory that is never touched, and so may be more than there is.
fn untouched(bytes: usize) -> Pages {
    Pages::new(bytes / page() * page()).unwrap()
}

fn memory() -> usize {
    MemoryLimits::current().lowest().unwrap_or_else(host::physical_bytes)
}

/// Ends the calling test unless it may pin without limit.
macro_rules! needs_no_memlock_limit {
    () => {
        if host::memlock_limit().is_some() {
            return pindown_tests::needs::report_not_run("no memlock limit");
        }
    };
}

#[test]
fn freed_memory_is_deregistered_without_another_call() {
    let (context, card) = open(State::default());
    for pages in [1, 64 * MIB / page()] {
        drop(Buffer::new(pages).pin(&context).unwrap());
        until(|| card.regions.load(SeqCst) == 0);
    }
}

#[test]
fn a_thread_bound_registrar_hears_of_freed_memory_at_the_next_hit() {
    let ((context, card), kept) =
        (open(State { is_thread_bound: true, ..State::default() }), Buffer::new(1));
    // Another context's collector must leave it alone.
    let _other = open(State::default());
    until(|| pindown_tests::is_cached(&context, kept.at(0).addr()));
    drop(Buffer::new(64 * MIB / page()).pin(&context).unwrap());
    thread::sleep(Duration::from_millis(300));
    assert_eq!(context.statistics().unwrap().cache.regions, 2);
    drop(kept.pin(&context).unwrap());
    assert_eq!(card.regions.load(SeqCst), 1);
    assert!(card.callers.lock().unwrap().iter().all(|&it| it == thread::current().id()));
}

#[test]
fn without_a_collector_only_what_could_be_filled_again_stays_cached() {
    needs_no_memlock_limit!();
    let (mut settings, large) = (Settings::default(), untouched(memory() / 16 * 11));
    for has_collector in [true, false] {
        settings.collector = has_collector;
        let context = numbering(&settings);
        until(|| pindown_tests::is_cached(&context, Buffer::new(1).at(0).addr()));
        assert_eq!(pin_all(&context, &large) == pin_all(&context, &large), has_collector);
    }
}

fn private_bytes() -> usize {
    let text = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix("Private_Dirty:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

on_real_devices!(a_fork_copies_neither_idle_regions_nor_a_pools_free_parts);

fn a_fork_copies_neither_idle_regions_nor_a_pools_free_parts(backend: Backend) {
    let context = Context::open(&settings(backend, Monitor::Auto)).unwrap();
    let (buffer, pool) =
        (Buffer::new(3 * MIB / page()), patiently(|| context.pool(&"reserve=3m".parse()?)));
    let mut block = pool.buffer(100).unwrap();
    block.fill(7);
    // SAFETY: the pages are the test's own.
    unsafe { buffer.at(0).write_bytes(5, 3 * MIB) };
    patiently(|| buffer.pin(&context).map(drop));
    assert!(in_child(|| {
        let copied = private_bytes();
        // SAFETY: as above.
        let byte = unsafe { buffer.at(9).read() };
        assert!(copied < 2 * MIB && (block[99], byte) == (7, 5), "{copied}");
    }));
    // What was free at that fork is there for the next.
    let mut later = pool.buffer(2 * MIB).unwrap();
    later.fill(9);
    assert!(in_child(|| assert_eq!(later[2 * MIB - 1], 9)));
}

#[test]
fn locking_all_present_memory_leaves_out_the_tables() {
    needs_no_memlock_limit!();
    isolated(|| {
        let (_context, own) = (numbering(&Settings::default()), untouched(32 * MIB));
        let others = status_bytes("VmSize") - status_bytes("VmRSS");
        for flags in [libc::MCL_CURRENT, libc::MCL_CURRENT | libc::MCL_FUTURE] {
            // SAFETY: it changes only an attribute of this process.
            assert_eq!(unsafe { libc::mlockall(flags) }, 0);
            assert!(host::is_private_page(own.span().end() - 1));
            assert!(status_bytes("VmRSS") < 80 * MIB && others > 160 * MIB);
        }
        assert!(host::is_private_page(pindown_tests::Way::Libc.map(1)));
    });
}

#[test]
fn a_page_counts_once_against_memory_however_many_rails_pin_it() {
    needs_no_memlock_limit!();
    let rails = (0..8).map(|_| Device::custom(Numbering::new()));
    let context = Context::with_rails(rails, &Settings::default()).unwrap();
    until(|| pindown_tests::is_cached(&context, Buffer::new(1).at(0).addr()));
    let pin = |rail, pages: &Pages| {
        drop(
            context
                .pin_on(rail, pages.start().as_ptr(), pages.span().len(), Access::REMOTE_READ)
                .unwrap(),
        )
    };
    let held = || context.statistics().unwrap().rails.iter().map(|it| it.bytes).sum::<usize>();
    let one = untouched(memory() / 2);
    (0..8).for_each(|rail| pin(rail, &one));
    assert!(held() >= 8 * one.span().len());
    context.flush().unwrap();
    let several = [(); 8].map(|()| untouched(memory() / 4));
    several.iter().enumerate().for_each(|(rail, pages)| pin(rail, pages));
    assert!(held() <= memory(), "{}", held());
}

#[test]
fn the_ranks_of_a_node_share_its_memory_but_may_use_more() {
    needs_no_memlock_limit!();
    isolated_with(&[("OMPI_COMM_WORLD_LOCAL_SIZE", "8")], || {
        let (context, share) = (numbering(&Settings::default()), memory() / 4 * 3 / 8);
        let buffers = [(); 6].map(|()| untouched(share / 3));
        buffers.iter().for_each(|it| _ = pin_all(&context, it).unwrap());
        let statistics = context.statistics().unwrap().cache;
        assert!(statistics.max_bytes == share && statistics.peak_bytes <= share);
        pin_all(&context, &untouched(memory() / 2)).unwrap();
    });
}

#[test]
fn a_card_that_is_full_without_saying_so_gets_evictions_and_a_bad_pointer_none() {
    let (context, card) = open(State { room: 32, ..State::default() });
    let (buffer, wrong) = (Buffer::new(400), Buffer::new(1));
    let mut addresses = (0..).map(|index| buffer.at(2 * index).addr());
    for code in [libc::EIO, libc::EAGAIN, libc::EFAULT] {
        card.refusal.store(code, SeqCst);
        addresses.by_ref().take(60).for_each(|address| _ = key(&context, address));
        for rights in [libc::PROT_NONE, libc::PROT_READ] {
            wrong.protect(rights);
            assert!(wrong.pin(&context).is_err());
        }
        assert!(context.pin(pindown_tests::hole().start() as _, 1, Access::empty()).is_err());
        assert_eq!(card.regions.load(SeqCst), 32);
    }
}

#[test]
fn a_card_that_has_failed_costs_few_regions() {
    let ((context, card), buffer) = (open(State::default()), Buffer::new(202));
    until(|| pindown_tests::is_cached(&context, buffer.at(0).addr()));
    (0..100).for_each(|index| _ = key(&context, buffer.at(2 * index).addr()));
    card.refusal.store(libc::EIO, SeqCst);
    let error = context.pin(buffer.at(201), 1, Access::empty()).unwrap_err();
    assert!(matches!(error, CacheError::Register { cause: DeviceError::Other(libc::EIO), .. }));
    assert_eq!(card.regions.load(SeqCst), 93);
}

fn set_memlock(soft: usize, hard: usize) -> bool {
    let limit = libc::rlimit { rlim_cur: soft as _, rlim_max: hard as _ };
    // SAFETY: it changes only an attribute of this process.
    unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) == 0 }
}

#[test]
fn a_soft_memlock_limit_is_raised_once_it_is_in_the_way() {
    needs!(IoUring);
    isolated(|| {
        limit_memlock(8 * MIB);
        assert!(set_memlock(MIB, 8 * MIB));
        let context = Context::open(&settings(Backend::IoUring, Monitor::Auto)).unwrap();
        let is_low = || fs::read_to_string("/proc/self/limits").unwrap().contains(" 1048576 ");
        drop(Buffer::new(1).pin(&context).unwrap());
        assert!(is_low());
        drop(Buffer::new(4 * MIB / page()).pin(&context).unwrap());
        assert!(!is_low());
    });
}

#[test]
fn a_memlock_limit_that_goes_after_the_open_is_noticed() {
    needs_no_memlock_limit!();
    isolated(|| {
        // A process that is root only for the time being is exempt only then.
        // SAFETY: it changes only an attribute of this process.
        let become_user = |user| assert_eq!(unsafe { libc::seteuid(user) }, 0);
        assert!(set_memlock(MIB, MIB));
        become_user(54_321);
        let (context, buffer) = (numbering(&Settings::default()), Buffer::new(4 * MIB / page()));
        let pool = context.pool(&Hints::default()).unwrap();
        assert!(buffer.pin(&context).is_err() && pool.block(4 * MIB).is_err());
        become_user(0);
        assert!(buffer.pin(&context).is_ok() && pool.block(4 * MIB).is_ok());
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn under_fork_protection_no_idle_region_changes_the_programs_memory() {
    isolated_with(&[("RDMAV_FORK_SAFE", "1")], || {
        let context = Context::open(&settings(Backend::Verbs, Monitor::Auto)).unwrap();
        let way = pindown_tests::Way::Libc;
        let [partly, target, reused] = [8, 64, 1].map(|pages| way.map(pages));
        // SAFETY: all the pages are the test's own.
        unsafe {
            key(&context, partly + page());
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            assert_eq!(
                libc::mremap(partly as _, 8 * page(), 64 * page(), flags, target).addr(),
                target
            );
            key(&context, reused);
            way.unmap(reused, 1);
            context.collect().unwrap();
            key(&context, way.map_at(reused, 1));
            context.close().unwrap();
            let read = |address: usize| assert_eq!((address as *const u8).read_volatile(), 0);
            assert!(in_child(|| read(target + page())) && in_child(|| read(reused)));
        }
    });
}

#[test]
#[ignore = "needs huge pages: tests/run devices"]
fn huge_pages_are_cached_until_they_are_replaced() {
    isolated(|| {
        let context = numbering(&settings(Backend::Auto, Monitor::Auto));
        for sharing in [libc::MAP_PRIVATE, libc::MAP_SHARED] {
            let flags = sharing | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB;
            // SAFETY: the mapping is the test's own.
            let map = |at: usize, fixed| unsafe {
                libc::mmap(at as _, 2 * MIB, 3, flags | fixed, -1, 0).addr()
            };
            let address = map(0, 0);
            let old = key(&context, address + MIB);
            assert_eq!(
                (key(&context, address + MIB), map(address, libc::MAP_FIXED)),
                (old, address)
            );
            assert_ne!(key(&context, address + MIB), old);
        }
    });
}
