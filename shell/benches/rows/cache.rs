//! The registration-cache workloads, through the public, thread-safe API.

use std::hint::black_box;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pindown::{
    Access, Context, Device, DeviceError, Keys, Monitor, Registrar, Request, Settings, Span,
};

use crate::Row;
use crate::measure::{
    KIB, Random, Sample, Workers, below, median, median_of_two, percentage, pin_to,
    resident_growth, timed,
};

const ARENA: usize = (1_u64 << 44) as usize;
const SCRATCH: usize = ARENA + (1_u64 << 36) as usize;
const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_READ).union(Access::REMOTE_WRITE);
const HITS: usize = 20_000;
const WINDOW: usize = 8;
const MISSES: usize = 4096;
const UNMAPS: usize = 256;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const MAP_FLAGS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
/// The size of a region, and the distance between two.
const SMALL: (usize, usize) = (4 * KIB, 8 * KIB);
const LARGE: (usize, usize) = (64 * KIB, 68 * KIB);

pub(crate) fn rows() -> Vec<Row> {
    let everywhere = [
        ("hit_hot", 1),
        ("hit_hot", 1000),
        ("hit_random", 1000),
        ("hit_interior", 1000),
        ("hit_window", 1000),
        ("miss_evict", 1024),
        ("hit_random", 100_000),
        ("hit_interior", 100_000),
        ("metadata_small_bytes", 100_000),
        ("metadata_large_bytes", 100_000),
        ("hit_same_2", 1000),
        ("hit_disjoint_2", 1000),
    ];
    let unmaps = ["unmap_bypass", "unmap_uncached", "unmap_cached", "unmap_percent"];
    let remaps = ["remap_bypass", "remap_cached", "remap_percent"];
    let mut rows =
        everywhere.map(|(workload, parameter)| ("pindown", workload, parameter)).to_vec();
    for peer in ["pindown-auto", "pindown-hooks", "pindown-userfaultfd"] {
        rows.extend(everywhere.map(|(workload, parameter)| (peer, workload, parameter)));
        rows.extend(unmaps.into_iter().chain(remaps).map(|workload| (peer, workload, 1000)));
    }
    rows.extend([("pindown-userfaultfd", "hit_batch", 1000), ("kernel", "null_system_call", 1)]);
    rows.extend([("pindown-auto", "hit_batch", 1000), ("pindown-auto", "futex_percent", 1)]);
    rows.push(("pindown-auto", "cycle_hit_percent", 1000));
    rows.push(("two-loads", "hit_random", 100_000));
    rows
}

// Only one thread ever misses, so these need no atomic addition, as in the peers' harnesses.
static REGISTERED: AtomicUsize = AtomicUsize::new(0);
static DEREGISTERED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Counting;

impl Registrar for Counting {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, DeviceError> {
        REGISTERED.store(REGISTERED.load(Relaxed) + 1, Relaxed);
        Ok(Keys::numbered(1))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        DEREGISTERED.store(DEREGISTERED.load(Relaxed) + 1, Relaxed);
        Ok(())
    }
}

/// Runs `work`, which has to register exactly `expected` times.
fn registering<T>(expected: usize, work: impl FnOnce() -> T) -> T {
    let before = REGISTERED.load(Relaxed);
    let result = work();
    assert_eq!(REGISTERED.load(Relaxed) - before, expected);
    result
}

/// Gets the key and puts it back. The context is opaque, so that no part of the hit is hoisted
/// out of the caller's loop.
#[inline(always)]
fn use_buffer(context: &Context, address: usize, len: usize) {
    let lease = black_box(context).pin(ptr::without_provenance(address), len, ACCESS).unwrap();
    black_box(lease.keys().lkey);
}

/// What libc's `syscall` would be without the hook in it. Returning from a function costs the same.
///
/// # Safety
/// Whatever the call itself requires.
#[inline(never)]
unsafe fn unhooked(number: libc::c_long, arguments: [usize; 5]) -> usize {
    // SAFETY: the caller's promise.
    unsafe { pindown_hal::raw(number, arguments) }.unwrap()
}

fn map_at(address: usize, len: usize) {
    // SAFETY: without `MAP_FIXED`, nothing is replaced.
    let mapped = unsafe { libc::mmap(address as _, len, READ_WRITE, MAP_FLAGS, -1, 0) };
    assert_eq!(mapped.addr(), address);
}

fn unmap_large(address: usize, bypasses_libc: bool) {
    // SAFETY: the workload mapped this range, and nothing points into it.
    let code = unsafe {
        match bypasses_libc {
            true => unhooked(libc::SYS_munmap, [address, LARGE.0, 0, 0, 0]) as i32,
            false => libc::munmap(address as _, LARGE.0),
        }
    };
    assert_eq!(code, 0);
}

fn populate(context: &Context, count: usize, (len, stride): (usize, usize)) {
    map_at(ARENA, count * stride);
    registering(count, || {
        (0..count).for_each(|index| use_buffer(context, ARENA + index * stride, len))
    });
    assert_eq!(DEREGISTERED.load(Relaxed), 0);
}

pub(crate) fn run(peer: &str, workload: &str, count: usize) -> f64 {
    if workload == "null_system_call" {
        pin_to(0);
        // SAFETY: it takes no argument.
        let call = || unsafe { libc::syscall(libc::SYS_getppid) };
        return median(HITS, || timed(|| (0..HITS).for_each(|_| _ = call())));
    }
    if peer == "two-loads" {
        return two_loads(count);
    }
    let mut settings = Settings::default();
    settings.monitor =
        peer.strip_prefix("pindown-").map_or(Monitor::Manual, |name| name.parse().unwrap());
    settings.max_regions = matches!(workload, "miss_evict" | "cycle_hit_percent").then_some(count);
    // The workloads of 100,000 regions are larger than most hosts would let them pin.
    settings.max_bytes = (count > 1024).then_some((1_u64 << 40) as usize);
    let context = &Context::with_device(Device::custom(Counting), &settings).unwrap();
    pin_to(0);

    let shape =
        if matches!(workload, "hit_interior" | "metadata_large_bytes") { LARGE } else { SMALL };
    if workload == "futex_percent" {
        return futex_percent();
    }
    if workload == "cycle_hit_percent" {
        return cycle_hit_percent(context, count);
    }
    if workload == "miss_evict" {
        return miss_evict(context, count);
    }
    if workload.starts_with("metadata") {
        return resident_growth(|| populate(context, count, shape)) / count as f64;
    }
    populate(context, count, shape);
    match workload.split_once('_') {
        Some(("unmap", "percent")) => {
            percentage(|| unmap(context, "uncached"), || unmap(context, "bypass"))
        }
        Some(("unmap", kind)) => median(UNMAPS, || unmap(context, kind)),
        Some(("remap", "percent")) => percentage(|| remap_cached(context), remap_bypass),
        Some(("remap", "cached")) => median(UNMAPS, || remap_cached(context)),
        Some(("remap", _)) => median(UNMAPS, remap_bypass),
        _ => registering(0, || hit(context, workload, count)),
    }
}

fn hit(context: &Context, workload: &str, count: usize) -> f64 {
    let same = |index: usize| {
        move || (0..HITS).for_each(|_| use_buffer(context, ARENA + index * SMALL.1, SMALL.0))
    };
    let mut carried = Random::SEEDED;
    match workload {
        "hit_hot" => median(HITS, || timed(same(count / 2))),
        "hit_batch" => {
            let requests: Vec<_> = (0..32)
                .map(|index| Request::new(ARENA + index * SMALL.1, SMALL.0, ACCESS))
                .collect();
            median(HITS, || {
                timed(|| {
                    (0..HITS / 32)
                        .for_each(|_| drop(black_box(context.pin_batch(&requests).unwrap())))
                })
            })
        }
        "hit_same_2" => median_of_two(Workers::Threads, HITS, |_| same(0)),
        "hit_disjoint_2" => {
            median_of_two(Workers::Threads, HITS, |worker| same(worker * (count - 1)))
        }
        "hit_window" => {
            #[inline(always)]
            fn lease(context: &Context, place: usize) -> Option<pindown::Lease<'_>> {
                let address = ptr::without_provenance(ARENA + place * SMALL.1);
                Some(black_box(context).pin(address, SMALL.0, ACCESS).unwrap())
            }
            let mut held: [_; WINDOW] = std::array::from_fn(|place| lease(context, place));
            let mut replace = |place: usize| {
                held[place] = None;
                held[place] = lease(context, place);
            };
            median(HITS, || timed(|| (0..HITS).for_each(|index| replace(index % WINDOW))))
        }
        "hit_random" => median(HITS, || {
            timed(|| {
                let mut random = carried;
                for _ in 0..HITS {
                    use_buffer(context, ARENA + below(random.next(), count) * SMALL.1, SMALL.0);
                }
                carried = random;
            })
        }),
        "hit_interior" => median(HITS, || {
            timed(|| {
                let mut random = carried;
                for _ in 0..HITS {
                    let r = random.next();
                    use_buffer(
                        context,
                        ARENA + below(r, count) * LARGE.1 + (r & 63) as usize * KIB,
                        KIB,
                    );
                }
                carried = random;
            })
        }),
        _ => panic!("unknown workload {workload}"),
    }
}

/// The time of a `futex` call that wakes nobody through libc's hooked `syscall`, as a share of the
/// time through a function that is not hooked.
fn futex_percent() -> f64 {
    const CALLS: usize = 2000;
    let word = 0_u32;
    let [word, wake] = [
        (&raw const word).expose_provenance(),
        (libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG) as usize,
    ];
    // SAFETY: the call only reads the word's address.
    let hooked = || _ = unsafe { libc::syscall(libc::SYS_futex, word, wake, 1) };
    // SAFETY: as above.
    let bare = || _ = unsafe { unhooked(libc::SYS_futex, [word, wake, 1, 0, 0]) };
    percentage(
        || timed(|| (0..CALLS).for_each(|_| hooked())),
        || timed(|| (0..CALLS).for_each(|_| bare())),
    )
}

/// The least that a hit can do: read a page's entry, and then the line that it names.
fn two_loads(count: usize) -> f64 {
    pin_to(0);
    let index: Vec<_> = (0..2 * count as u32).map(|page| page / 2).collect();
    let (regions, mut random) = (vec![[1_u64; 8]; count], Random::SEEDED);
    let mut key = || regions[index[2 * below(random.next(), count)] as usize][0];
    median(HITS, || timed(|| _ = black_box((0..HITS).map(|_| key()).sum::<u64>())))
}

fn miss_evict(context: &Context, count: usize) -> f64 {
    map_at(ARENA, 4 * count * SMALL.1);
    let mut addresses = (0..4 * count).cycle().map(|index| ARENA + index * SMALL.1);
    median(MISSES, || {
        let work = || {
            addresses
                .by_ref()
                .take(MISSES)
                .for_each(|address| use_buffer(context, address, SMALL.0))
        };
        let sample = registering(MISSES, || timed(work));
        assert!(REGISTERED.load(Relaxed) - DEREGISTERED.load(Relaxed) <= count);
        sample
    })
}

/// Goes 50 times round a tenth more buffers than the cache holds.
fn cycle_hit_percent(context: &Context, count: usize) -> f64 {
    let buffers = count + count / 10;
    map_at(ARENA, buffers * SMALL.1);
    (0..50 * buffers)
        .for_each(|step| use_buffer(context, ARENA + step % buffers * SMALL.1, SMALL.0));
    100.0 - 100.0 * REGISTERED.load(Relaxed) as f64 / (50 * buffers) as f64
}

fn unmap(context: &Context, kind: &str) -> Sample {
    let addresses = || (0..UNMAPS).map(|index| SCRATCH + index * LARGE.1);
    let (is_cached, is_bypass) = (kind == "cached", kind == "bypass");
    // This fails if an unmap of the previous repetition went unnoticed.
    registering(if is_cached { UNMAPS } else { 0 }, || {
        for address in addresses() {
            map_at(address, LARGE.0);
            if is_cached {
                use_buffer(context, address, LARGE.0);
            }
        }
    });
    timed(|| addresses().for_each(|address| unmap_large(address, is_bypass)))
}

fn remap_cached(context: &Context) -> Sample {
    let cycle = |_| {
        map_at(SCRATCH, LARGE.0);
        use_buffer(context, SCRATCH, LARGE.0);
        unmap_large(SCRATCH, false);
    };
    registering(UNMAPS, || timed(|| (0..UNMAPS).for_each(cycle)))
}

fn remap_bypass() -> Sample {
    let cycle = |_| {
        // SAFETY: as in `map_at`.
        let mapped = unsafe {
            unhooked(
                libc::SYS_mmap,
                [SCRATCH, LARGE.0, READ_WRITE as _, MAP_FLAGS as _, usize::MAX],
            )
        };
        assert_eq!(mapped, SCRATCH);
        unmap_large(SCRATCH, true);
    };
    timed(|| (0..UNMAPS).for_each(cycle))
}
