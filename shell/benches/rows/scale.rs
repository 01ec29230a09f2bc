//! Work whose cost may grow with the regions, threads or processes. `compare` runs each at two sizes.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{ptr, thread};

use pindown::{Access, Context, Device, Lease, Monitor, Settings, SharedPool};

use crate::Row;
use crate::cache::Counting;
use crate::measure::{KIB, Random, below, median, pin_to, shared, timed};

const STEPS: usize = 2000;

pub(crate) fn rows() -> Vec<Row> {
    vec![
        ("pindown", "renew", 100_000),
        ("pindown", "miss_leased", 10_000),
        ("pindown", "miss_threads", 100),
        ("pindown-shared", "attach", 100),
        ("pindown-symmetric", "set_up", 6),
    ]
}

pub(crate) fn run(_: &str, workload: &str, count: usize) -> f64 {
    match workload {
        "renew" => renew(count),
        "miss_leased" => miss_leased(count),
        "miss_threads" => miss_threads(count),
        "attach" => attach(count),
        _ => set_up(count),
    }
}

fn cache_of(regions: usize) -> Context {
    let mut settings = Settings::default();
    (settings.monitor, settings.max_regions) = (Monitor::Manual, Some(regions));
    settings.max_bytes = Some(usize::MAX);
    pin_to(0);
    Context::with_device(Device::custom(Counting), &settings).unwrap()
}

fn buffer(index: usize) -> *const u8 {
    ptr::without_provenance((index + 1) * 8 * KIB)
}

fn pin(context: &Context, index: usize) -> Lease<'_> {
    context.pin(buffer(index), 1, Access::empty()).unwrap()
}

fn per_step(mut step: impl FnMut(&mut Random)) -> f64 {
    let mut random = Random::SEEDED;
    median(STEPS, || timed(|| (0..STEPS).for_each(|_| step(&mut random))))
}

/// Invalidates one of `count` regions, and registers it again.
fn renew(count: usize) -> f64 {
    let context = &cache_of(count);
    (0..count).for_each(|index| drop(pin(context, index)));
    per_step(|random| {
        let index = below(random.next(), count);
        context.invalidate(buffer(index), 1);
        drop(pin(context, index));
    })
}

/// With all `count` regions leased, releases any one and pins a new buffer.
fn miss_leased(count: usize) -> f64 {
    let (context, mut fresh) = (&cache_of(count), count..);
    let mut leases: Vec<_> = (0..count).map(|index| pin(context, index)).collect();
    per_step(|random| {
        drop(leases.swap_remove(below(random.next(), count)));
        leases.extend(fresh.next().map(|index| pin(context, index)));
    })
}

/// Misses, evicts a region that was hit, and hits, while `count` other threads have slots.
fn miss_threads(count: usize) -> f64 {
    let (context, meeting, mut fresh) = (&cache_of(1024), Barrier::new(count + 1), 1..);
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| (drop(pin(context, 0)), meeting.wait(), meeting.wait()));
        }
        meeting.wait();
        let twice = |index| (0..2).for_each(|_| drop(pin(context, index)));
        (per_step(|_| fresh.next().map_or((), twice)), meeting.wait()).0
    })
}

/// Forks `count` processes that each run `work` with their number, from 1.
fn fork(count: usize, work: impl Fn(usize)) {
    // SAFETY: this process has one thread, and a child never returns.
    if let Some(number) = (1..=count).find(|_| unsafe { libc::fork() } == 0) {
        work(number);
        std::process::exit(0);
    }
}

fn wait_for_children() {
    let mut status = 0;
    // SAFETY: it writes only the status.
    while unsafe { libc::wait(&mut status) } > 0 {
        assert_eq!(status, 0);
    }
}

/// Joins and leaves a shared pool that `count` processes have.
fn attach(count: usize) -> f64 {
    let mut settings = Settings::default();
    (settings.job, settings.shared_size) =
        (Some(format!("rows-{}", std::process::id())), Some(1 << 20));
    let pool = SharedPool::create("many", &settings).unwrap();
    let join = || SharedPool::attach(pool.descriptor(), &settings).unwrap();
    // SeqCst: the strongest is the simplest, and nothing here is timed.
    let (ready, is_over) = shared((AtomicUsize::new(0), AtomicBool::new(false)));
    fork(count, |_| {
        let _mine = join();
        ready.fetch_add(1, SeqCst);
        while !is_over.load(SeqCst) {
            thread::sleep(Duration::from_millis(200));
        }
    });
    while ready.load(SeqCst) < count {
        thread::sleep(Duration::from_millis(1));
    }
    let figure = median(1, || timed(|| drop(join())));
    is_over.store(true, SeqCst);
    wait_for_children();
    figure
}

/// Starts `count` PEs, and waits for their end.
fn set_up(count: usize) -> f64 {
    let job = std::process::id();
    median(1, || {
        timed(|| {
            fork(count, |number| drop(crate::symmetric::open(number - 1, count, 1 << 20, job)));
            wait_for_children();
        })
    })
}
