//! Interleavings of the core's cache, each forced by hand.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, OnceLock};
use std::thread;

use pindown_core::cache::{Cache, Config, Environment, Host, Reader};
use pindown_core::journal::{Entry, Event, Journal};
use pindown_core::{Access, DeviceError, PageSize, Span};
use pindown_models::rig::{self, Scripted, reader};

const PAGE: usize = 4096;

fn eight_pages() -> Config {
    Config::new(PageSize::KIB_4, 8, 8 * PAGE)
}

/// Runs a function the first time that the cache waits, and has a barrier that can be broken.
struct Steered<F> {
    on_pause: F,
    has_paused: AtomicBool,
    is_broken: AtomicBool,
}

fn steered<F: Fn() + Sync>(on_pause: F) -> Steered<F> {
    Steered { on_pause, has_paused: false.into(), is_broken: false.into() }
}

impl<F: Fn() + Sync> Steered<F> {
    fn environment(&self) -> Environment<'_> {
        let mut environment = Environment::BARE;
        environment.host = self;
        environment
    }
}

// SAFETY: these tests use slots on one thread only.
unsafe impl<F: Fn() + Sync> Host for Steered<F> {
    fn barrier(&self) -> bool {
        !self.is_broken.load(SeqCst)
    }

    fn pause(&self, _: u32) {
        if !self.has_paused.swap(true, SeqCst) {
            (self.on_pause)();
        }
        thread::sleep(std::time::Duration::from_millis(1));
    }
}

#[test]
fn an_overflow_waits_for_an_event_that_is_being_fetched() {
    let (ring, meeting) = (Journal::<[Entry; 2]>::new(), Barrier::new(2));
    let (journal, host): (&Journal, _) = (&ring, steered(|| _ = meeting.wait()));
    let (mut environment, mut bytes) = (host.environment(), Vec::new());
    environment.journal = journal;
    let cache = rig::cache(Scripted(|_| Ok(())), eight_pages(), environment, &mut bytes);
    (0..3).for_each(|_| journal.record(Event::Forked));
    thread::scope(|scope| {
        scope.spawn(|| journal.record_with(|| (meeting.wait(), meeting.wait(), None).2));
        meeting.wait();
        let overflows = cache.statistics().unwrap().overflows;
        let has_waited = host.has_paused.load(SeqCst);
        host.pause(0);
        assert!(has_waited && overflows == 1);
    });
}

#[test]
fn a_region_that_a_failed_barrier_held_back_goes_later() {
    let (host, mut bytes) = (steered(|| ()), Vec::new());
    let cache = rig::cache(Scripted(|_| Ok(())), eight_pages(), host.environment(), &mut bytes);
    (0..2).for_each(|_| drop(cache.pin(reader(0), PAGE, 1, Access::empty()).unwrap()));
    cache.invalidate(Span::ALL);
    host.is_broken.store(true, SeqCst);
    assert_eq!(cache.collect(), Ok(0));
    host.is_broken.store(false, SeqCst);
    assert_eq!(cache.collect(), Ok(1));
}

#[test]
fn two_threads_share_a_buffer_that_fits_only_once() {
    let meeting = Barrier::new(2);
    let (host, mut bytes) = (steered(|| _ = meeting.wait()), Vec::new());
    let stall = |_| (meeting.wait(), meeting.wait(), Ok(())).2;
    let cache = rig::cache(Scripted(stall), eight_pages(), host.environment(), &mut bytes);
    let pin = || cache.pin(Reader::SHARED, PAGE, 5 * PAGE, Access::empty());
    thread::scope(|scope| {
        let first = scope.spawn(pin);
        meeting.wait();
        let second = pin();
        host.pause(0);
        assert!(second.is_ok() && first.join().unwrap().is_ok());
    });
}

#[test]
fn room_that_another_thread_made_is_noticed() {
    type Callback = fn(Span) -> Result<(), DeviceError>;
    static CACHE: OnceLock<Cache<'static, Scripted<Callback>>> = OnceLock::new();
    let full_until_evicted: Callback = |_| match CACHE.wait().evict() {
        Ok(true) => Err(DeviceError::OutOfResources),
        _ => Ok(()),
    };
    let cache =
        CACHE.get_or_init(|| rig::lasting_cache(Scripted(full_until_evicted), eight_pages()));
    for address in [PAGE, 3 * PAGE] {
        drop(cache.pin(Reader::SHARED, address, 1, Access::empty()).unwrap());
    }
    // The second registration was refused once, just as the first region went.
    let statistics = cache.statistics().unwrap();
    assert_eq!((statistics.evictions, statistics.regions), (1, 1));
}
