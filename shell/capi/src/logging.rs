//! Passing warnings and errors to the program.
#![allow(unsafe_code, reason = "calls back into C")]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::boundary::{c_text, call, failure, given};

/// The function, and the address of its first argument.
static SINK: OnceLock<(unsafe extern "C" fn(*mut c_void, *const c_char), usize)> = OnceLock::new();

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let Some(&(sink, user)) = SINK.get() else { return };
        // SAFETY: the contract, and the text outlasts the call.
        unsafe {
            sink(std::ptr::with_exposed_provenance_mut(user), c_text(record.args()).as_ptr())
        };
    }

    fn flush(&self) {}
}

/// Has fallbacks, deprecated settings and failed deregistrations passed to `sink`, on any thread.
/// It must not call this library, and can be set once. Without it, they are dropped.
#[unsafe(no_mangle)]
extern "C" fn pindown_set_log(
    sink: Option<unsafe extern "C" fn(user: *mut c_void, message: *const c_char)>,
    user: *mut c_void,
) -> c_int {
    call(|| {
        let sink = given(sink, "the function")?;
        log::set_logger(&Logger)
            .map_err(|_| failure(libc::EBUSY, "the log has been set already; set it once"))?;
        SINK.get_or_init(|| (sink, user.expose_provenance()));
        log::set_max_level(log::LevelFilter::Warn);
        Ok(())
    })
}
