//! Which regions stay when not all fit: the cache's hits beside those of a plain clock.

use std::collections::VecDeque;

use pindown_core::cache::Config;
use pindown_core::{Access, PageSize};
use pindown_models::rig::{Scripted, lasting_cache, reader};

/// The percentage of hits. Buffer `n` has `pages(n)` pages, and the last `held` leases stay held.
fn hits_of(config: Config, held: usize, pages: fn(usize) -> usize, uses: &[usize]) -> f64 {
    let (cache, mut leases) = (lasting_cache(Scripted(|_| Ok(())), config), VecDeque::new());
    for &buffer in uses {
        let lease =
            cache.pin(reader(0), (1 + buffer) * (17 << 12), pages(buffer) << 12, Access::empty());
        leases.push_back(lease.unwrap());
        (leases.len() > held).then(|| leases.pop_front());
    }
    100.0 * cache.statistics().unwrap().hits as f64 / uses.len() as f64
}

fn regions(room: usize) -> Config {
    Config::new(PageSize::KIB_4, room, usize::MAX)
}

fn hits(room: usize, uses: &[usize]) -> f64 {
    hits_of(regions(room), 0, |_| 1, uses)
}

/// The hits of a cache that always evicts the oldest, but gives a second chance.
fn hits_of_a_clock(room: usize, uses: &[usize]) -> f64 {
    let (mut clock, mut hits) = (VecDeque::new(), 0);
    let mut was_hit = vec![None; uses.iter().max().unwrap() + 1];
    for &buffer in uses {
        if let Some(bit) = &mut was_hit[buffer] {
            (*bit, hits) = (true, hits + 1);
            continue;
        }
        while clock.len() == room {
            let oldest: usize = clock.pop_front().unwrap();
            was_hit[oldest] = was_hit[oldest].filter(|&bit| bit).map(|_| false);
            clock.extend(was_hit[oldest].map(|_| oldest));
        }
        was_hit[buffer] = Some(false);
        clock.push_back(buffer);
    }
    100.0 * f64::from(hits) / uses.len() as f64
}

fn rounds(buffers: std::ops::Range<usize>, count: usize) -> Vec<usize> {
    (0..count).flat_map(|_| buffers.clone()).collect()
}

/// `count` uses, each made from its number and a seeded fraction.
fn drawn(count: usize, pick: impl Fn(usize, f64) -> usize) -> Vec<usize> {
    let mut state = 0x9E37_79B9_7F4A_7C15_u64;
    let draw = |step| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        pick(step, (state >> 11) as f64 / (1_u64 << 53) as f64)
    };
    (0..count).map(draw).collect()
}

#[test]
fn a_loop_that_is_too_large_keeps_most_of_what_fits() {
    for (room, buffers, least) in [
        (10, 11, 75.0),
        (100, 110, 80.0),
        (1000, 1001, 90.0),
        (1000, 1100, 85.0),
        (1000, 1500, 60.0),
    ] {
        let uses = rounds(0..buffers, 50);
        assert_eq!(hits_of_a_clock(room, &uses), 0.0);
        let found = hits(room, &uses);
        assert!(found >= least, "{found}% of {buffers} in {room}");
    }
}

#[test]
fn so_does_one_with_leases_in_flight_sizes_that_differ_or_buffers_used_twice() {
    let uses = rounds(0..1100, 50);
    let twice: Vec<_> = uses.iter().flat_map(|&it| [it; 2]).collect();
    let bytes = Config::new(PageSize::KIB_4, 2000, 8500 << 12);
    let found = [
        hits_of(regions(1000), 8, |_| 1, &uses),
        hits_of(regions(1000), 40, |_| 1, &uses),
        hits_of(bytes, 0, |buffer| 1 + buffer * 7 % 16, &uses),
        2.0 * hits(1000, &twice) - 100.0,
    ];
    assert!(found.iter().all(|&it| it >= 75.0), "{found:?}");
}

#[test]
fn a_scan_of_four_times_the_room_only_misses() {
    assert_eq!(hits(1024, &rounds(0..4096, 10)), 0.0);
}

#[test]
fn what_a_loop_has_stopped_using_goes() {
    let first = rounds(0..1100, 10);
    for later in [0..500, 600..1100, 300..800, 2000..2900] {
        let (len, uses) = (later.len(), [first.clone(), rounds(later, 100)].concat());
        let misses = |uses: &[usize]| (100.0 - hits(1000, uses)) / 100.0 * uses.len() as f64;
        // Nothing misses in the second half.
        let half = &uses[..first.len() + 50 * len];
        assert_eq!(misses(&uses).round(), misses(half).round());
    }
}

#[test]
fn other_patterns_lose_no_hits() {
    for room in [16, 100, 1000] {
        let (count, scale) = (100 * room.max(300), room as f64);
        let back_and_forth =
            |len: usize| drawn(count, move |step, _| (step % (2 * len)).abs_diff(len));
        let patterns = [
            ("skewed", drawn(count, |_, it| (10.0 * scale).powf(it) as usize)),
            ("skewed, and nearly fitting", drawn(count, |_, it| (1.3 * scale * it * it) as usize)),
            ("uniform", drawn(count, |_, it| (1.2 * scale * it) as usize)),
            ("sliding", drawn(count, |step, it| step / 10 + (0.8 * scale * it) as usize)),
            (
                "sliding, and too wide",
                drawn(count, |step, it| step / 10 + (1.2 * scale * it) as usize),
            ),
            ("sliding loop", drawn(count, |step, _| step / room * 3 + step % (room * 9 / 10))),
            ("back and forth", back_and_forth(room * 3 / 2)),
            (
                "phases",
                drawn(count, |step, _| step / (5 * room) % 3 * room + step % (room * 3 / 4)),
            ),
        ];
        for (name, uses) in patterns {
            let [ours, plain] = [hits, hits_of_a_clock].map(|count| count(room, &uses));
            assert!(ours >= plain - 0.2, "{name} in {room}: {ours}% and not {plain}%");
        }
    }
}
