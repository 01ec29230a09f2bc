#![no_main]

use pindown_core::heap::Strategy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pindown_models::heap::check_briskly(
    Strategy::Bucket,
    bytes
));
