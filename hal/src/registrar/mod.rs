//! What pins memory: verbs, libfabric, io_uring and mlock, and one type that is any of them.
#![allow(unsafe_code, reason = "every registrar makes system calls, and has a raw handle")]

pub(crate) mod fabric;
pub(crate) mod fixed_buffers;
pub(crate) mod mlock;
mod refusal;
mod slots;
#[cfg(feature = "verbs")]
pub(crate) mod verbs;

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use pindown_core::rails::Link;
use pindown_core::{Access, DeviceError, DeviceLimits, DmaBuf, Registrar, Span};

use crate::monitor::hidden;
use crate::{Error, Fabric, FixedBuffers, Mlock, error, host};
pub use refusal::is_pinnable;

/// What a transfer needs in order to name a region.
///
/// | Device | `lkey` | `rkey` | `handle` |
/// | --- | --- | --- | --- |
/// | verbs | the local key | the remote key | the `ibv_mr` |
/// | libfabric | the descriptor | the key | the `fid_mr` |
/// | io_uring | the buffer's index | the same | null |
/// | mlock | a number for the region | the same | null |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Keys {
    /// For local work requests.
    pub lkey: u64,
    /// For a peer.
    pub rkey: u64,
    /// The registrar's own object.
    pub handle: *mut c_void,
}

// SAFETY: the handle is only carried. Whoever dereferences it does so in an unsafe block.
unsafe impl Send for Keys {}
// SAFETY: as for `Send`.
unsafe impl Sync for Keys {}

impl Keys {
    /// Keys that are both `number`, with no handle.
    pub const fn numbered(number: u64) -> Self {
        Self { lkey: number, rkey: number, handle: std::ptr::null_mut() }
    }
}

/// A built-in registrar, or the program's own.
#[non_exhaustive]
pub enum Device {
    /// A protection domain of an RDMA card.
    #[cfg(feature = "verbs")]
    Verbs(crate::Verbs),
    /// The fixed buffers of an io_uring.
    IoUring(FixedBuffers),
    /// Locked pages.
    Mlock(Mlock),
    /// Anything else.
    Custom(Box<dyn Registrar<Key = Keys> + Send>),
    /// A domain of libfabric.
    Fabric(Fabric),
}

impl Device {
    /// Wraps the program's own registrar.
    pub fn custom(registrar: impl Registrar<Key = Keys> + Send + 'static) -> Self {
        Self::Custom(Box::new(registrar))
    }

    /// `verbs`, `libfabric`, `io_uring`, `mlock` or `custom`.
    pub fn backend(&self) -> &'static str {
        match self {
            #[cfg(feature = "verbs")]
            Self::Verbs(_) => "verbs",
            Self::IoUring(_) => "io_uring",
            Self::Mlock(_) => "mlock",
            Self::Custom(_) => "custom",
            Self::Fabric(_) => "libfabric",
        }
    }

    /// What it can carry, as far as that is known.
    pub fn link(&self) -> Link {
        match self {
            #[cfg(feature = "verbs")]
            Self::Verbs(verbs) => verbs.link(),
            Self::Fabric(fabric) => fabric.link(),
            _ => Link::UNKNOWN,
        }
    }

    #[inline]
    fn registrar(&self) -> &dyn Registrar<Key = Keys> {
        match self {
            #[cfg(feature = "verbs")]
            Self::Verbs(verbs) => verbs,
            Self::IoUring(buffers) => buffers,
            Self::Mlock(mlock) => mlock,
            Self::Custom(custom) => &**custom,
            Self::Fabric(fabric) => fabric,
        }
    }
}

/// Whether a variable has libibverbs hide registered pages from forked children.
fn is_asked_to_hide() -> bool {
    ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some())
}

/// Whether another library's registrar may do so. It is found out at the first open.
fn others_may_hide() -> bool {
    /// 0, or one more than the answer. Relaxed: it guards no memory.
    static VERDICT: AtomicU8 = AtomicU8::new(0);
    if VERDICT.load(Relaxed) == 0 {
        let may = is_asked_to_hide() || !host::copies_pinned_pages_on_fork();
        VERDICT.store(1 + u8::from(may), Relaxed);
    }
    VERDICT.load(Relaxed) == 2
}

/// Whether a forked child may lack the pages that `device` has registered.
///
/// libfabric and the program's own registrar are taken to use libibverbs.
pub fn hides_pages(device: &Device) -> bool {
    match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => verbs.hides_pages(),
        Device::Custom(_) | Device::Fabric(_) => others_may_hide(),
        _ => false,
    }
}

/// Whether `device` says that it cannot do atomics.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables, reason = "only a card can say so"))]
pub fn lacks_atomics(device: &Device) -> bool {
    #[cfg(feature = "verbs")]
    if let Device::Verbs(verbs) = device {
        return !verbs.has_atomics();
    }
    false
}

/// Opens a domain of libfabric: `name`, such as `tcp` or `verbs:mlx5_0`, or else the first.
pub fn open_fabric(name: Option<&str>) -> Result<Device, Error> {
    Fabric::open(name).map(Device::Fabric)
}

/// Whether the keys of `device` are too long for an `rkey`.
pub fn has_raw_keys(device: &Device) -> bool {
    matches!(device, Device::Fabric(fabric) if fabric.has_raw_keys())
}

/// Whether `device` may answer from a registration cache of its own.
pub fn may_cache(device: &Device) -> bool {
    matches!(device, Device::Fabric(fabric) if fabric.may_cache())
}

/// What sysfs calls the card of `device`, if that is known.
pub fn card_name(device: &Device) -> Option<String> {
    match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => Some(verbs.name()),
        // EFA's domains have their kind of endpoint at the end.
        Device::Fabric(fabric) => {
            Some(fabric.name().split_once(':')?.1.trim_end_matches("-rdm").into())
        }
        _ => None,
    }
}

/// Has `device` page on demand for the rights with which it can on all of `transports`, or fails if there are none.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables, reason = "only a card has transports"))]
pub fn enable_on_demand(device: &mut Device, transports: &str) -> Result<(), Error> {
    match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => verbs.enable_on_demand(transports),
        _ if device.is_on_demand(Access::empty()) => Ok(()),
        _ => Err(error!(
            Unavailable,
            ("the {} back end has no on-demand paging", device.backend()),
            "use an RDMA card that has, or set on_demand=auto"
        )),
    }
}

impl Registrar for Device {
    type Key = Keys;

    #[inline]
    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        let register = || self.registrar().register(pages, access);
        // Drivers have several codes for the memlock limit, which is raised only once it is in the way.
        let keys = register()
            .or_else(|it| if host::raise_memlock_limit() { register() } else { Err(it) })?;
        if hides_pages(self) {
            hidden::note(pages);
        }
        Ok(keys)
    }

    #[inline]
    unsafe fn deregister(&self, keys: Keys, pages: Span) -> Result<(), DeviceError> {
        // SAFETY: the keys are this registrar's own, so the caller's promise carries over.
        hidden::deregistering(|| unsafe { self.registrar().deregister(keys, pages) })
    }

    #[inline]
    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        self.registrar().check(pages)
    }

    fn limits(&self) -> DeviceLimits {
        self.registrar().limits()
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Keys, DeviceError> {
        self.registrar().register_device_memory(pages, access, dmabuf)
    }

    fn is_on_demand(&self, access: Access) -> bool {
        self.registrar().is_on_demand(access)
    }

    fn is_thread_bound(&self) -> bool {
        self.registrar().is_thread_bound()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.backend()).finish()
    }
}
