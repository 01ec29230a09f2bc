//! Threads that release memory while others pin. `tests/run sanitizers` runs this too.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use pindown::{Access, Context, Device, DeviceError, Keys, Monitor, Registrar, Span};
use pindown_tests::{Buffer, Way, is_hit_unchecked, key, needs, numbering, under, under_monitors};

under_monitors!(layered Layered, userfaultfd Userfaultfd, hooks Hooks, both Both: [
    no_key_is_older_than_its_mapping,
    contexts_come_and_go_while_memory_is_released,
]);

/// The number of the next key.
static NEXT: AtomicU32 = AtomicU32::new(0);

struct Counting;

impl Registrar for Counting {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, DeviceError> {
        Ok(Keys::numbered(NEXT.fetch_add(1, SeqCst).into()))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn rounds() -> impl Iterator<Item = usize> {
    let deadline = Instant::now() + Duration::from_millis(400);
    (0..).take_while(move |&round| round < 200 || Instant::now() < deadline)
}

fn no_key_is_older_than_its_mapping(monitor: Monitor) {
    let context = Context::with_device(Device::custom(Counting), &under(monitor)).unwrap();
    let churn = &|map: Way, unmap: Way| {
        for _ in rounds() {
            let (oldest, address) = (NEXT.load(SeqCst), map.map(4));
            assert!((0..2).all(|_| key(&context, address) >= oldest), "{map:?}, {unmap:?}");
            // SAFETY: the pages are this thread's own.
            unsafe { unmap.unmap(address, 4) };
        }
    };
    let race = |(map, unmap)| {
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(move || churn(map, unmap))))
    };
    [Way::Libc, Way::Syscall, Way::Inline].map(|way| (way, way)).into_iter().for_each(race);
    assert_eq!(context.statistics().unwrap().monitor, monitor);
    // Even the process's very first unmap round the hooks, with nothing but such calls racing it.
    if monitor != Monitor::Hooks {
        [(Way::Libc, Way::Raw), (Way::Raw, Way::Raw), (Way::Raw, Way::Libc)]
            .into_iter()
            .for_each(race);
    }
    // A cache that kept nothing could not give an old key.
    assert!(context.statistics().unwrap().cache.hits > 0);
}

fn contexts_come_and_go_while_memory_is_released(monitor: Monitor) {
    let (buffer, is_over) = (Buffer::new(2), AtomicBool::new(false));
    let was_ever_cached = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                // SAFETY: nobody uses that page.
                unsafe { Way::Libc.discard(buffer.at(1).addr()) };
                drop(Buffer::new(1));
            }
        });
        let use_one = || {
            let (context, address) = (numbering(&under(monitor)), buffer.at(0).addr());
            let old = key(&context, address);
            was_ever_cached.fetch_or(key(&context, address) == old, SeqCst);
            // SAFETY: as above.
            unsafe { Way::Libc.discard(address) };
            key(&context, address) != old
        };
        let outcome = scope.spawn(move || rounds().all(|_| use_one())).join();
        is_over.store(true, SeqCst);
        assert!(outcome.unwrap());
    });
    assert!(was_ever_cached.load(SeqCst));
    assert_eq!(numbering(&under(monitor)).statistics().unwrap().monitor, monitor);
}

#[test]
fn under_layered_other_threads_releases_never_cost_a_hit_its_key_or_a_system_call() {
    needs!(Userfaultfd);
    pindown_tests::isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Layered)), Buffer::new(8));
        let (first, is_over) = (key(&context, buffer.at(0).addr()), AtomicBool::new(false));
        let purge = |index, way: Way| {
            while !is_over.load(SeqCst) {
                // SAFETY: the page is this thread's own.
                unsafe { (buffer.at(index).write(1), way.discard(buffer.at(index).addr())) };
            }
        };
        let hit = || {
            pindown_tests::forbid(libc::SYS_ioctl, libc::EPERM);
            rounds().all(|_| key(&context, buffer.at(0).addr()) == first)
        };
        thread::scope(|scope| {
            for (index, way) in [(1, Way::Libc), (3, Way::Syscall), (5, Way::Unseen)] {
                scope.spawn(move || purge(index, way));
            }
            let outcome = scope.spawn(hit).join();
            is_over.store(true, SeqCst);
            assert!(outcome.unwrap());
        });
    });
}

#[test]
fn under_layered_a_program_that_only_uses_libc_never_loses_its_unchecked_hits() {
    needs!(Userfaultfd);
    pindown_tests::isolated(|| {
        // The second watches whole mappings, with whatever is being unmapped in them.
        let contexts = [Monitor::Layered, Monitor::Userfaultfd].map(|it| numbering(&under(it)));
        let churn = |context: &Context| {
            for round in rounds().chain(rounds()) {
                let address = Way::Libc.map(4);
                key(context, address);
                let _ = (round % 2 == 0).then(|| context.revoke(address as _, 1));
                // SAFETY: the pages are this thread's own.
                unsafe { Way::Libc.unmap(address, 4) };
            }
        };
        thread::scope(|scope| {
            contexts.iter().cycle().take(4).for_each(|it| _ = scope.spawn(|| churn(it)))
        });
        assert_eq!(contexts[0].statistics().unwrap().monitor, Monitor::Layered);
        assert!(is_hit_unchecked(&contexts[0], Way::Libc.map(1)));
    });
}
