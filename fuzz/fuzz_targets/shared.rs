#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pindown_models::shared::check_chosen_deaths(bytes));
