//! A shared library with its own copy of pindown, which the hook tests load.

use pindown::{Backend, Monitor};
use pindown_tests::{Numbering, settings};

/// Opens and closes a context under `hooks`, and returns whether that worked.
#[unsafe(no_mangle)]
pub extern "C" fn install_hooks() -> bool {
    let device = pindown::Device::custom(Numbering::default());
    pindown::Context::with_device(device, &settings(Backend::Auto, Monitor::Hooks)).is_ok()
}
