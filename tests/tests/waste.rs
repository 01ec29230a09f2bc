//! Memory in use bounds memory pinned, and a refusal says what could help.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{ptr, thread};

use pindown::{
    Access, CacheError, Context, Device, DeviceError, Hints, Keys, Monitor, Registrar, Request,
    Route, Settings, Span,
};
use pindown_tests::{Buffer, Numbering, numbering, page, under};

const MIB: usize = 1 << 20;

fn budget(max_bytes: usize) -> Settings {
    let mut settings = under(Monitor::Manual);
    settings.max_bytes = Some(max_bytes);
    settings
}

/// Numbers the regions that its function lets through.
struct Filtered<F>(F, AtomicU64);

impl<F: Fn(Span) -> Result<(), DeviceError> + Sync> Registrar for Filtered<F> {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        self.0(pages).map(|()| Keys::numbered(self.1.fetch_add(1, SeqCst)))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }
}

fn filtered(
    settings: &Settings,
    filter: impl Fn(Span) -> Result<(), DeviceError> + Send + Sync + 'static,
) -> Context {
    Context::with_device(Device::custom(Filtered(filter, 0.into())), settings).unwrap()
}

/// A context whose registrations take long enough for other threads to catch up.
fn slow(settings: &Settings) -> Context {
    filtered(settings, |_| {
        thread::sleep(Duration::from_millis(3));
        Ok(())
    })
}

fn together<T>(threads: usize, work: impl Fn() -> T + Sync) {
    let meeting = Barrier::new(threads);
    let take_part = || {
        meeting.wait();
        let _held = work();
        meeting.wait();
    };
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(take_part)));
}

fn peak(context: &Context) -> usize {
    context.statistics().unwrap().cache.peak_bytes
}

#[test]
fn threads_that_find_the_pool_full_together_grow_it_once() {
    for size in [1000, 64 << 10, MIB] {
        let context = slow(&budget(4096 * MIB));
        let pool = context.pool(&Hints::default()).unwrap();
        together(32, || (0..MIB / size).map(|_| pool.block(size).unwrap()).collect::<Vec<_>>());
        assert!(peak(&context) <= 2 * 32 * MIB + 8 * MIB, "{size}: {}", peak(&context));
    }
}

#[test]
fn a_block_that_keeps_growing_leaves_no_trail_of_chunks() {
    let context = numbering(&budget(4096 * MIB));
    let (pool, mut block) = (context.pool(&Hints::default()).unwrap(), ptr::null_mut());
    for size in (1..=96).map(|step| step * MIB / 4) {
        // SAFETY: the block is the test's own.
        block = unsafe { pool.reallocate(block, size, 1) }.unwrap().as_ptr();
    }
    assert!(peak(&context) <= 3 * 24 * MIB + 8 * MIB, "{}", peak(&context));
}

#[test]
fn a_pool_gives_empty_chunks_back_until_it_learns_that_they_are_wanted_again() {
    for size in [4000, MIB] {
        let context = numbering(&budget(4096 * MIB));
        let pool = context.pool(&Hints::default()).unwrap();
        let cycle = || {
            drop((0..48 * MIB / size).map(|_| pool.block(size).unwrap()).collect::<Vec<_>>());
            context.statistics().unwrap().cache
        };
        let left = cycle().bytes;
        assert!(left <= 16 * MIB, "{size}: {left}");
        let [.., learnt] = [(); 4].map(|()| cycle().misses);
        assert_eq!(cycle().misses, learnt);
    }
}

#[test]
fn above_64_mib_a_pool_wastes_at_most_15_percent() {
    let sizes: [fn(usize) -> usize; 6] = [
        |_| 25 * MIB + 1000,
        |_| 1100 << 10,
        |count| (MIB + count * 9000) / 2,
        |count| 8 * MIB + count * count * MIB / 4,
        |count| 1 + count * 2_654_435_761 % (3 * MIB),
        |count| 4096 + count * 2_654_435_761 % 60_000,
    ];
    for (index, size) in sizes.into_iter().enumerate() {
        let context = numbering(&budget(4096 * MIB));
        let (pool, mut blocks, mut used) = (context.pool(&Hints::default()).unwrap(), vec![], 0);
        let is_tight = |used: usize| {
            used < 64 * MIB || context.statistics().unwrap().cache.bytes <= used / 100 * 115
        };
        while used < 200 * MIB {
            let size = size(blocks.len());
            blocks.push((pool.block(size).unwrap(), size));
            used += size;
            assert!(is_tight(used), "{index}: {used} of {}", peak(&context));
        }
        while let Some((block, size)) = blocks.pop().filter(|it| it.1 > MIB) {
            drop(block);
            used -= size;
            assert!(index == 4 || is_tight(used), "{index}: {used} after frees");
        }
    }
}

#[test]
fn a_pool_has_its_own_limit_and_keeps_its_reserve() {
    let (context, buffer) = (numbering(&budget(16 * MIB)), Buffer::new(13 * MIB / page()));
    let pool = context.pool(&"max_bytes=8m, reserve=4m".parse().unwrap()).unwrap();
    let held = || pool.statistics().unwrap().chunk_bytes;
    assert_eq!(held(), 4 * MIB);
    assert_eq!(std::iter::from_fn(|| pool.block(MIB).ok()).collect::<Vec<_>>().len(), 8);
    assert!(matches!(buffer.pin(&context), Err(CacheError::NoRoom { .. })) && held() == 4 * MIB);
    let error = context.pool(&"max_bytes=1m, reserve=2m".parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("lower the hint reserve"), "{error}");
}

#[test]
fn a_pool_whose_threads_have_kept_blocks_of_every_size_leaves_room_for_a_pin() {
    let (context, buffer) = (numbering(&budget(8 * MIB)), Buffer::new(5 * MIB / page()));
    let pool = context.pool(&Hints::default()).unwrap();
    let survivor = |step: usize| {
        let size = (4 + step % 4) << (step / 4 + 4);
        (0..(256 << 10) / size).map(|_| pool.block(size).unwrap()).collect::<Vec<_>>().pop()
    };
    let _blocks: Vec<_> = (0..44).map(survivor).collect();
    drop(buffer.pin(&context).unwrap());
}

#[test]
fn a_small_pool_leaves_a_small_budget_to_ordinary_pins() {
    let (context, buffer) = (numbering(&budget(8 * MIB)), Buffer::new(7 * MIB / page()));
    let pool = context.pool(&Hints::default()).unwrap();
    together(8, || pool.block(100).unwrap());
    let _blocks = [64, 1000, 30_000].map(|size| pool.block(size).unwrap());
    drop(buffer.pin(&context).unwrap());
}

#[test]
fn leased_pieces_of_an_array_fit_wherever_they_would_without_a_cache() {
    const PIECE: usize = 250_000;
    let (context, array) = (numbering(&budget(8 * MIB)), Buffer::new(8 * MIB / page()));
    let pin = |index| context.pin(array.at(0).wrapping_add(index * PIECE), PIECE, Access::empty());
    let fitting = 8 * MIB / (PIECE + 2 * page());
    for _ in 0..3 {
        drop((0..fitting).map(pin).collect::<Result<Vec<_>, _>>().unwrap());
    }
}

#[test]
fn threads_that_miss_on_one_buffer_together_leave_one_region() {
    let (context, buffer) = (slow(&budget(MIB)), Buffer::new(MIB / page()));
    together(16, || buffer.pin(&context).unwrap());
    let statistics = context.statistics().unwrap().cache;
    assert_eq!((statistics.peak_regions, statistics.misses.total()), (1, 1));
}

#[test]
fn a_miss_on_one_rail_releases_freed_memory_on_the_others() {
    let rails = [(); 2].map(|()| Device::custom(Numbering::new()));
    let context = Context::with_rails(rails, &budget(usize::MAX)).unwrap();
    let [freed, next] = [(); 2].map(|()| Buffer::new(1));
    drop(context.pin_on(1, freed.at(0), 1, Access::empty()).unwrap());
    context.invalidate(freed.at(0), 1);
    drop(next.pin(&context).unwrap());
    assert_eq!(context.statistics().unwrap().rails[1].regions, 0);
}

#[test]
fn a_refusal_is_retryable_only_if_a_lease_is_in_the_way() {
    let (context, buffer) = (numbering(&budget(4 * MIB)), Buffer::new(4 * MIB / page()));
    let pin = |len| context.pin(buffer.at(0), len, Access::empty());
    let _block = context.allocate(2 * MIB, &Hints::default()).unwrap();
    assert!(
        matches!(pin(3 * MIB), Err(error @ CacheError::NoRoom { .. }) if !error.is_retryable())
    );
    let lease = context.pin_uncached(buffer.at(0), MIB, Access::empty()).unwrap();
    assert!(!pin(3 * MIB).unwrap_err().is_retryable());
    assert!(pin(3 * MIB / 2).unwrap_err().is_retryable());
    drop(lease);
    drop(pin(3 * MIB / 2).unwrap());

    let full = filtered(&budget(usize::MAX), |_| Err(DeviceError::OutOfResources));
    assert!(!buffer.pin(&full).unwrap_err().is_retryable());
}

#[test]
fn a_batch_that_is_in_its_own_way_is_not_retryable() {
    let (context, buffer) = (numbering(&budget(4 * MIB)), Buffer::new(8 * MIB / page()));
    let piece = |index| Request::new(buffer.at(0).addr() + index * MIB, MIB, Access::empty());
    let refusal = |pieces: &[usize]| {
        context.pin_batch(&pieces.iter().copied().map(piece).collect::<Vec<_>>()).unwrap_err()
    };
    assert!(!refusal(&[0, 1, 2, 3, 4]).is_retryable());
    let _lease = context.pin(buffer.at(0).wrapping_add(7 * MIB), MIB, Access::empty()).unwrap();
    assert!(refusal(&[0, 0, 1, 1, 2, 3]).is_retryable());
}

#[test]
fn a_message_that_the_registrar_refuses_whole_goes_as_fragments() {
    let buffer = Buffer::new(8 * MIB / page());
    for cause in [DeviceError::OutOfResources, DeviceError::Other(libc::EINVAL)] {
        let refuse = move |pages: Span| if pages.len() > 2 * MIB { Err(cause) } else { Ok(()) };
        let context = filtered(&budget(usize::MAX), refuse);
        let route = context.route(buffer.at(0), 8 * MIB, Access::REMOTE_READ).unwrap();
        assert!(matches!(route, Route::Pipelined(_)), "{cause:?}");
    }
}

#[test]
fn a_registrar_that_panics_leaves_nothing_charged() {
    let panics = Arc::new(AtomicBool::new(true));
    let flag = Arc::clone(&panics);
    let mut settings = budget(MIB);
    settings.max_regions = Some(1);
    let context = filtered(&settings, move |_| match flag.load(SeqCst) {
        true => resume_unwind(Box::new(())),
        false => Ok(()),
    });
    let buffer = Buffer::new(MIB / page());
    let calls: [&dyn Fn() -> bool; 3] = [
        &|| buffer.pin(&context).is_ok(),
        &|| context.pin_uncached(buffer.at(0), MIB, Access::empty()).is_ok(),
        &|| context.pool(&Hints::default()).unwrap().block(MIB).is_ok(),
    ];
    for call in calls {
        panics.store(true, SeqCst);
        (0..20).for_each(|_| assert!(catch_unwind(AssertUnwindSafe(call)).is_err()));
        panics.store(false, SeqCst);
        assert!(call());
    }
}

#[test]
fn a_pool_can_lend_its_key_to_pins_with_fewer_rights() {
    let context = numbering(&budget(64 * MIB));
    for (hint, is_lent) in [("off", false), ("on", true)] {
        let hints = format!("access=remote_read+remote_write,widen_rights={hint}");
        let block = context.allocate(100, &hints.parse().unwrap()).unwrap().as_ptr();
        let keys = context.pin(block, 100, Access::REMOTE_READ).unwrap().keys();
        assert_eq!(keys == context.find(block).unwrap().keys[0], is_lent);
    }
}
