//! The hosted context: threads, owned leases and scale.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use pindown::{
    Access, Backend, CacheError, Context, Device, DeviceError, ErrorKind, Keys, Monitor, PageSize,
    Registrar, Settings, Span, Switch,
};
use pindown_tests::{forbid, isolated, numbering, page, settings, status_bytes};

const WRITE: Access = Access::REMOTE_WRITE;

fn manual() -> Settings {
    let mut settings = settings(Backend::Auto, Monitor::Manual);
    settings.max_bytes = Some(usize::MAX);
    settings
}

/// Under `manual`, a registrar that pins nothing needs no real memory.
fn buffer(index: usize) -> *const u8 {
    ptr::without_provenance((1 << 24) + 2 * index * page())
}

#[test]
fn an_owned_lease_outlives_its_thread_and_its_context() {
    let context = numbering(&manual());
    let pin = || context.pin(buffer(0), 100, WRITE).unwrap();
    let borrowed = thread::scope(|scope| scope.spawn(|| (drop(pin()), pin()).1).join().unwrap());
    let owned = borrowed.into_owned().unwrap();
    let slice = owned.slice(10..=19).unwrap();
    assert!(owned.slice(..101).is_none() && slice.slice(11..).is_none());
    assert!(matches!(context.close(), Err(CacheError::Leased { regions: 1, .. })));
    let keys = owned.keys();
    drop(owned);
    let seen =
        thread::spawn(move || (slice.keys(), slice.address().addr(), slice.len())).join().unwrap();
    assert_eq!(seen, (keys, buffer(0).addr() + 10, 10));
}

#[test]
fn one_thread_holds_ten_thousand_leases() {
    let context = numbering(&manual());
    let pin_all = || {
        (0..10_000)
            .map(|index| context.pin(buffer(index / 2), 1, WRITE).unwrap())
            .collect::<Vec<_>>()
    };
    drop(pin_all());
    let leases = pin_all();
    assert!(matches!(context.flush(), Err(CacheError::Leased { regions: 5000, .. })));
    drop(leases);
    let statistics = context.statistics().unwrap().cache;
    assert_eq!((statistics.hits, statistics.regions), (15_000, 0));
}

#[test]
fn with_leave_pinned_off_the_last_release_deregisters() {
    let mut settings = manual();
    settings.leave_pinned = Switch::Off;
    let context = numbering(&settings);
    let [first, second] = [(); 2].map(|()| context.pin(buffer(0), 1, WRITE).unwrap());
    assert_eq!(first.keys(), second.keys());
    let regions = || context.statistics().unwrap().cache.regions;
    assert_eq!([(drop(first), regions()).1, (drop(second), regions()).1], [1, 0]);
}

#[test]
fn bad_settings_are_refused_with_their_name() {
    let refused = |change: fn(&mut Settings), name: &str| {
        let mut settings = manual();
        change(&mut settings);
        let error = Context::open(&settings).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
        error.kind()
    };
    assert_eq!(
        refused(|settings| settings.max_regions = Some(0), "max_regions"),
        ErrorKind::InvalidInput
    );
    refused(|settings| settings.page_size = PageSize::new(512), "page_size");
    refused(
        |settings| (settings.backend, settings.device) = (Backend::Mlock, Some("a".into())),
        "backend",
    );
    refused(|settings| settings.device = Some("no_such_0".into()), "RDMA");
    refused(
        |settings| (settings.monitor, settings.leave_pinned) = (Monitor::None, Switch::On),
        "leave_pinned",
    );
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_million_regions_work_and_capacity_alone_costs_nothing() {
    isolated(|| {
        let before = status_bytes("RssAnon");
        let context = numbering(&manual());
        drop(context.pin(buffer(0), 1, WRITE).unwrap());
        assert!(status_bytes("RssAnon") - before < 64 * page());
        for _ in 0..2 {
            (0..1_000_000).for_each(|index| drop(context.pin(buffer(index), 1, WRITE).unwrap()));
        }
        let statistics = context.statistics().unwrap().cache;
        assert_eq!((statistics.regions, statistics.hits), (1_000_000, 1_000_001));
    });
}

/// Its keys name a flag that says whether they are registered.
struct Flags(Arc<Vec<AtomicBool>>, std::sync::atomic::AtomicUsize);

impl Registrar for Flags {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        let free = (0..)
            .map(|_| self.1.fetch_add(1, Relaxed) % self.0.len())
            .find(|&index| !self.0[index].swap(true, Relaxed));
        Ok(Keys { lkey: free.unwrap() as u64, rkey: pages.start() as u64, handle: ptr::null_mut() })
    }

    unsafe fn deregister(&self, keys: Keys, _: Span) -> Result<(), DeviceError> {
        assert!(self.0[keys.lkey as usize].swap(false, Relaxed), "deregistered twice");
        Ok(())
    }
}

fn hits_race_with_eviction_and_invalidation() {
    let flags = Arc::new((0..1 << 16).map(|_| AtomicBool::new(false)).collect::<Vec<_>>());
    let mut settings = manual();
    settings.max_regions = Some(6);
    let context =
        Context::with_device(Device::custom(Flags(flags.clone(), 0.into())), &settings).unwrap();
    let deadline = Instant::now() + Duration::from_secs(1);
    let work = |worker: usize| {
        for round in (0..).take_while(|round| round % 64 != 0 || Instant::now() < deadline) {
            let address = buffer(if round % 16 == worker { round / 16 % 9 } else { round % 2 });
            match context.pin(address, 1, WRITE) {
                Ok(lease) => {
                    assert_eq!(lease.keys().rkey, address.addr() as u64);
                    assert!(
                        (0..20).all(|_| flags[lease.keys().lkey as usize].load(Relaxed)),
                        "a leased key went"
                    );
                }
                Err(error) => assert!(error.is_retryable(), "{error}"),
            }
            if round % 50 == worker {
                context.invalidate(buffer(round / 50 % 2), 1);
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|worker| _ = scope.spawn(move || work(worker))));
    let statistics = context.statistics().unwrap().cache;
    assert!(statistics.hits > 0 && statistics.evictions > 0 && statistics.invalidations > 0);
    context.close().unwrap();
    assert!(flags.iter().all(|flag| !flag.load(Relaxed)));
}

#[test]
fn no_leased_key_is_deregistered_under_contention() {
    hits_race_with_eviction_and_invalidation();
}

#[test]
fn nor_is_one_where_membarrier_is_forbidden() {
    isolated(|| {
        forbid(libc::SYS_membarrier, libc::ENOSYS);
        hits_race_with_eviction_and_invalidation();
    });
}
