#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| pindown_models::proc_files::check(bytes));
