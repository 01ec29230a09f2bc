//! Choosing the device, and how it registers.

use pindown_core::rails::MAX_RAILS;
use pindown_core::{Access, Registrar};
use pindown_hal::{
    Device, Error, ErrorKind, FixedBuffers, Mlock, enable_on_demand, error, open_fabric,
};

use crate::diagnostics::Fallbacks;
use crate::settings::{Backend, Settings};

pub(crate) fn open(settings: &Settings, fallbacks: &Fallbacks) -> Result<Vec<Device>, Error> {
    let named = settings.device.as_ref().map(|names| names.split(',').count());
    let count = settings.rails.or(named).unwrap_or(1);
    if !(1..=MAX_RAILS).contains(&count) || named.is_some_and(|named| named != count) {
        return Err(error!(
            InvalidInput,
            "rails cannot be {count}", "give 1 to {MAX_RAILS}, and as many as device names"
        ));
    }
    let io_uring =
        || (0..count).map(|_| FixedBuffers::open().map(Device::IoUring)).collect::<Result<_, _>>();
    let mlock = || (0..count).map(|_| Mlock::open().map(Device::Mlock)).collect();
    let verbs = |settings| verbs(settings, count);
    match (settings.backend, &settings.device) {
        (Backend::Verbs, _) | (Backend::Auto, Some(_)) => verbs(settings),
        (Backend::Libfabric, Some(names)) => names.split(',').map(|it| open_fabric(Some(it.trim()))).collect(),
        (Backend::Libfabric, None) => (0..count).map(|_| open_fabric(None)).collect(),
        (backend, Some(device)) => Err(error!(
            InvalidInput,
            "device {device:?} is an RDMA device, but backend is {backend}", "drop one of the two"
        )),
        (Backend::IoUring, None) => io_uring(),
        (Backend::Mlock, None) => mlock(),
        (Backend::Auto, None) => verbs(settings).or_else(|error| {
            // A card is there, and something that was required of it cannot be had.
            if settings.fork_support == pindown_core::Switch::On
                && error.kind() != ErrorKind::Unavailable
            {
                return Err(error);
            }
            fallbacks.skip("verbs", error);
            fallbacks.advise(
                "no RDMA device is in use, so no card and no peer can use these keys: the back end has \
                 fallen back from verbs; see the fallbacks, and set backend=verbs to make that an error",
            );
            io_uring().or_else(|error| {
                fallbacks.skip("io_uring", error);
                mlock()
            })
        }),
    }
}

/// Applies the setting `on_demand`. Returns whether no region of any device will pin pages.
pub(crate) fn page_on_demand(
    devices: &mut [Device],
    settings: &Settings,
    fallbacks: &Fallbacks,
) -> Result<bool, Error> {
    for device in &mut *devices {
        let enabled = fallbacks.obtain(settings.on_demand, "on_demand", || {
            enable_on_demand(device, &settings.transports)
        })?;
        let lacking = Access::all().iter_names().filter(|&(_, right)| !device.is_on_demand(right));
        let lacking: Vec<_> = lacking.map(|(name, _)| name.to_lowercase()).collect();
        if enabled.is_some() && !lacking.is_empty() {
            let rights = lacking.join(" or ");
            fallbacks.report(error!(
                Unavailable,
                "still pinning regions that have {rights}: the device cannot page those on demand"
            ));
        }
    }
    let rights =
        || (0..=Access::all().bits()).map(|bits| Access::from_bits_truncate(bits).with_implied());
    Ok(devices.iter().all(|device| rights().all(|access| device.is_on_demand(access))))
}

#[cfg(feature = "verbs")]
fn verbs(settings: &Settings, count: usize) -> Result<Vec<Device>, Error> {
    use pindown_hal::{Port, Verbs};
    let open =
        |name: &str| Verbs::open(Some(name.trim()), settings.fork_support).map(Device::Verbs);
    if let Some(names) = &settings.device {
        return names.split(',').map(open).collect();
    }
    let ports = Port::active(count, settings.fork_support)?;
    if ports.len() < count {
        let active = ports.len();
        return Err(error!(
            Unavailable,
            "rails is {count}, and only {active} RDMA ports are active", "lower it"
        ));
    }
    ports.iter().map(|port| open(&port.name())).collect()
}

#[cfg(not(feature = "verbs"))]
fn verbs(settings: &Settings, _: usize) -> Result<Vec<Device>, Error> {
    let device =
        settings.device.as_ref().map(|name| format!("cannot open {name:?}: ")).unwrap_or_default();
    Err(error!(
        Unavailable,
        "{device}this build has no RDMA support", "rebuild with --features verbs"
    ))
}
