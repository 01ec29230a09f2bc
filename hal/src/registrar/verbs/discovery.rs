//! Finding and opening a device.

use std::ffi::CStr;
use std::io;
use std::ptr::NonNull;

use pindown_core::Switch;
use pindown_core::rails::Link;

use super::extensions::extended_speed;
use super::sys;
use super::{ForkSafety, failure, returned};
use crate::system::descriptor::Identity;
use crate::system::streams::above_standard_streams;
use crate::system::topology::sysfs;
use crate::{Error, error};

const NO_DEVICE: &str = "load the card's driver and ib_uverbs, or choose another backend";

/// An open device.
#[derive(Debug)]
pub(crate) struct Card {
    context: NonNull<sys::ibv_context>,
    name: String,
    /// The descriptor through which the library gives the device its commands.
    pub(super) commands: Identity,
}

impl Card {
    pub(crate) fn context(&self) -> *mut sys::ibv_context {
        self.context.as_ptr()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn port(&self, number: u8) -> Result<sys::ibv_port_attr, Error> {
        port(self.context(), number)
            .map_err(|cause| failure(&format!("query port {number} of {}", self.name), cause))
    }

    fn ports(&self) -> Result<std::ops::RangeInclusive<u8>, Error> {
        Ok(1..=attributes(self.context())?.phys_port_cnt)
    }

    fn query_ports(&self) -> Result<Vec<Port>, Error> {
        Ok(self.ports()?.filter_map(|it| Port::query(self.context(), &self.name, it)).collect())
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if self.commands.is_current() {
            // SAFETY: the context is ours, and is not used again.
            unsafe { sys::ibv_close_device(self.context()) };
        }
    }
}

fn port(context: *mut sys::ibv_context, number: u8) -> io::Result<sys::ibv_port_attr> {
    let mut port = sys::ibv_port_attr::default();
    // SAFETY: callers pass an open context, and the library fills at most the start of `port`.
    returned(unsafe { sys::ibv_query_port(context, number, (&raw mut port).cast()) }).map(|()| port)
}

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The device's name.
    pub device: String,
    /// From 1.
    pub number: u8,
    /// Whether its link is up.
    pub is_active: bool,
    /// Its bandwidth and its largest message.
    pub link: Link,
}

impl Port {
    pub(super) fn query(context: *mut sys::ibv_context, device: &str, number: u8) -> Option<Self> {
        // By the bit that is set: SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR and XDR, in Mbit/s for a lane.
        const SPEEDS: [u32; 9] =
            [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
        const LANES: [u32; 5] = [1, 4, 8, 12, 2];
        /// EFA and usNIC give their MTU as `max_msg_sz`. It bounds a datagram, and no RDMA transfer.
        const LARGEST_MTU: u32 = 16 << 10;
        let (port, mut link) = (port(context, number).ok()?, Link::UNKNOWN);
        let entry = |table: &[u32], bits: u32| {
            table.get(bits.trailing_zeros() as usize).copied().unwrap_or(0)
        };
        let speed =
            extended_speed(context, number).max(port.active_speed_ex).max(port.active_speed.into());
        link.bandwidth = entry(&SPEEDS, speed) * entry(&LANES, port.active_width.into());
        if port.max_msg_sz > LARGEST_MTU {
            link.max_piece = port.max_msg_sz;
        }
        Some(Self {
            device: device.into(),
            number,
            is_active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            link,
        })
    }

    /// Every port of every device, or for a device why it cannot be opened.
    pub fn all() -> Result<Vec<Result<Self, Error>>, Error> {
        require_sysfs()?;
        let mut all = Vec::new();
        for (_, open) in devices()?.iter() {
            match open().and_then(|card| card.query_ports()) {
                Ok(ports) => all.extend(ports.into_iter().map(Ok)),
                Err(error) => all.push(Err(error)),
            }
        }
        Ok(all)
    }

    /// The first `most` ports that are active, and at least one. It opens no device past them.
    pub fn active(most: usize, fork_support: Switch) -> Result<Vec<Self>, Error> {
        require_sysfs()?;
        // First, since opening a device may make it too late for fork protection.
        ForkSafety::init(fork_support)?;
        let (mut active, mut reasons) = (Vec::new(), Vec::new());
        for (name, open) in devices()?.iter() {
            match open().and_then(|card| card.query_ports()) {
                Ok(ports) => {
                    active.extend(ports.into_iter().filter(|port| port.is_active));
                    reasons.push(format!("{name} has no active port"));
                }
                Err(error) => reasons.push(error.to_string()),
            }
            if active.len() >= most {
                break;
            }
        }
        active.truncate(most);
        if active.is_empty() {
            let reasons = reasons.join("; ");
            return Err(error!(
                Unavailable,
                "no usable RDMA device: {reasons}", "check the links with ibv_devinfo"
            ));
        }
        Ok(active)
    }

    /// The name that opens this port, such as `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }
}

pub(super) fn attributes(context: *mut sys::ibv_context) -> Result<sys::ibv_device_attr, Error> {
    let mut device = sys::ibv_device_attr::default();
    // SAFETY: callers pass an open context.
    returned(unsafe { sys::ibv_query_device(context, &mut device) })
        .map_err(|cause| failure("query the RDMA device", cause))?;
    Ok(device)
}

/// Fails unless sysfs lists RDMA devices. Without that directory the kernel has no RDMA, and the
/// library is best left alone.
pub(super) fn require_sysfs() -> Result<(), Error> {
    let path = sysfs().join("class/infiniband");
    if path.is_dir() {
        return Ok(());
    }
    Err(error!(
        Unavailable,
        ("no RDMA device: {} is not a directory", path.display()),
        "{NO_DEVICE}"
    ))
}

struct List {
    devices: NonNull<*mut sys::ibv_device>,
    len: usize,
}

impl List {
    fn get() -> Option<Self> {
        let mut len = 0;
        // SAFETY: it writes only to `len`.
        let devices = NonNull::new(unsafe { sys::ibv_get_device_list(&mut len) })?;
        Some(Self { devices, len: len as usize })
    }

    /// Each device's name, and a way to open it.
    fn iter(&self) -> impl Iterator<Item = (String, impl Fn() -> Result<Card, Error>)> {
        (0..self.len).map(|index| {
            // SAFETY: the index is inside the list, whose devices and names live as long as it.
            let (device, name) = unsafe {
                let device = self.devices.add(index).read();
                (device, CStr::from_ptr(sys::ibv_get_device_name(device)).to_string_lossy())
            };
            (name.to_string(), move || {
                let open = || {
                    // SAFETY: the closure borrows the list, so the device is alive.
                    NonNull::new(unsafe { sys::ibv_open_device(device) })
                        .ok_or_else(io::Error::last_os_error)
                };
                let context = above_standard_streams(open)
                    .map_err(|cause| failure(&format!("open {name}"), cause))?;
                // SAFETY: it was just made.
                let commands = Identity::of(unsafe { context.as_ref() }.cmd_fd);
                Ok(Card { context, name: name.to_string(), commands })
            })
        })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is ours. Devices that were opened stay valid without it.
        unsafe { sys::ibv_free_device_list(self.devices.as_ptr()) };
    }
}

fn devices() -> Result<List, Error> {
    sys::load()?;
    let list = List::get().filter(|list| list.len != 0);
    list.ok_or_else(|| error!(Unavailable, "no RDMA device", "{NO_DEVICE}"))
}

/// Opens the device and the port that `wanted` names.
pub(super) fn open(wanted: &str) -> Result<(Card, u8), Error> {
    let list = devices()?;
    let (name, port) =
        wanted.split_once(':').map_or((wanted, None), |(name, port)| (name, Some(port)));
    let (_, open) = list.iter().find(|(candidate, _)| candidate == name).ok_or_else(|| {
        let names: Vec<_> = list.iter().map(|(name, _)| name).collect();
        error!(
            NotFound,
            "no RDMA device is named {name:?}",
            ("choose one of: {}", names.join(", "))
        )
    })?;
    let card = open()?;
    let ports = card.ports()?;
    let port = match port {
        // Registering needs no link, so a device that was asked for opens without one.
        None => card.query_ports()?.iter().find(|it| it.is_active).map_or(1, |it| it.number),
        Some(text) => text.parse().ok().filter(|port| ports.contains(port)).ok_or_else(|| {
            error!(
                NotFound,
                "{name} has no port {text:?}",
                ("choose one from 1 to {}", ports.end())
            )
        })?,
    };
    Ok((card, port))
}
