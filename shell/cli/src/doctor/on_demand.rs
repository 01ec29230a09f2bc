//! Whether the card pages on demand, and does so correctly.
#![allow(unsafe_code, reason = "has the device write memory")]

use pindown::{Access, Backend, Context, Monitor, Settings, Switch};
use pindown_hal::{Loopback, Pages, host};

use super::{Finding, Status};

const TOPIC: &str = "on-demand paging";

pub(super) fn trial(user: &Settings) -> Finding {
    let mut settings = Settings::default();
    (settings.backend, settings.monitor) = (Backend::Verbs, Monitor::None);
    (settings.device, settings.fork_support) = (user.device.clone(), user.fork_support);
    settings.on_demand = Switch::On;
    let status = |is_problem| if is_problem { Status::Problem } else { Status::Note };
    let context = match Context::open(&settings) {
        Ok(context) => context,
        Err(error) if user.on_demand == Switch::Off => return Finding::ok(TOPIC, error.reason()),
        Err(error) => return Finding::failed(TOPIC, status(user.on_demand == Switch::On), &error),
    };
    match keeps_offsets(&context) {
        Ok(true) => Finding::ok(TOPIC, "works"),
        Ok(false) => Finding::ok(
            TOPIC,
            "loses data: the device ignores the offset within a page, as Soft-RoCE does",
        )
        .unless(
            false,
            status(user.on_demand != Switch::Off),
            "leave on_demand off, or use only page-aligned buffers and an MTU of 4096",
        ),
        Err(error) => Finding::ok(TOPIC, format_args!("not tested: {}", crate::describe(&error))),
    }
}

/// Whether a write into the middle of a page lands there.
fn keeps_offsets(context: &Context) -> anyhow::Result<bool> {
    const OFFSET: usize = 100;
    let page = host::page_size().bytes();
    let pages = Pages::new(2 * page)?;
    let [from, to] = [OFFSET, page + OFFSET].map(|it| pages.start().as_ptr().wrapping_add(it));
    let [source, target] = [from, to].map(|it| context.pin(it, 1, Access::REMOTE_WRITE));
    // SAFETY: the pages are ours, and the device is done after `copy`.
    unsafe {
        from.write(1);
        crate::device::copy(&mut Loopback::new(context.device())?, &source?, &target?)?;
        Ok(to.read() == 1)
    }
}
