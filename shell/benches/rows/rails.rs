//! Planning a message, and sending one through the pipeline.

use std::collections::VecDeque;
use std::hint::black_box;

use pindown::{Access, Backend, Context, Device, Keys, Monitor, Route, Settings};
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
    plans.into_iter().chain(sends.map(|(peer, workload)| (peer, workload, 256))).collect()
}

pub(crate) fn run(peer: &str, workload: &str, parameter: usize) -> f64 {
    pin_to(0);
    if workload == "plan" {
        plan(peer, parameter)
    } else {
        send(peer == "pindown-whole", workload, parameter)
    }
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
