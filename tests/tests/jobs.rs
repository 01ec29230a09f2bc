//! The ways in which jobs use a cache: batches, many leases, many mappings, and pins that fail.

use std::{ptr, thread};

use pindown::embed::{self, Pinning};
use pindown::{
    Access, CacheError, Context, Device, DeviceError, Keys, Monitor, Registrar, Request, Span,
};
use pindown_tests::{Buffer, Random, isolated, needs, numbering, page, system_calls_of, under};

const WRITE: Access = Access::REMOTE_WRITE;

fn registrations(context: &Context) -> u64 {
    context.statistics().unwrap().rails[0].misses.total()
}

#[test]
fn a_batch_registers_adjoining_buffers_together_in_any_order() {
    let (context, mut random) = (numbering(&under(Monitor::Manual)), Random(1));
    let buffer = Buffer::new(64);
    // Page 20 is a gap, and from 40 on the rights differ.
    let access = |index| if index < 40 { WRITE } else { Access::REMOTE_READ };
    let mut order: Vec<_> = (0..64).filter(|&index| index != 20).collect();
    for round in 1..=3 {
        let request = |&index: &usize| Request::new(buffer.at(index).addr(), page(), access(index));
        let leases = context.pin_batch(&order.iter().map(request).collect::<Vec<_>>()).unwrap();
        for (lease, &index) in leases.iter().zip(&order) {
            let (first, count) = [(0, 20), (21, 19), (40, 24)][index / 20 - index / 60];
            assert_eq!(
                (lease.address(), lease.region()),
                (buffer.at(index), buffer.span(first, count))
            );
            assert_eq!(lease.access(), access(index).with_implied());
        }
        assert_eq!(registrations(&context), 3 * round);
        drop(leases);
        context.flush().unwrap();
        order.reverse();
        (0..63 * (round as usize - 1)).for_each(|index| order.swap(index % 63, random.below(63)));
    }
}

#[test]
fn a_batch_fits_where_its_pins_would_one_by_one() {
    let mut settings = under(Monitor::Manual);
    settings.max_bytes = Some(16 * page());
    let (context, buffer) = (numbering(&settings), Buffer::new(16));
    let request = |pages, access| Request::new(buffer.at(0).addr(), pages * page(), access);
    let local = [request(10, Access::LOCAL_WRITE), request(10, Access::empty())];
    for batch in [[request(16, WRITE), request(1, WRITE)], local] {
        drop(context.pin(buffer.at(0), 1, WRITE).unwrap());
        assert_eq!(context.pin_batch(&batch).unwrap().len(), 2);
        context.flush().unwrap();
    }
}

#[test]
fn leases_in_flight_keep_their_regions_until_another_thread_releases_them() {
    let mut settings = under(Monitor::Manual);
    settings.max_regions = Some(100);
    let (context, buffer) = (numbering(&settings), Buffer::new(202));
    let pin = |index: usize| context.pin(buffer.at(2 * index), 1, WRITE);
    for _ in 0..3 {
        let mut leases: Vec<_> = (0..20_000).map(|turn| pin(turn / 200).unwrap()).collect();
        assert!(matches!(pin(100), Err(CacheError::Exhausted { .. })));
        let last = leases.pop().unwrap();
        thread::scope(|scope| drop(scope.spawn(|| drop(leases))));
        assert!(matches!(context.flush(), Err(CacheError::Leased { regions: 1, .. })));
        drop(last);
        assert_eq!(context.statistics().unwrap().rails[0].regions, 0);
    }
    assert_eq!(registrations(&context), 300);
}

#[test]
fn no_miss_reads_the_whole_list_of_mappings() {
    needs!(Userfaultfd, SeccompListener);
    isolated(|| {
        const COUNT: usize = 6000;
        let (context, buffer) = (numbering(&under(Monitor::Layered)), Buffer::new(2 * COUNT));
        for index in 0..COUNT {
            // SAFETY: the pages are ours, and no reference points into them.
            assert_eq!(unsafe { libc::mprotect(buffer.at(2 * index + 1).cast(), page(), 0) }, 0);
        }
        let misses = || {
            for index in 0..COUNT {
                drop(context.pin(buffer.at(2 * index), 1, WRITE).unwrap());
                // SAFETY: it only marks the end of a miss in the list of calls.
                unsafe { libc::getppid() };
            }
            context.flush().unwrap();
        };
        let calls = system_calls_of(misses);
        let most = calls.split(|&call| call == libc::SYS_getppid).take(COUNT).map(<[_]>::len).max();
        assert!((1..30).contains(&most.unwrap()), "{most:?}");
    });
}

struct Refusing;

impl Registrar for Refusing {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, DeviceError> {
        Err(DeviceError::Other(libc::EIO))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        unreachable!()
    }
}

#[test]
fn every_kind_of_pin_counts_its_failure_once() {
    const LEN: usize = 1 << 16;
    const AT: *const u8 = ptr::without_provenance(1 << 30);
    const REQUEST: Request = Request::new(1 << 30, LEN, WRITE);
    let failures: [fn(&Context) -> bool; _] = [
        |it| it.pin(AT, LEN, WRITE).is_err(),
        |it| it.pin_batch(&[REQUEST; 2]).is_err(),
        |it| it.pin_uncached(AT, LEN, WRITE).is_err(),
        |it| it.pin_persistent(AT, LEN, WRITE).is_err(),
        |it| it.pin_on(0, AT, LEN, WRITE).is_err(),
        |it| it.pin_tightest(0, AT, LEN, WRITE).is_err(),
        |it| it.pin_fragment(0, AT, LEN, WRITE).is_err(),
        |it| it.route(AT, LEN, WRITE).is_err(),
        |it| it.choose_rails(AT, LEN, WRITE).is_err(),
        |it| it.pipeline(AT, LEN, WRITE).unwrap().next_fragment().is_err(),
        |it| embed::get_region(it, 0, REQUEST, Pinning::Cached).is_err(),
    ];
    let mut settings = under(Monitor::Manual);
    (settings.report, settings.log) = (Some("/dev/null".into()), pindown::LogLevel::Off);
    let context = Context::with_device(Device::custom(Refusing), &settings).unwrap();
    for (count, fails) in (1..).zip(failures) {
        assert!(fails(&context) && context.lookup(AT, LEN, WRITE).unwrap().is_none());
        assert_eq!(context.report().unwrap().failed_pins, count);
    }
}
