//! Choosing the device.

use pindown_hal::{Device, Error, ErrorKind, FixedBuffers, Mlock};

use crate::settings::{Backend, Settings, invalid};
use crate::statistics::Fallbacks;

pub(crate) fn open(settings: &Settings, fallbacks: &Fallbacks) -> Result<Device, Error> {
    let io_uring = || FixedBuffers::open().map(Device::IoUring);
    let mlock = || Mlock::open().map(Device::Mlock);
    match (settings.backend, &settings.device) {
        (Backend::Verbs, _) | (Backend::Auto, Some(_)) => verbs(settings),
        (backend, Some(device)) => Err(invalid(format_args!(
            "device {device:?} is an RDMA device, but backend is {backend}; drop one of the two"
        ))),
        (Backend::IoUring, None) => io_uring(),
        (Backend::Mlock, None) => mlock(),
        (Backend::Auto, None) => verbs(settings).or_else(|error| {
            // A card is there, and something that was required of it cannot be had.
            if settings.fork_support == pindown_core::Switch::On
                && error.kind() != ErrorKind::Unavailable
            {
                return Err(error);
            }
            fallbacks.report(format_args!("not using verbs: {error}"));
            io_uring().or_else(|error| {
                fallbacks.report(format_args!("not using io_uring: {error}"));
                mlock()
            })
        }),
    }
}

#[cfg(feature = "verbs")]
fn verbs(settings: &Settings) -> Result<Device, Error> {
    pindown_hal::Verbs::open(settings.device.as_deref(), settings.fork_support).map(Device::Verbs)
}

#[cfg(not(feature = "verbs"))]
fn verbs(settings: &Settings) -> Result<Device, Error> {
    let device =
        settings.device.as_ref().map(|name| format!("cannot open {name:?}: ")).unwrap_or_default();
    let message =
        format_args!("{device}this build has no RDMA support; rebuild with --features verbs");
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// Why a fork can take pinned pages from this process, if it can.
pub(crate) fn fork_hazard(device: &Device) -> Option<String> {
    match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => match verbs.fork_safety() {
            pindown_hal::ForkSafety::Unprotected(reason) => Some(reason.clone()),
            _ => None,
        },
        _ if pindown_hal::host::copies_pinned_pages_on_fork() => None,
        _ => Some("this kernel is older than 5.12".into()),
    }
}
