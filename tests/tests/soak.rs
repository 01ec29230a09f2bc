//! Everything at once, under a small budget. `TEST_SOAK_SECONDS` says for how long.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fs, slice, thread};

use pindown::{Access, Backend, Context, Hints, Monitor};
use pindown_hal::{Endpoint, Loopback, Pages};
use pindown_tests::{
    Random, entries, in_child, needs, on_real_devices, patiently, settings, soak_time, status_bytes,
};

const PHASES: u32 = 10;

/// Memory from one of three places, and what keeps it.
fn memory(context: &Context, random: &mut Random, len: usize) -> (*mut u8, Box<dyn std::any::Any>) {
    match random.below(3) {
        0 => Pages::new(len).map(|pages| (pages.start().as_ptr(), Box::new(pages) as _)).unwrap(),
        1 => {
            let mut bytes = vec![0; len];
            (bytes.as_mut_ptr(), Box::new(bytes))
        }
        _ => {
            let pool = context.pool(&"access=remote_write".parse::<Hints>().unwrap()).unwrap();
            let block = patiently(|| pool.block(len));
            (block.address(), Box::new(block))
        }
    }
}

fn step(context: &Context, loopback: &mut Loopback<'_>, random: &mut Random) {
    let len = 1 + random.below([100, 10_000, 200_000][random.0 as usize % 3]);
    let [(source, _kept), (target, _also_kept)] = [(); 2].map(|()| memory(context, random, len));
    for _ in 0..1 + random.below(3) {
        let pin = |address, access| context.pin(address, len, access);
        let leases = patiently(|| {
            pin(source, Access::empty()).and_then(|it| Ok([it, pin(target, Access::REMOTE_WRITE)?]))
        });
        let [from, to] = leases
            .each_ref()
            .map(|lease| Endpoint { address: lease.address(), keys: lease.keys() });
        // SAFETY: both buffers are this thread's, and that long.
        unsafe {
            let byte = target.read().wrapping_add(1);
            source.write_bytes(byte, len);
            loopback.copy(from, to, len).unwrap();
            assert!(slice::from_raw_parts(target, len).iter().all(|&found| found == byte));
        }
    }
    match random.below(200) {
        0 => assert!(in_child(|| assert!(context.pin(source, 1, Access::empty()).is_err()))),
        1 => drop(context.trim().unwrap()),
        _ => {}
    }
}

fn no_byte_is_wrong_and_nothing_grows(backend: Backend) {
    needs!(Userfaultfd);
    let mut settings = settings(backend, Monitor::Auto);
    settings.apply("max_bytes=4m,max_regions=64").unwrap();
    let (context, steps) = (Context::open(&settings).unwrap(), AtomicU64::new(0));
    let threads = (thread::available_parallelism().unwrap().get() as u64 + 4).min(8);
    let phase = |number: u32| {
        let end = Instant::now() + soak_time() / PHASES;
        let work = |seed| {
            let (mut loopback, mut random) =
                (Loopback::new(context.device()).unwrap(), Random(seed));
            while Instant::now() < end || steps.load(Relaxed) < 50 * u64::from(number + 1) {
                step(&context, &mut loopback, &mut random);
                steps.fetch_add(1, Relaxed);
            }
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads)
                .map(|it| scope.spawn(move || work(it << 32 | u64::from(number))))
                .collect();
            workers.into_iter().for_each(|worker| worker.join().unwrap());
        });
        context.flush().and(context.collect()).unwrap();
        context.trim().unwrap();
        assert_eq!(context.statistics().unwrap().cache.regions, 0);
        [
            entries("/proc/self/fd"),
            fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            status_bytes("RssAnon") >> 10,
        ]
    };
    let counts: Vec<_> = (0..PHASES).map(phase).collect();
    eprintln!(
        "{} steps; descriptors, mappings and KiB after each phase: {counts:?}",
        steps.load(Relaxed)
    );
    // No key can go stale unless some are cached and their memory is then released.
    let statistics = context.statistics().unwrap().cache;
    assert!(statistics.hits > 0 && statistics.invalidations > 0, "{statistics:?}");
    let (early, last) = (counts[2], counts[PHASES as usize - 1]);
    assert!(last[0] == early[0] && last[1] <= early[1] + 30 && last[2] <= early[2] + 8192);
}

on_real_devices!(no_byte_is_wrong_and_nothing_grows);
