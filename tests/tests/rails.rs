//! Choosing rails, splitting a message, and the pipeline.

use std::ptr;

use pindown::{
    Access, Backend, CacheError, Choice, Context, Device, DeviceError, Keys, Monitor, Rail,
    RailKey, Registrar, Route, Span,
};
use pindown_tests::{Numbering, settings};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// No registrar here touches memory.
const BUFFER: *const u8 = ptr::without_provenance(256 * MIB);
const READ: Access = Access::REMOTE_READ;

struct Broken;

impl Registrar for Broken {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, DeviceError> {
        Err(DeviceError::Other(5))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        unreachable!()
    }
}

fn rail(bandwidth: u32) -> Rail {
    let mut rail = Rail::from(Device::custom(Numbering::new()));
    rail.link.bandwidth = bandwidth;
    rail
}

fn try_open(
    rails: impl IntoIterator<Item = Rail>,
    changes: &str,
) -> Result<Context, pindown::Error> {
    let mut settings = settings(Backend::Auto, Monitor::Manual);
    settings.apply(&format!("max_bytes=unlimited,max_regions=1000,page_size=64k,{changes}"))?;
    Context::with_rails(rails, &settings)
}

fn open(rails: impl IntoIterator<Item = Rail>, changes: &str) -> Context {
    try_open(rails, changes).unwrap()
}

/// The rail and the length of each piece.
fn plan(context: &Context, len: usize) -> Vec<(usize, usize)> {
    let Choice::Rails(plan) = context.choose_rails(BUFFER, len, READ).unwrap() else {
        panic!("no rail was chosen for {len} bytes");
    };
    plan.pieces().map(|piece| (piece.rail, piece.len as usize)).collect()
}

fn registrations(context: &Context) -> u64 {
    context.statistics().unwrap().rails.iter().map(|rail| rail.misses.total()).sum()
}

/// The rail and the length of each fragment. There are none if the message goes whole.
fn fragments(context: &Context, offset: usize, len: usize) -> Vec<(usize, usize)> {
    let route = context.route(BUFFER.wrapping_add(offset), len, READ).unwrap();
    let Route::Pipelined(mut pipeline) = route else {
        return Vec::new();
    };
    let mut all = Vec::new();
    while let Some(piece) = pipeline.next_fragment().unwrap() {
        pipeline.complete(piece.offset).unwrap();
        all.push((piece.rail, piece.len as usize));
    }
    all
}

#[test]
fn bytes_go_by_bandwidth_with_the_heaviest_rail_first_and_the_leftovers() {
    let context = open([100, 400, 200].map(rail), "");
    assert_eq!(plan(&context, 700_005), [(1, 400_004), (2, 200_001), (0, 100_000)]);
    assert_eq!(plan(&context, 14_000), [(1, 8000), (2, 6000)]);
    assert_eq!(plan(&context, 8000), [(1, 8000)]);
    let mut even = plan(&open([100, 0, 300].map(rail), ""), 3 * MIB);
    even.sort();
    assert_eq!(even, [(0, MIB), (1, MIB), (2, MIB)]);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn no_piece_exceeds_the_port_or_32_bits() {
    let mut wide = rail(u32::MAX);
    wide.link.max_piece = u32::MAX;
    assert_eq!(plan(&open([wide], ""), (4 << 30) + 1), [(0, u32::MAX as usize), (0, 2)]);
    assert_eq!(plan(&open([rail(1)], ""), (2 << 30) + 1), [(0, 1 << 30), (0, 1 << 30), (0, 1)]);
}

#[test]
fn four_rails_serve_a_message_and_the_load_goes_round() {
    let (context, mut loads) = (open([100; 6].map(rail), ""), [0; 6]);
    for _ in 0..6 {
        let pieces = plan(&context, MIB);
        assert_eq!(pieces.len(), 4);
        pieces.iter().for_each(|&(rail, len)| loads[rail] += len);
    }
    assert_eq!((loads, registrations(&context)), ([MIB; 6], 6));
    assert_eq!(plan(&open([100; 6].map(rail), "max_rdma_per_request=2"), MIB).len(), 2);
}

#[test]
fn a_rail_that_fails_is_skipped_and_one_without_keys_always_serves() {
    let broken = || Rail::from(Device::custom(Broken));
    let context = open([broken(), rail(1), Rail::keyless(1)], "");
    let Ok(Choice::Rails(plan)) = context.choose_rails(BUFFER, MIB, READ) else { panic!() };
    let mut keyed: Vec<_> = plan.pieces().map(|piece| (piece.rail, piece.key.is_some())).collect();
    keyed.sort();
    assert_eq!(keyed, [(1, true), (2, false)]);
    assert!(matches!(
        [0, 1, 2].map(|rail| context.pin_on(rail, BUFFER, 1, READ)),
        [Err(_), Ok(RailKey::Leased(_)), Ok(RailKey::NotNeeded)]
    ));
    assert!(matches!(
        open([broken()], "").route(BUFFER, MIB, READ),
        Err(CacheError::Register { .. })
    ));
    let tight = open([broken(), rail(1), rail(1)], "max_bytes=8m");
    assert!((0..3).all(|_| self::plan(&tight, 6 * MIB) == [(1, 6 * MIB)]));
    assert_eq!(context.route(BUFFER, 0, READ).err(), Some(CacheError::Empty));
    assert!(try_open([Rail::keyless(1), rail(1)], "").is_err());
    assert!(
        ["max_rdma_per_request=5", "pipeline_depth=17", "fragment_size=0"]
            .iter()
            .all(|it| try_open([rail(1)], it).is_err())
    );
}

#[test]
fn without_leave_pinned_less_than_half_of_the_bandwidth_is_not_worth_using() {
    let context = open([200, 100, 300].map(rail), "leave_pinned=off");
    assert!(matches!(context.choose_rails(BUFFER, MIB, READ), Ok(Choice::Unregistered)));
    assert!(matches!(context.pin_tightest(0, BUFFER, MIB, READ), Ok(RailKey::Unregistered)));
    let _first = context.pin_on(0, BUFFER, MIB, READ).unwrap();
    assert!(matches!(context.choose_rails(BUFFER, MIB, READ), Ok(Choice::TooLittleBandwidth)));
    let _second = context.pin_on(1, BUFFER, MIB, READ).unwrap();
    assert_eq!(
        (plan(&context, 3 * 65_536), registrations(&context)),
        (vec![(0, 131_072), (1, 65_536)], 2)
    );
}

#[test]
fn the_tightest_region_is_found_or_made() {
    let context = open([rail(1)], "");
    for len in [MIB, 2 * MIB, 4 * MIB] {
        drop(context.pin_persistent(BUFFER.wrapping_sub(len / 4), len, READ).unwrap());
    }
    let found =
        |len| context.pin_tightest(0, BUFFER, len, READ).unwrap().lease().unwrap().region().len();
    assert_eq!([1, MIB, 2 * MIB, 5 * MIB].map(found), [MIB, 2 * MIB, 4 * MIB, 5 * MIB]);
}

#[test]
fn a_message_goes_whole_if_it_may_and_fits_and_otherwise_as_fragments() {
    let context = open([1, 1].map(rail), "max_bytes=8m");
    assert_eq!((plan(&context, 4 * MIB).len(), fragments(&context, 0, 4 * MIB).len()), (2, 0));
    for _ in 0..4 {
        assert_eq!(plan(&context, 6 * MIB), [(0, 6 * MIB)]);
    }
    assert_eq!(registrations(&context), 3);
    assert_eq!(fragments(&context, 0, 64 * MIB).len(), 64);

    let context = open([1, 1].map(rail), "leave_pinned=off");
    assert_eq!(
        (fragments(&context, 0, 256 * KIB).len(), fragments(&context, 0, 256 * KIB + 1).len()),
        (0, 1)
    );
    assert_eq!(
        context.statistics().unwrap().rails.iter().map(|rail| rail.regions).sum::<usize>(),
        0
    );
}

#[test]
fn cached_fragments_come_up_again_wherever_a_message_starts() {
    for leave_pinned in ["auto", "off"] {
        let context = open(
            [1, 1].map(rail),
            &format!("leave_pinned_pipeline=on,leave_pinned={leave_pinned}"),
        );
        assert_eq!(
            fragments(&context, 100 * KIB, 3 * MIB),
            [(0, 924 * KIB), (1, MIB), (0, MIB), (1, 100 * KIB)]
        );
        assert_eq!(fragments(&context, MIB + 5, 2 * MIB), [(1, MIB - 5), (0, MIB), (1, 5)]);
        let statistics = context.statistics().unwrap();
        assert_eq!((registrations(&context), statistics.leave_pinned), (4, false));
        assert_eq!(
            statistics.rails.iter().map(|rail| rail.bytes).sum::<usize>(),
            3 * MIB + 64 * KIB
        );
        context.invalidate(BUFFER.wrapping_add(MIB), 1);
        assert_eq!((fragments(&context, MIB, 2 * MIB).len(), registrations(&context)), (2, 5));
    }
    let statistics =
        open([rail(1)], "leave_pinned_pipeline=on,leave_pinned=on").statistics().unwrap();
    assert!(
        statistics.leave_pinned
            && !statistics.leave_pinned_pipeline
            && statistics.fallbacks[0].contains("wins")
    );
    assert!(
        try_open([rail(1)], "leave_pinned_pipeline=on,monitor=none")
            .unwrap_err()
            .to_string()
            .contains("working monitor")
    );
}

#[test]
fn an_added_rail_takes_its_share_and_a_zero_based_one_gives_offsets() {
    let (context, mut added) = (open([rail(100)], ""), rail(100));
    added.link.is_zero_based = true;
    assert_eq!(plan(&context, MIB), [(0, MIB)]);
    assert_eq!(context.add_rail(added), Ok(1));
    let message = BUFFER.wrapping_add(100);
    let Route::Direct(whole) = context.route(message, MIB, READ).unwrap() else { panic!() };
    let origins = [0, BUFFER.addr()];
    for piece in whole.pieces() {
        assert_eq!(piece.len as usize, MIB / 2);
        assert_eq!(
            piece.remote_address as usize,
            message.addr() + piece.offset - origins[piece.rail]
        );
    }

    assert_eq!(context.add_rail(Rail::keyless(100)), Ok(2));
    assert!(context.add_rail(rail(100)).unwrap_err().to_string().contains("cannot follow"));
    (3..32).for_each(|number| assert_eq!(context.add_rail(Rail::keyless(1)), Ok(number)));
    assert!(context.add_rail(Rail::keyless(1)).unwrap_err().to_string().contains("1 to 32 rails"));
    assert!(!context.evict(1).unwrap() && context.evict(2).is_err());
    drop(whole);
    assert!(context.evict(1).unwrap() && !context.evict(1).unwrap());
}

#[test]
fn an_added_rail_hears_of_releases() {
    pindown_tests::isolated(|| {
        let context = pindown_tests::numbering(&settings(Backend::Auto, Monitor::Auto));
        let (buffer, number) = (pindown_tests::Buffer::new(1), context.add_rail(rail(0)).unwrap());
        let key = || context.pin_on(number, buffer.at(0), 1, READ).unwrap().lease().unwrap().keys();
        // The survey of a large build may still be under way.
        pindown_tests::until(|| key() == key());
        let old = key();
        buffer.replace();
        assert_ne!(key(), old);
    });
}

#[test]
fn every_block_has_a_key_on_rails_that_are_added_while_its_pool_grows_and_shrinks() {
    for _ in 0..20 {
        let context = open([rail(0)], "");
        let pool = context.pool(&Default::default()).unwrap();
        let mut blocks = vec![pool.block(64).unwrap()];
        std::thread::scope(|scope| {
            let adder = scope.spawn(|| {
                (1..8).for_each(|number| assert_eq!(context.add_rail(rail(0)), Ok(number)))
            });
            while !adder.is_finished() && blocks.len() < 50 {
                blocks.push(pool.block(100 * KIB).unwrap());
                drop(pool.block(3 * MIB).unwrap());
                context.trim().unwrap();
            }
        });
        assert!(blocks.iter().all(|block| context.find(block.address()).unwrap().keys.len() == 8));
        drop(blocks);
        context.trim().unwrap();
        assert!(context.statistics().unwrap().rails.iter().all(|rail| rail.regions == 0));
    }
}

#[test]
fn a_rail_that_cannot_register_the_pools_is_added_with_a_fallback() {
    let context = open([rail(0)], "");
    let block = context.pool(&Default::default()).unwrap().block(64).unwrap();
    assert_eq!(context.add_rail(Device::custom(Broken)), Ok(1));
    assert!(context.statistics().unwrap().fallbacks.iter().any(|it| it.contains("rail 1")));
    assert_eq!(context.find(block.address()).unwrap().keys.len(), 1);
}
