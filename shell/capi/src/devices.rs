//! The program's own registrars and protection domains.
#![allow(unsafe_code, reason = "calls back into C")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use pindown::{
    Access, Device, DeviceError, DeviceLimits, DmaBuf, Fabric, Rail, Registrar, Span, Switch,
};

use crate::boundary::{Outcome, failure, given, read_sized, text};

/// What a transfer needs in order to name a region. For verbs, `handle` is the `ibv_mr`. For
/// libfabric, `lkey` is the descriptor and `handle` the `fid_mr`. For io_uring, both keys are the buffer's index.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Keys {
    lkey: u64,
    rkey: u64,
    handle: *mut c_void,
}

impl Keys {
    pub(crate) const NONE: Self = Self { lkey: 0, rkey: 0, handle: ptr::null_mut() };
}

impl From<pindown::Keys> for Keys {
    #[inline]
    fn from(pindown::Keys { lkey, rkey, handle }: pindown::Keys) -> Self {
        Self { lkey, rkey, handle }
    }
}

impl From<Keys> for pindown::Keys {
    fn from(Keys { lkey, rkey, handle }: Keys) -> Self {
        Self { lkey, rkey, handle }
    }
}

/// The program's own way of registering memory. Any thread may call it, and several at once: also one of
/// this library's, unless a `pindown_device` says that it is thread-bound.
/// Both functions return 0 or an errno value. ENOMEM means: evict something and try again.
/// Of this library, they may call pindown_invalidate. A fork handler calls deregister_range: install
/// any handler that locks your registrar before pindown_open.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Callbacks {
    user: *mut c_void,
    register_range: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            address: *mut c_void,
            length: usize,
            access: u32,
            keys: *mut Keys,
        ) -> c_int,
    >,
    deregister_range: Option<unsafe extern "C" fn(user: *mut c_void, keys: *const Keys) -> c_int>,
}

// SAFETY: the header tells the program that any thread may call them.
unsafe impl Send for Callbacks {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callbacks {}

fn returned(code: Option<c_int>) -> Result<(), DeviceError> {
    match code.map_or(libc::EINVAL, c_int::saturating_abs) {
        0 => Ok(()),
        libc::ENOMEM => Err(DeviceError::OutOfResources),
        libc::EFAULT => Err(DeviceError::BadAddress),
        code => Err(DeviceError::Other(code)),
    }
}

impl Registrar for Callbacks {
    type Key = pindown::Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Self::Key, DeviceError> {
        let (mut keys, address) = (Keys::NONE, ptr::with_exposed_provenance_mut(pages.start()));
        let (user, len, bits) = (self.user, pages.len(), access.bits());
        // SAFETY: the contract.
        returned(self.register_range.map(|it| unsafe { it(user, address, len, bits, &mut keys) }))?;
        Ok(keys.into())
    }

    unsafe fn deregister(&self, keys: Self::Key, _: Span) -> Result<(), DeviceError> {
        // SAFETY: the contract.
        returned(self.deregister_range.map(|it| unsafe { it(self.user, &keys.into()) }))
    }
}

impl Callbacks {
    pub(crate) fn device(&self) -> Outcome<Device> {
        given(self.register_range.and(self.deregister_range), "a function of the registrar")
            .map(|_| Device::custom(*self))
    }
}

/// A registrar with more abilities than `pindown_registrar` has room for. Start from zeros.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DeviceSpec {
    registrar: Callbacks,
    /// Registers `length` bytes from `offset` in a dma-buf, which work requests name as `address`. The
    /// descriptor is not its to close. NULL, or EOPNOTSUPP, means that the device cannot.
    register_dmabuf: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            descriptor: c_int,
            offset: u64,
            length: usize,
            address: u64,
            access: u32,
            keys: *mut Keys,
        ) -> c_int,
    >,
    /// The most regions at one time, and the most bytes in one. 0: no limit.
    max_regions: usize,
    max_region_bytes: usize,
    /// Not 0 if only the threads that use the context may call it. Freed memory is then deregistered
    /// by the next pin or pindown_collect, and less is kept cached when memory is short.
    is_thread_bound: u64,
}

impl DeviceSpec {
    /// Its size in the first version that had it.
    pub(crate) const FIRST_SIZE: usize = 48;

    pub(crate) fn device(self) -> Outcome<Device> {
        self.registrar.device().map(|_| Device::custom(self))
    }
}

impl Registrar for DeviceSpec {
    type Key = pindown::Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Self::Key, DeviceError> {
        self.registrar.register(pages, access)
    }

    unsafe fn deregister(&self, keys: Self::Key, pages: Span) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.deregister(keys, pages) }
    }

    fn limits(&self) -> DeviceLimits {
        let most = |limit| if limit == 0 { usize::MAX } else { limit };
        DeviceLimits::new(most(self.max_regions), most(self.max_region_bytes))
    }

    fn is_thread_bound(&self) -> bool {
        self.is_thread_bound != 0
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Self::Key, DeviceError> {
        let Some(DmaBuf { descriptor, offset, .. }) = dmabuf else {
            return self.register(pages, access);
        };
        let (mut keys, user, address) = (Keys::NONE, self.registrar.user, pages.start() as u64);
        // SAFETY: the contract.
        let code = self.register_dmabuf.map(|it| unsafe {
            it(user, descriptor, offset, pages.len(), address, access.bits(), &mut keys)
        });
        match returned(code.or(Some(libc::EOPNOTSUPP))) {
            Err(DeviceError::Other(libc::EOPNOTSUPP)) => Err(DeviceError::Unsupported),
            outcome => outcome.map(|()| keys.into()),
        }
    }
}

/// A protection domain of libibverbs.
pub(crate) struct Domain;

/// # Safety
/// `domain` is null, or an `ibv_pd` that outlives the device.
#[cfg_attr(not(feature = "verbs"), expect(unused_variables, reason = "it can only refuse"))]
pub(crate) unsafe fn adopted(domain: *mut Domain, fork_support: Switch) -> Outcome<Device> {
    #[cfg(feature = "verbs")]
    // SAFETY: the caller's promise.
    return Ok(Device::Verbs(unsafe { pindown::Verbs::adopt(domain.cast(), fork_support) }?));
    #[cfg(not(feature = "verbs"))]
    Err(failure(
        libc::ENOTSUP,
        "this libpindown has no RDMA support; install it with --features verbs",
    ))
}

pub(crate) fn domain_of(device: Option<&Device>) -> Outcome<*mut Domain> {
    match device {
        #[cfg(feature = "verbs")]
        Some(Device::Verbs(verbs)) => Ok(verbs.protection_domain().cast()),
        _ => Err(failure(libc::ENOENT, "that rail is no verbs device; see pindown_fallbacks")),
    }
}

/// One way out of the host. Start from zeros, and give one of `domain`, `registrar`, `device` and
/// `fabric_domain`. With none, it needs no key.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RailSpec {
    /// It has to outlive the context.
    domain: *mut Domain,
    registrar: *const Callbacks,
    /// In Mbit/s. 0: the port's, or else unknown, which makes all rails count as equal.
    bandwidth: u32,
    /// A remainder below this is not split further. 0: 8 KiB.
    min_piece: u32,
    /// The largest piece. 0: the port's, or else 1 GiB.
    max_piece: u32,
    /// It has to be 0.
    reserved: u32,
    device: *const DeviceSpec,
    /// sizeof(*device).
    device_size: usize,
    /// A domain of libfabric, which has to outlive the context and allow fi_mr_reg and fi_close on every
    /// thread that uses it, and the info that it was opened with.
    fabric_domain: *mut FabricDomain,
    fabric_info: *const FabricInfo,
    /// What each region is bound to, if the provider has FI_MR_ENDPOINT.
    fabric_endpoint: *mut FabricEndpoint,
    /// Not 0 if a peer names a byte by its offset in the region. For libfabric, the info says so.
    is_zero_based: u64,
    /// What sysfs calls its card, such as "mlx5_0", so that routes can prefer the nearest. NULL: that of the domain.
    card: *const c_char,
}

/// libfabric's `fid_domain`.
pub(crate) struct FabricDomain;
/// libfabric's `fi_info`.
pub(crate) struct FabricInfo;
/// libfabric's `fid_ep`.
pub(crate) struct FabricEndpoint;

impl RailSpec {
    /// Its size in version 1.0.
    pub(crate) const FIRST_SIZE: usize = 32;

    /// # Safety
    /// Its pointers keep the contract.
    pub(crate) unsafe fn rail(&self, fork_support: Switch) -> Outcome<Rail> {
        if self.reserved != 0 {
            return Err(failure(libc::EINVAL, "a rail's reserved field is set; start from zeros"));
        }
        let given = [
            self.domain.addr(),
            self.registrar.addr(),
            self.device.addr(),
            self.fabric_domain.addr(),
        ];
        // SAFETY: the caller's promise.
        let mut rail = unsafe {
            match given.map(|address| address != 0) {
                [false, false, false, false] => Rail::keyless(0),
                [true, false, false, false] => adopted(self.domain, fork_support)?.into(),
                [false, true, false, false] => (*self.registrar).device()?.into(),
                [false, false, true, false] => {
                    read_sized(self.device, self.device_size, DeviceSpec::FIRST_SIZE)?
                        .device()?
                        .into()
                }
                [false, false, false, true] => {
                    let (info, endpoint) = (self.fabric_info.cast(), self.fabric_endpoint.cast());
                    Device::Fabric(Fabric::adopt(self.fabric_domain.cast(), info, endpoint)?).into()
                }
                _ => {
                    return Err(failure(
                        libc::EINVAL,
                        "a rail has more than one of a domain, a registrar and a device; give one",
                    ));
                }
            }
        };
        // SAFETY: the caller's promise.
        rail.card =
            Some(unsafe { text(self.card) }?.to_owned()).filter(|it| !it.is_empty()).or(rail.card);
        let link = &mut rail.link;
        link.is_zero_based |= self.is_zero_based != 0;
        let fields = [
            (&mut link.bandwidth, self.bandwidth),
            (&mut link.min_piece, self.min_piece),
            (&mut link.max_piece, self.max_piece),
        ];
        fields.into_iter().filter(|(_, wish)| *wish != 0).for_each(|(field, wish)| *field = wish);
        Ok(rail)
    }
}
