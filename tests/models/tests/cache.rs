//! The core's cache, one promise at a time.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, OnceLock};
use std::thread;

use pindown_core::cache::{
    Budget, Cache, Config, Environment, Error, Limit, Monitor, Notice, Reader, Request, Unwatched,
    hit,
};
use pindown_core::rails::{Link, Network, Policy, Rails};
use pindown_core::sim::{Device, FaultRates, Faulty, TransferError};
use pindown_core::{
    Access, DeviceError, PageSize, Registrar, Span, SpinLock, Storage, conformance,
};
use pindown_models::rig::{self, OneThread, Scripted, lasting_cache as cache, reader};

const PAGE: usize = 4096;
const BASE: usize = 1 << 24;
const WRITE: Access = Access::REMOTE_WRITE;

fn pages(first: usize, count: usize) -> Span {
    Span::new(BASE + first * PAGE, count * PAGE).unwrap()
}

fn device() -> Device<256, 64> {
    Device::new(BASE, PageSize::KIB_4)
}

fn limits(regions: usize, pages: usize) -> Config {
    Config::new(PageSize::KIB_4, regions, pages * PAGE)
}

fn pin<'c, R: Registrar>(
    cache: &'c Cache<'_, R>,
    span: Span,
) -> Result<pindown_core::cache::Lease<'c, R::Key>, Error> {
    cache.pin(reader(0), span.start(), span.len(), WRITE)
}

fn is_cached<R: Registrar>(cache: &Cache<'_, R>, span: Span) -> bool {
    cache.lookup(reader(0), span.start(), span.len(), WRITE).unwrap().is_some()
}

#[test]
fn the_stand_ins_and_the_spin_lock_conform() {
    let device = device();
    device.unmap(pages(8, 2));
    conformance::registrar(&device, PageSize::KIB_4, pages(0, 4), pages(8, 2)).unwrap();
    let faultless = Faulty::new(&device, 1, FaultRates::default());
    conformance::registrar(&faultless, PageSize::KIB_4, pages(0, 4), pages(8, 2)).unwrap();
    assert_eq!(device.regions(), 0);
    assert!(
        conformance::registrar(&Scripted(|_| Ok(())), PageSize::KIB_4, pages(0, 4), pages(8, 2))
            .is_err()
    );
    conformance::lock::<SpinLock>(|work| {
        thread::scope(|scope| [scope.spawn(work), scope.spawn(work)].len())
    })
    .unwrap();
}

#[test]
fn too_little_storage_is_an_error() {
    let result: Result<Cache<'_, _>, _> = Cache::new(
        device(),
        limits(8, 8),
        Environment::BARE,
        Storage::new(vec![std::mem::MaybeUninit::uninit(); 100].leak()),
    );
    assert!(matches!(result, Err(Error::Storage { given: 100, .. })));
}

#[test]
fn bad_input_leaves_a_full_cache_as_it_was() {
    let device = device();
    device.unmap(pages(9, 1));
    let cache = cache(&device, limits(2, 8));
    drop((pin(&cache, pages(0, 1)), pin(&cache, pages(8, 1))));
    let before = cache.statistics();

    let error = |address, len| cache.pin(reader(0), address, len, WRITE).unwrap_err();
    assert_eq!(error(BASE, 0), Error::Empty);
    assert!(matches!(error(BASE, usize::MAX), Error::Wraps { .. }));
    assert!(matches!(error(usize::MAX - 10, 5), Error::Wraps { .. }));
    assert!(matches!(error(BASE, 9 * PAGE), Error::TooLarge { limit: Limit::Bytes(32_768), .. }));
    assert!(matches!(
        error(BASE + 8 * PAGE, 2 * PAGE),
        Error::Register { cause: DeviceError::BadAddress, .. }
    ));
    assert_eq!(cache.statistics(), before);
    assert!(is_cached(&cache, pages(0, 1)) && is_cached(&cache, pages(8, 1)));
}

#[test]
#[cfg(target_pointer_width = "64")]
fn no_length_is_cut_to_32_bits() {
    let cache = cache(Scripted(|_| Ok(())), limits(8, 1 << 30));
    for len in [(1 << 31) - 1, (1 << 31) + 1, (1 << 32) + 1] {
        let lease = cache.pin(reader(0), BASE, len, WRITE).unwrap();
        assert_eq!(lease.key().len(), len.next_multiple_of(PAGE));
        assert!(is_cached(&cache, Span::new(BASE + len - 1, 1).unwrap()));
        assert!(!is_cached(&cache, Span::new(BASE, len + (1 << 32)).unwrap()));
    }
}

#[test]
fn the_least_recently_used_idle_region_goes_first() {
    let device = device();
    let cache = cache(&device, limits(4, 64));
    drop(cache.pin_persistent(BASE + 20 * PAGE, 1, WRITE).unwrap());
    for index in [0, 2, 4, 0, 6] {
        drop(pin(&cache, pages(index, 1)).unwrap());
    }
    assert_eq!(
        [20, 0, 2, 4, 6].map(|index| is_cached(&cache, pages(index, 1))),
        [true, true, false, true, true]
    );
    assert_eq!(cache.statistics().unwrap().evictions, 1);
}

#[test]
fn a_cache_full_of_leases_says_so_and_recovers() {
    let device = device();
    let cache = cache(&device, limits(8, 3));
    let lease = pin(&cache, pages(0, 2)).unwrap();
    let error = pin(&cache, pages(4, 2)).unwrap_err();
    assert!(error.is_retryable());
    assert_eq!(
        error.to_string(),
        "no room to pin 8192 bytes: max_bytes is 12288, and 1 regions with 8192 bytes are in use; \
         release leases and retry, or raise max_bytes and the memlock limit (ulimit -l)"
    );
    drop(lease);
    assert!(pin(&cache, pages(4, 2)).is_ok());
}

#[test]
fn the_registrar_overrules_the_budget() {
    let device = device();
    device.set_max_bytes(8 * PAGE);
    let cache = cache(&device, limits(64, 256));
    (0..8).for_each(|index| drop(pin(&cache, pages(2 * index, 1)).unwrap()));
    let _held = pin(&cache, pages(100, 7)).unwrap();
    assert!(matches!(
        pin(&cache, pages(200, 2)),
        Err(Error::Exhausted { limit: Limit::Device, .. })
    ));
}

#[test]
fn caches_can_share_a_budget() {
    let (device, budget) = (device(), Budget::new(4 * PAGE));
    let mut environment = Environment::BARE;
    environment.budget = Some(&budget);
    let mut bytes = [Vec::new(), Vec::new()];
    let [first, second] =
        bytes.each_mut().map(|bytes| rig::cache(&device, limits(8, 99), environment, bytes));
    drop(pin(&first, pages(0, 3)).unwrap());
    assert!(pin(&second, pages(0, 3)).unwrap_err().is_retryable());
    assert_eq!(first.evict(), Ok(true));
    assert!(pin(&second, pages(0, 3)).is_ok());
}

#[test]
fn windows_over_one_array_register_at_most_twice_their_bytes_and_then_all_hit() {
    const N: usize = 4096;
    let patterns: [fn(usize) -> Span; 5] = [
        |index| pages(index, 2),
        |index| pages(index, 64),
        |index| pages(8 * (N - index), 16),
        |index| pages(index * 227 % N * 3, 4),
        |index| pages(0, 1 + index),
    ];
    for window in patterns {
        let registered = AtomicUsize::new(0);
        let count = |span: Span| {
            registered.fetch_add(span.len() / PAGE, SeqCst);
            Ok(())
        };
        let cache = cache(Scripted(count), limits(N, 1 << 19));
        (0..N).for_each(|index| drop(pin(&cache, window(index)).unwrap()));
        let asked: usize = (0..N).map(|index| window(index).len() / PAGE).sum();
        assert!(registered.load(SeqCst) <= 2 * asked);
        assert!((0..N).all(|index| is_cached(&cache, window(index))));
        let statistics = cache.statistics().unwrap();
        assert!(statistics.merges > 0 && statistics.regions < N / 2, "{statistics:?}");
    }
}

#[test]
fn windows_that_fit_only_when_merged_still_all_hit() {
    let cache = cache(Scripted(|_| Ok(())), limits(64, 128));
    let windows = || (0..24).map(|index| pages(4 * index, 8));
    windows().for_each(|window| drop(pin(&cache, window).unwrap()));
    assert!(windows().all(|window| is_cached(&cache, window)));
}

#[test]
fn a_failed_merge_is_retried_as_the_plain_request() {
    let refuse_long =
        |span: Span| if span.len() > 2 * PAGE { Err(DeviceError::Other(5)) } else { Ok(()) };
    let cache = cache(Scripted(refuse_long), limits(8, 64));
    drop(pin(&cache, pages(0, 2)).unwrap());
    assert_eq!(pin(&cache, pages(1, 2)).unwrap().region(), pages(1, 2));
    assert!(is_cached(&cache, pages(0, 2)));
}

#[test]
fn remote_rights_merge_only_when_widened() {
    for widen_rights in [false, true] {
        let (device, mut config) = (device(), limits(8, 64));
        config.widen_rights = widen_rights;
        let cache = cache(&device, config);
        drop(pin(&cache, pages(0, 2)).unwrap());
        let lease = cache.pin(reader(0), BASE + PAGE, 2 * PAGE, Access::REMOTE_READ).unwrap();
        assert_eq!(lease.access().contains(WRITE), widen_rights);
        assert_eq!(lease.region(), if widen_rights { pages(0, 3) } else { pages(1, 2) });
    }
}

#[test]
fn an_invalidated_lease_keeps_its_key_until_it_ends() {
    let device = device();
    let mut environment = Environment::BARE;
    environment.host = &OneThread;
    let mut bytes = Vec::new();
    let cache = rig::cache(&device, limits(8, 64), environment, &mut bytes);
    let leases = [(); 3].map(|()| pin(&cache, pages(0, 2)).unwrap());
    let key = leases[0].key();
    cache.invalidate(pages(1, 1));
    assert!(!is_cached(&cache, pages(0, 1)));
    for lease in leases {
        assert_eq!(device.transfer(key, pages(0, 2), WRITE), Ok(()));
        assert!(matches!(cache.flush(), Err(Error::Leased { regions: 1, .. })));
        drop(lease);
    }
    assert_eq!(device.transfer(key, pages(0, 2), WRITE), Err(TransferError::Deregistered));
    assert_eq!(device.bad_deregistrations(), 0);
}

#[test]
fn an_invalidation_during_a_registration_is_not_lost() {
    type Callback = Box<dyn Fn(Span) -> Result<(), DeviceError> + Send + Sync>;
    static CACHE: OnceLock<Cache<'static, Scripted<Callback>>> = OnceLock::new();
    let invalidate: Callback = Box::new(|_| {
        CACHE.wait().invalidate(pages(1, 1));
        Ok(())
    });
    let cache = CACHE.get_or_init(|| cache(Scripted(invalidate), limits(8, 64)));
    let lease = pin(cache, pages(0, 2)).unwrap();
    assert!(!is_cached(cache, pages(0, 1)));
    drop(lease);
    assert_eq!(cache.statistics().unwrap().regions, 0);
}

#[test]
fn a_failed_deregistration_is_reported_counted_and_retried() {
    let (device, mut rates) = (device(), FaultRates::default());
    rates.deregister = 100;
    let cache = cache(Faulty::new(&device, 7, rates), limits(8, 64));
    drop(pin(&cache, pages(0, 1)).unwrap());
    assert!(matches!(cache.flush(), Err(Error::Deregister { .. })));
    let statistics = cache.statistics().unwrap();
    assert_eq!((statistics.failed_deregistrations, statistics.regions), (1, 1));
    cache.registrar().set_rates(FaultRates::default());
    assert_eq!((cache.collect(), device.regions()), (Ok(1), 0));
}

#[test]
fn a_slow_registration_stalls_nobody_else() {
    let meeting = Barrier::new(2);
    let stall = |span| {
        if span == pages(9, 1) {
            meeting.wait();
            meeting.wait();
        }
        Ok(())
    };
    let cache = cache(Scripted(stall), limits(8, 64));
    thread::scope(|scope| {
        scope.spawn(|| drop(cache.pin(reader(1), BASE + 9 * PAGE, 1, WRITE).unwrap()));
        meeting.wait();
        (0..3).for_each(|_| drop(pin(&cache, pages(0, 1)).unwrap()));
        meeting.wait();
    });
    assert_eq!(cache.statistics().unwrap().hits, 2);
}

#[test]
fn each_miss_is_counted_with_its_reason() {
    let device = device();
    let cache = cache(&device, limits(8, 64));
    [0, 1].into_iter().for_each(|first| drop(pin(&cache, pages(first, 2))));
    drop((
        cache.pin(Reader::SHARED, BASE, 1, Access::REMOTE_READ),
        cache.pin_uncached(BASE, 1, WRITE),
    ));
    let statistics = cache.statistics().unwrap();
    let misses = statistics.misses;
    assert_eq!(
        [misses.absent, misses.partial, misses.rights, misses.requested, statistics.merges],
        [1; 5]
    );
    assert_eq!((statistics.regions, statistics.bytes / PAGE), (2, 4));
    assert_eq!((statistics.peak_regions, statistics.peak_bytes / PAGE), (3, 5));
}

#[test]
fn in_a_cache_that_is_all_leased_a_miss_finds_whichever_region_was_released() {
    let device = device();
    let cache = cache(&device, limits(32, 256));
    let mut leases: Vec<_> = (0..32).map(|page| pin(&cache, pages(2 * page, 1)).unwrap()).collect();
    for page in 32..128 {
        assert!(matches!(pin(&cache, pages(2 * page, 1)), Err(Error::Exhausted { .. })));
        drop(leases.swap_remove(page * 7 % 32));
        leases.push(pin(&cache, pages(2 * page, 1)).unwrap());
    }
}

#[test]
fn rails_with_monitors_of_their_own_each_ask_theirs() {
    struct Lagging(AtomicUsize);
    impl Monitor for Lagging {
        fn watch(&self, _: Span) -> Result<Notice, Unwatched> {
            Ok(Notice::Lagging)
        }

        fn catch_up(&self) -> bool {
            self.0.fetch_add(1, SeqCst);
            true
        }
    }
    let (monitors, mut bytes) = ([0, 0].map(|it| Lagging(it.into())), [Vec::new(), Vec::new()]);
    let watched = |(monitor, bytes)| {
        let mut environment = Environment::BARE;
        environment.monitor = monitor as &Lagging;
        rig::cache(device(), limits(8, 8), environment, bytes)
    };
    let caches: Vec<_> = monitors.iter().zip(&mut bytes).map(watched).collect();
    let network = Network::new(&[Link::UNKNOWN; 2], Policy::DEFAULT).unwrap();
    for _ in 0..2 {
        let request = Request::new(BASE, 1, WRITE);
        drop(Rails::new(&network, &caches).choose_rails(reader(0), 0, request).unwrap());
    }
    assert_eq!(monitors.each_ref().map(|it| it.0.load(SeqCst)), [1, 1]);
}

#[test]
fn neighbours_that_share_pages_take_the_fast_hit_in_whatever_order_they_came() {
    for is_descending in [false, true] {
        let (device, mut storage, mut environment) = (device(), Vec::new(), Environment::BARE);
        let mut config = limits(64, 256);
        (config.spare_slots, environment.host) = (256, &OneThread);
        let cache = rig::cache(&device, config, environment, &mut storage);
        // Each starts in the page in which the one below it ends.
        let request = |index| Request::new(BASE + 100 + index * 3 * PAGE, 3 * PAGE, WRITE);
        let mut order: Vec<_> = (0..20).collect();
        order.sort_by_key(|&index| if is_descending { 20 - index } else { index });
        let pin = |&index: &usize| cache.pin(reader(0), request(index).buffer().0, 3 * PAGE, WRITE);
        // Leased, so that they are not merged.
        let leases: Vec<_> = order.iter().chain(&order).map(pin).collect();
        drop(leases);
        assert!((0..20).all(|index| hit::pin_fast(&cache, reader(0), request(index)).is_ok()));
        assert_eq!(device.regions(), 20);
    }
}

#[test]
fn slots_that_one_reader_has_stopped_using_go_to_another() {
    let (device, mut storage, mut environment) = (device(), Vec::new(), Environment::BARE);
    let mut config = limits(8, 8);
    (config.spare_slots, environment.host) = (4096, &OneThread);
    let cache = rig::cache(&device, config, environment, &mut storage);
    let pin = |number| cache.pin(reader(number), BASE, 1, WRITE).unwrap();
    let slots_of = |number| {
        let leases: Vec<_> = (0..4000).map(|_| pin(number)).collect();
        leases.iter().filter(|lease| !lease.is_counted()).count()
    };
    assert_eq!((slots_of(0), slots_of(1)), (3072 + 16, 16));
    // Meanwhile, raw leases have the last quarter.
    let raw = (0..).map_while(|_| hit::into_raw(reader(1), pin(1)).ok()).collect::<Vec<_>>();
    assert_eq!(raw.len(), 16 + 16 + 1024);
    raw.into_iter().for_each(|raw| rig::release(&cache, raw));

    cache.flush().unwrap();
    (0..2).for_each(|_| drop(pin(0)));
    assert!(slots_of(1) >= 3072);
}

#[test]
fn a_failed_hit_that_is_finished_late_frees_no_other_leases_slot() {
    let (device, mut storage, mut environment) = (device(), Vec::new(), Environment::BARE);
    environment.host = &OneThread;
    let cache = rig::cache(&device, limits(8, 8), environment, &mut storage);
    (0..2).for_each(|_| drop(pin(&cache, pages(0, 1))));
    let request = Request::new(BASE + 4 * PAGE, 1, WRITE);
    let retry = hit::pin_fast(&cache, reader(0), request).unwrap_err();
    let _lease = pin(&cache, pages(0, 1));
    drop(hit::pin_slow(&cache, reader(0), request, retry));
    assert!(matches!(cache.flush(), Err(Error::Leased { regions: 1, .. })));
}
