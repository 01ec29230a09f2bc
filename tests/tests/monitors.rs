//! What holds under every monitor. The ways of releasing pages are the cases of `pindown verify`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::{fs, ptr, thread};

use pindown::{
    Access, Context, Device, DeviceError, ErrorKind, Keys, Monitor, Registrar, Request, Settings,
    Span, Switch,
};
use pindown_core::Storage;
use pindown_core::cache::{Cache, Config, Environment, Host, Reader};
use pindown_hal::{FutexLock, Process, Tracker, host};
use pindown_tests::{
    Buffer, Numbering, Way, entries, forbid, forbid_mapping_queries, is_cached, is_monitored,
    isolated, key, mapping_count, needs, numbering, page, status_bytes, system_calls_of, under,
    under_monitors, until,
};

const WRITE: Access = Access::REMOTE_WRITE;

under_monitors!(layered Layered, userfaultfd Userfaultfd, hooks Hooks, both Both: [
    two_contexts_both_hit_and_both_stay_right,
    a_thousand_opens_leak_no_descriptor_or_thread,
    many_regions_in_one_mapping_all_stay_cached,
    a_mapping_can_grow_after_its_middle_was_pinned,
    unsafe_kinds_of_mapping_are_registered_per_use_unless_vouched_for,
    shared_mappings_can_be_vouched_for,
    unmaps_that_nobody_reads_use_bounded_memory_and_lose_nothing,
    memory_can_be_freed_in_a_registrar_and_in_the_allocator,
    memory_can_be_freed_under_the_caches_lock,
    many_small_mappings_never_reach_the_kernels_limit,
    a_miss_does_not_read_the_list_of_mappings,
    releases_of_other_memory_leave_the_cache_alone,
]);

fn two_contexts_both_hit_and_both_stay_right(monitor: Monitor) {
    let (contexts, buffer) = ([(); 2].map(|()| numbering(&under(monitor))), Buffer::new(2));
    let keys = || contexts.each_ref().map(|context| buffer.pin(context).unwrap().keys().lkey);
    assert_eq!([keys(), keys()], [[0, 0]; 2]);
    buffer.replace();
    assert_eq!(keys(), [1, 1]);
    let [first, second] = contexts;
    drop(first);
    assert!(is_monitored(&second, &buffer));
    assert_eq!(second.statistics().unwrap().monitor, monitor);
}

fn a_thousand_opens_leak_no_descriptor_or_thread(monitor: Monitor) {
    let buffer = Buffer::new(1);
    let (descriptors, threads) = (entries("/proc/self/fd"), entries("/proc/self/task"));
    for _ in 0..1000 {
        assert!(is_monitored(&numbering(&under(monitor)), &buffer));
    }
    assert_eq!(entries("/proc/self/fd"), descriptors);
    // A joined thread stays listed for a moment.
    assert!((0..1000).any(|round| (host::pause(round), entries("/proc/self/task")).1 == threads));
}

fn many_regions_in_one_mapping_all_stay_cached(monitor: Monitor) {
    let (context, buffer) = (numbering(&under(monitor)), Buffer::new(200_000));
    for _ in 0..2 {
        (0..100_000).for_each(|index| drop(context.pin(buffer.at(2 * index), 1, WRITE).unwrap()));
    }
    let statistics = context.statistics().unwrap().cache;
    assert_eq!((statistics.regions, statistics.hits), (100_000, 100_000));
    assert!(mapping_count() < 200);
}

fn a_mapping_can_grow_after_its_middle_was_pinned(monitor: Monitor) {
    let (context, buffer) = (numbering(&under(monitor)), Buffer::new(8));
    assert!(is_cached(&context, buffer.at(3).addr()));
    // SAFETY: the pages are ours, and the buffer is forgotten.
    let grown = unsafe {
        libc::mremap(buffer.at(0).cast(), 8 * page(), 4096 * page(), libc::MREMAP_MAYMOVE)
    };
    std::mem::forget(buffer);
    assert_ne!(grown, libc::MAP_FAILED);
}

/// A page of a memfd, in which any process that has it can punch a hole unseen.
fn shared_page() -> *mut u8 {
    // SAFETY: a new file, and a new mapping of it.
    unsafe {
        let file = libc::syscall(libc::SYS_memfd_create, c"test".as_ptr(), 0) as i32;
        libc::ftruncate(file, page() as _);
        libc::mmap(ptr::null_mut(), page(), 3, libc::MAP_SHARED, file, 0).cast()
    }
}

fn unsafe_kinds_of_mapping_are_registered_per_use_unless_vouched_for(monitor: Monitor) {
    let (settings, shared) = (under(monitor), shared_page());
    let is_cached = |context: &Context, address: *mut u8| is_cached(context, address.addr());

    let (context, inaccessible) = (numbering(&settings), Buffer::new(1));
    inaccessible.protect(libc::PROT_NONE);
    assert!(!is_cached(&context, inaccessible.at(0)) && !is_cached(&context, shared));
    let misses = context.statistics().unwrap().cache.misses;
    assert_eq!((misses.shared_mapping, misses.inaccessible, misses.total()), (2, 2, 4));
    drop(context.pin_persistent(shared, 1, WRITE).unwrap());
    assert!(is_cached(&context, shared));
}

fn shared_mappings_can_be_vouched_for(monitor: Monitor) {
    let (mut settings, shared, inaccessible) = (under(monitor), shared_page(), Buffer::new(1));
    settings.cache_shared_mappings = true;
    let context = numbering(&settings);
    inaccessible.protect(libc::PROT_NONE);
    assert!(is_cached(&context, shared.addr()) && !is_cached(&context, inaccessible.at(0).addr()));
    // SAFETY: the page is ours.
    assert_eq!(unsafe { libc::madvise(shared.cast(), page(), libc::MADV_REMOVE) }, 0);
    assert!(context.lookup(shared, 1, WRITE).unwrap().is_none());
}

fn unmaps_that_nobody_reads_use_bounded_memory_and_lose_nothing(monitor: Monitor) {
    let context = numbering(&under(monitor));
    let [first, noise, vouched] = [(); 3].map(|()| Buffer::new(1));
    let old = [&first, &noise].map(|buffer| buffer.pin(&context).unwrap().keys());
    let persistent = context.pin_persistent(vouched.at(0), 1, WRITE).unwrap().keys();
    first.replace();
    let before = status_bytes("RssAnon");
    // A watch makes each call dearer, so there are fewer outside the long runs.
    let is_long = pindown_tests::soak_time().as_secs() > 1;
    for _ in 0..if monitor == Monitor::Hooks || is_long { 1_000_000 } else { 50_000 } {
        // SAFETY: the page is ours.
        unsafe { libc::madvise(noise.at(0).cast(), page(), libc::MADV_DONTNEED) };
    }
    assert!(status_bytes("RssAnon") - before < 512 << 10);
    assert_ne!(first.pin(&context).unwrap().keys(), old[0]);
    assert_eq!(vouched.pin(&context).unwrap().keys(), persistent);
    assert_eq!(context.statistics().unwrap().cache.overflows, 0);
}

/// Once set, a context and a watched page that every `dealloc` releases and reports.
static ON_FREE: OnceLock<(Context, Buffer)> = OnceLock::new();

fn release_watched_page() {
    if let Some((context, buffer)) = ON_FREE.get() {
        context.invalidate(buffer.at(0), 1);
        // SAFETY: the page is ours.
        unsafe { libc::madvise(buffer.at(0).cast(), page(), libc::MADV_DONTNEED) };
    }
}

struct Releasing(Numbering);

#[global_allocator]
static ALLOCATOR: Releasing = Releasing(Numbering::new());

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Releasing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        release_watched_page();
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

impl Registrar for Releasing {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        release_watched_page();
        self.0.register(pages, access)
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        release_watched_page();
        Ok(())
    }
}

fn memory_can_be_freed_in_a_registrar_and_in_the_allocator(monitor: Monitor) {
    let context = Context::with_device(Device::custom(&ALLOCATOR), &under(monitor)).unwrap();
    let watched = Buffer::new(1);
    drop(watched.pin(&context).unwrap());
    let (context, _) = ON_FREE.get_or_init(|| (context, watched));
    let work = || {
        let buffer = Buffer::new(1);
        for _ in 0..200 {
            let keys = buffer.pin(context).unwrap().keys();
            buffer.replace();
            assert_ne!(buffer.pin(context).unwrap().keys(), keys);
            drop((numbering(&under(monitor)), context.statistics(), context.collect()));
            let block = context.pool(&Default::default()).unwrap().block(1000).unwrap();
            assert!(context.find(block.address()).is_some());
            drop((block, context.trim()));
        }
    };
    thread::scope(|scope| [scope.spawn(work), scope.spawn(work)].len());
}

/// The cache calls `barrier` with its lock held.
struct ReleasingHost(OnceLock<Buffer>);

// SAFETY: the test has one thread that uses the cache.
unsafe impl Host for ReleasingHost {
    fn barrier(&self) -> bool {
        // SAFETY: the page is ours.
        self.0.get().inspect(|buffer| unsafe { Way::Libc.discard(buffer.at(0).addr()) });
        true
    }
}

fn memory_can_be_freed_under_the_caches_lock(monitor: Monitor) {
    static HOST: ReleasingHost = ReleasingHost(OnceLock::new());
    let (config, mut environment) =
        (Config::new(host::page_size(), 4, usize::MAX), Environment::BARE);
    (environment.journal, environment.host) = (Process::current().unwrap().journal(), &HOST);
    let storage = Storage::new(Box::leak(Box::new_uninit_slice(config.storage_bytes::<Keys>())));
    let cache: Cache<'_, _, FutexLock> =
        Cache::new(Device::custom(Numbering::new()), config, environment, storage).unwrap();
    let context = numbering(&under(monitor));
    // SAFETY: the cache outlives it.
    let _subscription = unsafe { Tracker::current().unwrap().subscribe(&cache) };
    let (watched, other) = (HOST.0.get_or_init(|| Buffer::new(1)), Buffer::new(1));
    let key = |buffer: &Buffer| {
        // SAFETY: no other thread has that number.
        cache.pin(unsafe { Reader::new(0) }, buffer.at(0).addr(), 1, WRITE).unwrap().key()
    };
    for _ in 0..100 {
        drop(watched.pin(&context).unwrap());
        let old = [watched, &other, &other].map(key)[0];
        // Removing a region that was hit takes the barrier.
        cache.revoke(other.span(0, 1)).unwrap();
        assert_ne!(key(watched), old);
    }
}

/// Unwatched, these would merge into one mapping.
fn many_small_mappings_never_reach_the_kernels_limit(monitor: Monitor) {
    let (contexts, limit) = ([(); 16].map(|()| numbering(&under(monitor))), host::max_map_count());
    let pin_new = |context: &Context| {
        // SAFETY: a new mapping, whose first byte is written.
        let address = unsafe {
            let address = libc::mmap(
                ptr::null_mut(),
                page(),
                3,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                -1,
                0,
            );
            assert_ne!(address, libc::MAP_FAILED);
            address.cast::<u8>().write(1);
            address
        };
        drop(context.pin(address.cast(), 1, WRITE).unwrap());
    };
    // Neither a context nor a thread sees enough of them to notice alone.
    for context in contexts.iter().cycle().take((limit.min(100_000) + 1000) / 40) {
        std::thread::scope(|scope| drop(scope.spawn(|| (0..40).for_each(|_| pin_new(context)))));
    }
    assert!(mapping_count() < limit / 4 * 3);
    assert!(contexts[0].statistics().unwrap().cache.regions > 100, "too little was cached");
}

fn a_miss_does_not_read_the_list_of_mappings(monitor: Monitor) {
    let bytes_read = || {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    forbid_mapping_queries();
    let older = ptr::from_ref(pindown_tests::shared_counter()).addr();
    let context = numbering(&under(monitor));
    let block = std::hint::black_box(vec![1_u8; 20_000]);
    let buffers = [Way::Libc.map(3), Way::Unseen.map(3), block.as_ptr().addr(), older];
    let before = bytes_read();
    let are_cached = buffers.map(|address| is_cached(&context, address));
    assert!(bytes_read() - before < 200);
    assert!(are_cached[0] && are_cached[2] && !are_cached[3]);
    assert_eq!(context.statistics().unwrap().cache.misses.shared_mapping, 2);
}

fn releases_of_other_memory_leave_the_cache_alone(monitor: Monitor) {
    let (context, buffer) = (numbering(&under(monitor)), Buffer::new(2));
    let first = key(&context, buffer.at(0).addr());
    for round in 0..5000 {
        let (way, other) = ([Way::Libc, Way::Syscall][round % 2], Way::Libc.map(1));
        // SAFETY: the pages are ours.
        unsafe {
            way.unmap(other, 1);
            way.discard(buffer.at(1).addr());
            Way::Unseen.discard(buffer.at(1).addr());
        }
    }
    // SAFETY: a new segment, below the buffer like every new mapping, which is not used.
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, page(), 0o600);
        let segment = libc::shmat(id, ptr::null(), 0);
        assert_eq!(
            (libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()), libc::shmdt(segment)),
            (0, 0)
        );
    }
    assert_eq!(key(&context, buffer.at(0).addr()), first);
}

#[test]
fn under_userfaultfd_only_foreign_memory_pays_a_system_call_and_a_batch_pays_once() {
    needs!(Userfaultfd, SeccompListener);
    isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Userfaultfd)), Buffer::new(6));
        let block =
            context.pool(&"access=remote_write".parse().unwrap()).unwrap().block(1).unwrap();
        let (pooled, persistent) = (block.address().addr(), buffer.at(5).addr());
        drop(context.pin_persistent(buffer.at(5), 1, WRITE).unwrap());
        let foreign = [0, 2, 4].map(|index| buffer.at(index).addr());

        let singly = |addresses: &[usize]| {
            system_calls_of(|| {
                addresses.iter().for_each(|&it| drop(context.pin(it as _, 1, WRITE).unwrap()));
            })
        };
        let as_batch = |addresses: &[usize]| {
            let requests: Vec<_> = addresses.iter().map(|&it| Request::new(it, 1, WRITE)).collect();
            system_calls_of(|| drop(context.pin_batch(&requests).unwrap()))
        };
        assert_eq!(singly(&foreign), [libc::SYS_ioctl; 3]);
        assert_eq!(as_batch(&foreign), [libc::SYS_ioctl]);
        assert_eq!((singly(&[pooled]), as_batch(&[pooled])), (vec![], vec![]));
        assert_eq!(singly(&[persistent]), [libc::SYS_ioctl]);
    });
}

#[test]
fn under_userfaultfd_foreign_memory_is_registered_afresh_if_the_check_fails() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Userfaultfd)), Buffer::new(4));
        let requests = [0, 2].map(|index| Request::new(buffer.at(index).addr(), 1, WRITE));
        let keys = || {
            context
                .pin_batch(&requests)
                .unwrap()
                .iter()
                .map(|lease| lease.keys().lkey)
                .collect::<Vec<_>>()
        };
        assert_eq!([keys(), keys()], [[0, 1]; 2]);
        drop(context.pin_persistent(buffer.at(3), 1, WRITE).unwrap());

        // Without the call, the monitor cannot vouch for a hit.
        forbid(libc::SYS_ioctl, libc::EPERM);
        assert_eq!(context.pin(buffer.at(3), 1, WRITE).unwrap().keys().lkey, 2);
        assert_eq!(keys(), [3, 4]);
        assert_eq!(context.statistics().unwrap().cache.misses.unwatchable, 2);
        std::mem::forget(context);
    });
}

#[test]
fn without_userfaultfd_code_that_cannot_be_hooked_ends_caching_and_is_named() {
    isolated(|| {
        pindown_hal::RawCode::load().unwrap();
        forbid(libc::SYS_userfaultfd, libc::EPERM);
        let mut settings = under(Monitor::Auto);
        let context = numbering(&settings);
        assert!(!is_monitored(&context, &Buffer::new(1)));
        let statistics = context.statistics().unwrap();
        assert_eq!(
            (statistics.monitor, statistics.leave_pinned, statistics.cache.misses.no_monitor),
            (Monitor::None, false, 2)
        );
        assert!(["userfaultfd", "raw-code"].iter().all(|it| statistics.fallbacks[0].contains(it)));

        let open =
            |settings: &Settings| Context::with_device(Device::custom(Numbering::new()), settings);
        assert_eq!(open(&under(Monitor::Both)).unwrap_err().kind(), ErrorKind::System(libc::EPERM));
        settings.leave_pinned = Switch::On;
        settings.disable_sbrk = Switch::On;
        assert!(open(&settings).unwrap_err().to_string().contains("needs a working monitor"));
        settings.monitor = Monitor::Hooks;
        assert_eq!(open(&settings).unwrap().statistics().unwrap().monitor, Monitor::Hooks);
    });
}

#[test]
fn disable_sbrk_keeps_freed_blocks_cached() {
    needs!(Userfaultfd);
    pindown_tests::isolated_with(&[("MALLOC_ARENA_MAX", "1")], || {
        let mut settings = under(Monitor::Auto);
        (settings.use_mem_hooks, settings.disable_sbrk) = (Switch::On, Switch::On);
        let context = numbering(&settings);
        let keys = || {
            let block = std::hint::black_box(Vec::<u8>::with_capacity(8 << 20));
            context.pin(block.as_ptr().wrapping_add(4 << 20), 1, WRITE).unwrap().keys()
        };
        assert_eq!(context.statistics().unwrap().monitor, Monitor::Both);
        assert_eq!(keys(), keys());
    });
}

#[test]
fn under_userfaultfd_a_reader_that_finds_its_descriptor_closed_leaves_no_stale_key() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Userfaultfd)), Buffer::new(1));
        assert!(is_monitored(&context, &buffer));
        let kept = Buffer::new(1);
        let old = kept.pin(&context).unwrap().keys();
        let is_ours = |number: &i32| {
            let link = fs::read_link(format!("/proc/self/fd/{number}"));
            link.is_ok_and(|it| it.to_string_lossy().contains("userfaultfd"))
        };
        // This file answers an unknown request as a quiet monitor does.
        let (other, number) =
            (fs::File::open("/dev/urandom").unwrap(), (0..1024).find(is_ours).unwrap());
        let threads = entries("/proc/self/task");
        // SAFETY: the monitor has to cope with losing it.
        unsafe { libc::close(number) };
        buffer.replace();
        until(|| entries("/proc/self/task") < threads);
        // SAFETY: nothing owns that number now.
        unsafe { libc::dup2(other.as_raw_fd(), number) };
        assert_ne!(kept.pin(&context).unwrap().keys(), old);

        let mut settings = under(Monitor::Auto);
        settings.use_mem_hooks = Switch::Off;
        let later = numbering(&settings).statistics().unwrap();
        assert!(later.monitor == Monitor::None && later.fallbacks[0].contains("has failed"));
        drop(context);
        assert!(is_monitored(&numbering(&under(Monitor::Userfaultfd)), &kept));
    });
}
