#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pindown_models::address_space::check(bytes));
