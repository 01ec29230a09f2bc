//! What pins memory and makes keys.
#![allow(unsafe_code, reason = "deregistering frees whatever a key points to")]

use crate::base::error::explain;
use crate::{Access, Span};

/// Registers and deregisters ranges: a verbs protection domain, an io_uring table, a driver.
///
/// Any thread may call it, and several at once. No lock of the cache is held meanwhile, so it may
/// be slow, free memory, and call [`Cache::invalidate`](crate::cache::Cache::invalidate).
/// If it panics, the cache forgets that region and stops counting it against the limits.
/// [`conformance::registrar`](crate::conformance::registrar) checks an implementation.
///
/// ```
/// use pindown_core::{Access, DeviceError, Registrar, Span};
///
/// /// A card that reaches all memory by its address.
/// struct Direct;
///
/// impl Registrar for Direct {
///     type Key = usize;
///
///     fn register(&self, pages: Span, _: Access) -> Result<usize, DeviceError> {
///         Ok(pages.start())
///     }
///
///     unsafe fn deregister(&self, _: usize, _: Span) -> Result<(), DeviceError> {
///         Ok(())
///     }
/// }
/// ```
pub trait Registrar: Sync {
    /// What a transfer needs in order to name a region.
    type Key: Copy + Send + Sync;

    /// Pins `pages`, which may overlap other regions. A failure leaves nothing pinned.
    fn register(&self, pages: Span, access: Access) -> Result<Self::Key, DeviceError>;

    /// Ends a registration. After a failure it still stands, and the call may be repeated.
    ///
    /// # Safety
    /// `key` came from registering `pages` here, and has not been deregistered since.
    unsafe fn deregister(&self, key: Self::Key, pages: Span) -> Result<(), DeviceError>;

    /// Cheaply refuses `pages` if they can never be registered. The cache asks before it evicts,
    /// so that a bad address costs no cached region.
    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        let _ = pages;
        Ok(())
    }

    /// What the device can hold.
    fn limits(&self) -> DeviceLimits {
        DeviceLimits::NONE
    }

    /// Registers memory that is not the host's: from that place in a dma-buf, or else by its address.
    ///
    /// Work requests name it by the addresses of `pages`. The descriptor may be closed afterwards.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Self::Key, DeviceError> {
        dmabuf.map_or_else(|| self.register(pages, access), |_| Err(DeviceError::Unsupported))
    }

    /// Whether a region with `access` pins nothing, and always reaches the pages that are mapped now.
    ///
    /// Such regions need no monitor, and are not charged to the budget. A cache asks once.
    #[doc(alias = "ODP")]
    fn is_on_demand(&self, access: Access) -> bool {
        let _ = access;
        false
    }

    /// Whether only the threads that use the cache may call it, as with a library that is not thread-safe.
    ///
    /// Otherwise a hosted cache deregisters freed memory on a thread of its own. It asks once.
    fn is_thread_bound(&self) -> bool {
        false
    }
}

impl<R: Registrar + ?Sized> Registrar for &R {
    type Key = R::Key;

    fn register(&self, pages: Span, access: Access) -> Result<R::Key, DeviceError> {
        R::register(self, pages, access)
    }

    unsafe fn deregister(&self, key: R::Key, pages: Span) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise holds for the registrar behind the reference.
        unsafe { R::deregister(self, key, pages) }
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        R::check(self, pages)
    }

    fn limits(&self) -> DeviceLimits {
        R::limits(self)
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<R::Key, DeviceError> {
        R::register_device_memory(self, pages, access, dmabuf)
    }

    fn is_on_demand(&self, access: Access) -> bool {
        R::is_on_demand(self, access)
    }

    fn is_thread_bound(&self) -> bool {
        R::is_thread_bound(self)
    }
}

/// A place in a dma-buf: memory that one driver lends to another through a file descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DmaBuf {
    /// The file descriptor, which stays its owner's.
    pub descriptor: i32,
    /// In bytes from the start of the dma-buf.
    pub offset: u64,
}

impl DmaBuf {
    /// The place `offset` bytes into the dma-buf `descriptor`.
    pub const fn new(descriptor: i32, offset: u64) -> Self {
        Self { descriptor, offset }
    }
}

/// What a [`Registrar`] can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceLimits {
    /// Regions at one time.
    pub max_regions: usize,
    /// Bytes in one region.
    #[doc(alias = "max_mr_size")]
    pub max_region_bytes: usize,
}

impl DeviceLimits {
    /// No limit that the registrar knows of.
    pub const NONE: Self = Self::new(usize::MAX, usize::MAX);

    /// At most `max_regions`, of at most `max_region_bytes` each.
    pub const fn new(max_regions: usize, max_region_bytes: usize) -> Self {
        Self { max_regions, max_region_bytes }
    }
}

/// Why a [`Registrar`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceError {
    /// Deregistering something else may help. The cache evicts and tries again.
    OutOfResources,
    /// Some page is missing or does not allow the access.
    BadAddress,
    /// Anything else, with the device's own code: on Linux, an `errno` value.
    Other(i32),
    /// The device cannot register a dma-buf.
    Unsupported,
}

explain!(DeviceError {
    Self::OutOfResources =>
        ("the device is out of keys or of lockable memory"), "release other regions";
    Self::BadAddress =>
        ("part of it is unmapped, read-only or of a kind that this device cannot pin"),
        "check the address, the length and the access. For a file, a private and writable mapping \
         always works but is copied; a shared one works on tmpfs, and for sending from Linux 6.2 on";
    Self::Unsupported => ("this device cannot register a dma-buf"),
        "use a card and a driver that can, or give your registrar a function for it";
    Self::Other(code) => ("the device failed with error code {code}"), match code {
        // `EBADF`, on every system that has descriptors.
        9 => "leave the device's file descriptor open, and open the context again",
        _ => "see its driver's log",
    };
});
