//! A shared library with its own copy of pindown, which the hook tests load.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use pindown::{Context, Device, Settings};
use pindown_tests::Numbering;

static CONTEXT: Mutex<Option<Context>> = Mutex::new(None);

/// Zeroed pages that go with the library, if it is unloaded.
#[unsafe(no_mangle)]
pub static mut PLUGIN_DATA: [u8; 1 << 18] = [0; _];

/// Opens its context with `settings`, and returns whether that worked.
///
/// # Safety
/// `settings` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plugin_open(settings: *const c_char) -> bool {
    let mut parsed = Settings::default();
    // SAFETY: the caller's promise.
    parsed.apply(unsafe { CStr::from_ptr(settings) }.to_str().unwrap()).unwrap();
    let mut context = CONTEXT.lock().unwrap();
    *context = Context::with_device(Device::custom(Numbering::default()), &parsed)
        .inspect_err(|it| eprintln!("{it}"))
        .ok();
    context.is_some()
}

/// Its key for the byte at `address`.
#[unsafe(no_mangle)]
pub extern "C" fn plugin_key(address: usize) -> u32 {
    pindown_tests::key(CONTEXT.lock().unwrap().as_ref().unwrap(), address)
}

/// Drops the page at `address`, without libc.
///
/// # Safety
/// Nothing needs its contents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn plugin_discard(address: usize) {
    // SAFETY: the caller's promise.
    unsafe { pindown_tests::Way::Inline.discard(address) }
}
