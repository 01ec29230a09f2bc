//! Choosing the device.

use pindown_core::rails::MAX_RAILS;
use pindown_hal::{Device, Error, ErrorKind, FixedBuffers, Mlock};

use crate::settings::{Backend, Settings, invalid};
use crate::statistics::Fallbacks;

pub(crate) fn open(settings: &Settings, fallbacks: &Fallbacks) -> Result<Vec<Device>, Error> {
    let named = settings.device.as_ref().map(|names| names.split(',').count());
    let count = settings.rails.or(named).unwrap_or(1);
    if !(1..=MAX_RAILS).contains(&count) || named.is_some_and(|named| named != count) {
        return Err(invalid(format_args!(
            "rails cannot be {count}; give 1 to {MAX_RAILS}, and as many as device names"
        )));
    }
    let io_uring =
        || (0..count).map(|_| FixedBuffers::open().map(Device::IoUring)).collect::<Result<_, _>>();
    let mlock = || (0..count).map(|_| Mlock::open().map(Device::Mlock)).collect();
    let verbs = |settings| verbs(settings, count);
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
fn verbs(settings: &Settings, count: usize) -> Result<Vec<Device>, Error> {
    let open = |name: Option<&str>| {
        pindown_hal::Verbs::open(name, settings.fork_support).map(Device::Verbs)
    };
    if let Some(names) = &settings.device {
        return names.split(',').map(|name| open(Some(name.trim()))).collect();
    }
    // First, since fork protection has to come before any other verbs call.
    let first = open(None)?;
    if count == 1 {
        return Ok(vec![first]);
    }
    let active: Vec<_> =
        pindown_hal::Port::all()?.into_iter().flatten().filter(|port| port.is_active).collect();
    let ports = active.get(..count).ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            format_args!(
                "rails is {count}, and only {} RDMA ports are active; lower it",
                active.len()
            ),
        )
    })?;
    ports.iter().map(|port| open(Some(&format!("{}:{}", port.device, port.number)))).collect()
}

#[cfg(not(feature = "verbs"))]
fn verbs(settings: &Settings, _: usize) -> Result<Vec<Device>, Error> {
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

/// Whether `mprotect` would move a pool's private pages, and shared ones can take their place.
///
/// On the kernels in question only verbs is known to take shared pages. They also have to be hidden
/// from children, which costs nothing only where a child lacks the pools' memory anyway.
pub(crate) fn needs_shared_pages(devices: &[Device]) -> bool {
    devices.iter().all(|device| device.backend() == "verbs")
        && !pindown_hal::host::copies_pinned_pages_on_fork()
        && pindown_hal::host::mprotect_moves_pinned_pages()
}
