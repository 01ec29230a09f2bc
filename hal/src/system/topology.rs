//! Where cards, GPUs and pages lie in the host, as sysfs says.
#![allow(unsafe_code, reason = "asks the kernel for a page's node")]

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::raw::raw;

/// Where sysfs is, by the variable that libibverbs reads.
pub(crate) fn sysfs() -> PathBuf {
    env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from)
}

/// The place of a device, or of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its NUMA node, if that is known.
    node: Option<u32>,
    /// The host bridge, and each bridge from there on. Memory has none.
    bridges: Vec<PathBuf>,
}

impl Place {
    /// That of the network card `name`, such as `mlx5_0`.
    pub fn of_card(name: &str) -> Option<Self> {
        let classes = ["infiniband", "cxi", "net"].into_iter();
        classes
            .map(|class| sysfs().join("class").join(class).join(name).join("device"))
            .find_map(Self::at)
    }

    /// That of the PCI device with this domain, bus and number.
    pub fn on_bus([domain, bus, device]: [u32; 3]) -> Option<Self> {
        Self::at(sysfs().join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0")))
    }

    /// That of the host's memory on `node`.
    pub fn of_node(node: u32) -> Self {
        Self { node: Some(node), bridges: Vec::new() }
    }

    fn at(link: PathBuf) -> Option<Self> {
        let path = fs::canonicalize(link).ok()?;
        let node =
            fs::read_to_string(path.join("numa_node")).ok().and_then(|it| it.trim().parse().ok());
        let below =
            path.parent()?.strip_prefix(fs::canonicalize(sysfs().join("devices")).ok()?).ok()?;
        Some(Self { node, bridges: below.iter().map(|it| Path::new(it).into()).collect() })
    }

    /// How near `other` is. It is higher on the same node, and then for each bridge that they share.
    pub fn nearness(&self, other: &Self) -> (bool, usize) {
        let shared =
            self.bridges.iter().zip(&other.bridges).take_while(|(own, theirs)| own == theirs);
        (self.node == other.node, shared.count())
    }
}

/// The NUMA node of the page at `address`. Where that may not be asked, it is the calling thread's.
pub fn node_of(address: usize) -> Option<u32> {
    const OF_THE_PAGE: usize = 3; // `MPOL_F_NODE | MPOL_F_ADDR`
    let mut node = 0_u32;
    let place = (&raw mut node).expose_provenance();
    // SAFETY: each call writes only `node`.
    let asked = unsafe {
        raw(libc::SYS_get_mempolicy, [place, 0, 0, address, OF_THE_PAGE])
            .or_else(|_| raw(libc::SYS_getcpu, [0, place, 0]))
    };
    asked.ok().map(|_| node)
}
