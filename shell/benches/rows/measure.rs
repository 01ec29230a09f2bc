//! Timing and random numbers, to the method of `../peers/bench.h`.

use std::sync::Mutex;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{mem, thread};

pub(crate) const KIB: usize = 1 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) const SEEDED: Self = Self(0x9E37_79B9_7F4A_7C15);

    #[inline(always)]
    pub(crate) fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }
}

#[inline(always)]
pub(crate) fn below(random: u64, bound: usize) -> usize {
    (((random >> 32) * bound as u64) >> 32) as usize
}

/// Pins the calling thread to the `nth` processor that the process started with.
pub(crate) fn pin_to(nth: usize) {
    static ALLOWED: OnceLock<Vec<usize>> = OnceLock::new();
    // SAFETY: zeros are an empty set, and every call is given the set's true size.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        let allowed = ALLOWED.get_or_init(|| {
            assert_eq!(libc::sched_getaffinity(0, size_of_val(&set), &mut set), 0);
            (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
        });
        libc::CPU_ZERO(&mut set);
        libc::CPU_SET(*allowed.get(nth).expect("enough processors for this workload"), &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    start: Instant,
    end: Instant,
    is_clean: bool,
}

fn preemptions() -> libc::c_long {
    // SAFETY: zeros are a valid `rusage`, which the call fills.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}

#[inline(never)]
pub(crate) fn timed(work: impl FnOnce()) -> Sample {
    let (before, start) = (preemptions(), Instant::now());
    work();
    Sample { start, end: Instant::now(), is_clean: preemptions() == before }
}

/// The median time of one of the `operations` in a repetition, in nanoseconds.
pub(crate) fn median(operations: usize, mut repetition: impl FnMut() -> Sample) -> f64 {
    repetition();
    let deadline = Instant::now() + Duration::from_secs(2);
    let (mut all, mut clean) = (Vec::new(), Vec::new());
    while clean.len() < 21 && all.len() < 200 && (all.len() < 5 || Instant::now() < deadline) {
        let sample = repetition();
        all.push(sample.end - sample.start);
        clean.extend(sample.is_clean.then_some(sample.end - sample.start));
    }
    let mut times = if clean.len() >= 5 { clean } else { all };
    times.sort();
    times[times.len() / 2].as_nanos() as f64 / operations as f64
}

/// The time of `repetition` as a percentage of `baseline`'s, from pairs that run in turn.
pub(crate) fn percentage(repetition: impl Fn() -> Sample, baseline: impl Fn() -> Sample) -> f64 {
    let time = |sample: Sample| sample.end - sample.start;
    let mut shares =
        [(); 101].map(|()| 100.0 * time(repetition()).div_duration_f64(time(baseline())));
    shares.sort_by(f64::total_cmp);
    shares[shares.len() / 2]
}

/// Moves `value` to where a forked child sees it too.
pub(crate) fn shared<T: Sync>(value: T) -> &'static T {
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping that is large enough, and is never unmapped.
    unsafe {
        let place = libc::mmap(
            std::ptr::null_mut(),
            size_of::<T>(),
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        );
        assert_ne!(place, libc::MAP_FAILED);
        place.cast::<T>().write(value);
        &*place.cast()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Workers {
    Threads,
    Processes,
}

/// The median time of one operation, for two workers that start together. `worker` prepares one and
/// returns its repetition.
pub(crate) fn median_of_two<W: FnMut()>(
    workers: Workers,
    operations: usize,
    worker: impl Fn(usize) -> W + Sync,
) -> f64 {
    // The mutex is never contended, so it works between processes too.
    let (arrivals, stop, second) =
        shared((AtomicUsize::new(0), AtomicBool::new(false), Mutex::new(None)));
    let meet = || {
        // AcqRel and Acquire: the meeting orders everything else, so `stop` can be relaxed.
        let target = (arrivals.fetch_add(1, AcqRel) | 1) + 1;
        while arrivals.load(Acquire) < target {}
    };
    let be_second = || {
        pin_to(1);
        let mut work = worker(1);
        meet();
        while !stop.load(Relaxed) {
            let sample = timed(&mut work);
            *second.lock().unwrap() = Some(sample);
            meet();
            meet();
        }
    };
    thread::scope(|scope| {
        match workers {
            Workers::Threads => drop(scope.spawn(be_second)),
            // SAFETY: this process has one thread, and the child never returns.
            Workers::Processes => unsafe {
                if libc::fork() == 0 {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    be_second();
                    libc::_exit(0);
                }
            },
        }
        let mut work = worker(0);
        let result = median(operations, || {
            meet();
            let a = timed(&mut work);
            meet();
            let b: Sample = second.lock().unwrap().expect("the second worker's sample");
            let (start, end) = (a.start.min(b.start), a.end.max(b.end));
            // A worker that left the meeting late ran alone for a while.
            let is_together = (a.start.max(b.start) - start) * 20 <= end - start;
            Sample { start, end, is_clean: a.is_clean && b.is_clean && is_together }
        });
        stop.store(true, Relaxed);
        meet();
        // SAFETY: it writes nothing, and fails at once if there is no child.
        unsafe { libc::wait(std::ptr::null_mut()) };
        result
    })
}

/// The growth of resident anonymous memory during `work`, in bytes.
pub(crate) fn resident_growth(work: impl FnOnce()) -> f64 {
    let resident = || {
        let text = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * KIB as f64
    };
    // SAFETY: it only sets a flag of this process.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    let before = resident();
    work();
    resident() - before
}
