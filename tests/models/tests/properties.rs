//! The models, on seeded random scripts. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` vary them.

use pindown_core::heap::Strategy;
use pindown_models::heap;
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn for_random_scripts(longest: usize, check: fn(&[u8])) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let result = TestRunner::new(config).run(&vec(any::<u8>(), 0..longest), |script| {
        check(&script);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn the_tree_matches_a_list() {
    for_random_scripts(3000, pindown_models::tree::check);
}

#[test]
fn the_cache_matches_its_model() {
    for_random_scripts(8000, pindown_models::cache::check);
}

#[test]
fn device_memory_never_shares_a_key_between_allocations() {
    for_random_scripts(3000, pindown_models::device_memory::check);
}

#[test]
fn the_record_of_origins_matches_the_kernel() {
    for_random_scripts(2000, pindown_models::address_space::check);
}

#[test]
fn the_bucket_allocator_matches_the_shadow_heap() {
    for_random_scripts(600, |script| heap::check(Strategy::Bucket, script));
}

#[test]
fn the_tlsf_allocator_matches_the_shadow_heap() {
    for_random_scripts(600, |script| heap::check(Strategy::Tlsf, script));
}

#[test]
fn the_buddy_allocator_matches_the_shadow_heap() {
    for_random_scripts(600, |script| heap::check(Strategy::Buddy, script));
}

#[test]
fn the_shared_heap_matches_its_shadow_whenever_a_process_dies() {
    for_random_scripts(1200, pindown_models::shared::check);
}

#[test]
fn an_overwritten_shared_heap_stays_in_bounds() {
    for_random_scripts(1500, pindown_models::shared::check_overwritten);
}

#[test]
fn descriptors_come_back_whole_or_not_at_all() {
    for_random_scripts(700, pindown_models::descriptors::check);
}

#[test]
fn plans_and_pipelines_tile_their_messages_and_leak_nothing() {
    for_random_scripts(1500, pindown_models::rails::check);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn settings_read_back_what_they_show() {
    for_random_scripts(200, pindown_models::parsers::check);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn the_kernels_files_are_read_right_and_damage_is_survived() {
    for_random_scripts(200, pindown_models::proc_files::check);
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_pool_stays_within_three_times_its_peak() {
    for_random_scripts(150, pindown_models::pool::check);
}
