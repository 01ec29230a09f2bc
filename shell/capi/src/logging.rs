//! Passing warnings and errors to the program.
#![allow(unsafe_code, reason = "calls back into C")]

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use crate::boundary::{c_text, call, failure, given};

static SINK: OnceLock<unsafe extern "C" fn(*const c_char)> = OnceLock::new();

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        // SAFETY: the contract, and the text outlasts the call.
        SINK.get().inspect(|sink| unsafe { sink(c_text(record.args()).as_ptr()) });
    }

    fn flush(&self) {}
}

/// Has fallbacks, deprecated settings and failed deregistrations passed to `sink`, on any thread.
/// It can be set once. Without it, pindown prints nothing.
#[unsafe(no_mangle)]
extern "C" fn pindown_set_log(sink: Option<unsafe extern "C" fn(message: *const c_char)>) -> c_int {
    call(|| {
        let sink = given(sink, "the function")?;
        log::set_logger(&Logger)
            .map_err(|_| failure(libc::EBUSY, "the log has been set already; set it once"))?;
        SINK.get_or_init(|| sink);
        log::set_max_level(log::LevelFilter::Warn);
        Ok(())
    })
}
