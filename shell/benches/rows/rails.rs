//! Planning a message, sending one through the pipeline, and registering a huge buffer.

use std::collections::VecDeque;
use std::hint::black_box;
use std::time::Duration;

use pindown::{
    Access, Backend, Context, Device, DeviceError, Keys, Monitor, Registrar, Route, Settings, Span,
};
use pindown_hal::{Endpoint, Loopback, Pages};

use crate::Row;
use crate::cache::Counting;
use crate::measure::{median, pin_to, timed};

const MIB: usize = 1 << 20;

pub(crate) fn rows() -> Vec<Row> {
    let plans = ["pindown", "pindown-hooks", "pindown-userfaultfd"].map(|peer| (peer, "plan", 4));
    let sends = [
        ("pindown-pipeline", "send_mib"),
        ("pindown-whole", "send_mib"),
        ("pindown-pipeline", "send_pinned_bytes"),
    ];
    let huge = [
        ("pindown", "register_rails", 1),
        ("pindown", "register_rails", 4),
        ("pindown", "register_gib", 4),
        ("pindown-plain", "register_gib", 4),
    ];
    plans
        .into_iter()
        .chain(sends.map(|(peer, workload)| (peer, workload, 256)))
        .chain(huge)
        .collect()
}

pub(crate) fn run(peer: &str, workload: &str, parameter: usize) -> f64 {
    if !workload.starts_with("register") {
        pin_to(0);
    }
    match workload {
        "plan" => plan(peer, parameter),
        "register_rails" => register_rails(parameter),
        "register_gib" => register_gib(peer == "pindown-plain", parameter),
        _ => send(peer == "pindown-whole", workload, parameter),
    }
}

/// A card that takes a nanosecond for each byte.
struct Slow;

#[allow(unsafe_code, reason = "the trait has an unsafe method")]
impl Registrar for Slow {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        std::thread::sleep(Duration::from_nanos(pages.len() as u64));
        Counting.register(pages, access)
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }
}

/// One operation registers 64 MiB with every rail.
fn register_rails(rails: usize) -> f64 {
    let context =
        Context::with_rails((0..rails).map(|_| Device::custom(Slow)), &Settings::default())
            .unwrap();
    let buffer = Pages::new(64 * MIB).unwrap();
    let register =
        || drop(context.register(buffer.start().as_ptr(), 64 * MIB, Access::REMOTE_WRITE).unwrap());
    median(1, || timed(register))
}

/// One operation registers a GiB of untouched memory with io_uring, whose regions have at most that size.
fn register_gib(is_plain: bool, gibibytes: usize) -> f64 {
    let mut settings = Settings::default();
    (settings.backend, settings.max_bytes) = (Backend::IoUring, Some(usize::MAX));
    let (context, len) = (Context::open(&settings).unwrap(), gibibytes << 30);
    median(gibibytes, || {
        let buffer = Pages::new(len).unwrap();
        let (start, mut kept) = (buffer.start().as_ptr(), (Vec::new(), None));
        let pin = |gib| {
            context
                .pin_uncached(start.wrapping_add(gib << 30), 1 << 30, Access::REMOTE_WRITE)
                .unwrap()
        };
        timed(|| match is_plain {
            true => kept.0.extend((0..gibibytes).map(pin)),
            false => kept.1 = Some(context.register(start, len, Access::REMOTE_WRITE).unwrap()),
        })
    })
}

/// One operation routes a cached message of 1 MiB, reads each piece, and releases them.
fn plan(peer: &str, rails: usize) -> f64 {
    const COUNT: usize = 20_000;
    let mut settings = Settings::default();
    settings.monitor =
        peer.strip_prefix("pindown-").map_or(Monitor::Manual, |name| name.parse().unwrap());
    let context =
        Context::with_rails((0..rails).map(|_| Device::custom(Counting)), &settings).unwrap();
    let message = Pages::new(MIB).unwrap();
    let route = || {
        let route = black_box(&context).route(
            message.start().as_ptr(),
            black_box(MIB),
            Access::REMOTE_READ,
        );
        let Ok(Route::Direct(plan)) = &route else { panic!("it is not cached") };
        let read = |piece: pindown::Piece| {
            black_box((piece.rail, piece.offset, piece.len, piece.key.map(|it| it.lkey)))
        };
        assert_eq!(plan.pieces().fold(0, |len, piece| len + read(piece).2 as usize), MIB);
    };
    let time = median(COUNT, || timed(|| (0..COUNT).for_each(|_| route())));
    assert!(context.statistics().unwrap().rails.iter().all(|rail| rail.misses.total() == 1));
    time
}

/// One operation is 1 MiB of a message that io_uring copies into a buffer of that size.
fn send(is_whole: bool, workload: &str, mebibytes: usize) -> f64 {
    let mut settings = Settings::default();
    (settings.backend, settings.monitor) = (Backend::IoUring, Monitor::None);
    let context = Context::open(&settings).unwrap();
    let (len, mut loopback) = (mebibytes * MIB, Loopback::new(context.device()).unwrap());
    let [message, target] =
        [len, MIB].map(|len| Box::leak(Box::new(Pages::new(len).unwrap())).start().as_ptr());
    // SAFETY: the pages are ours, and that long.
    unsafe { message.write_bytes(1, len) };
    let target = context.pin_persistent(target, MIB, Access::REMOTE_WRITE).unwrap();
    let mut copy = |offset: usize, len: usize, keys: Keys| {
        let (from, to) = (
            Endpoint { address: message.wrapping_add(offset), keys },
            Endpoint { address: target.address(), keys: target.keys() },
        );
        // SAFETY: nothing else uses either.
        unsafe { loopback.copy(from, to, len) }.unwrap();
    };
    let mut send = || {
        if is_whole {
            let lease = context.pin(message, len, Access::empty()).unwrap();
            return (0..mebibytes).for_each(|index| copy(index * MIB, MIB, lease.keys()));
        }
        let (mut pipeline, mut posted) =
            (context.pipeline(message, len, Access::empty()).unwrap(), VecDeque::new());
        while !pipeline.is_done() {
            posted.extend(std::iter::from_fn(|| pipeline.next_fragment().unwrap()));
            let piece = posted.pop_front().unwrap();
            copy(piece.offset, piece.len as usize, piece.key.unwrap());
            pipeline.complete(piece.offset).unwrap();
        }
    };
    let time = median(mebibytes, || timed(&mut send));
    if workload == "send_mib" {
        time
    } else {
        context.statistics().unwrap().cache.peak_bytes as f64
    }
}
