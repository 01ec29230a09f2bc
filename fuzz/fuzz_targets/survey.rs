#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Whatever the headers say, it never reads past the end of the file.
    pindown_hal::Hooks::survey_file(std::io::Cursor::new(bytes)).unwrap();
});
