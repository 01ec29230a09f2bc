//! A protection domain of libibverbs, as a registrar.
#![allow(unsafe_code, reason = "calls libibverbs")]

mod discovery;
mod extensions;
mod fork;
mod on_demand;
pub(crate) mod sys;

pub use discovery::Port;
pub use fork::ForkSafety;

use std::ffi::{CStr, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use pindown_core::rails::Link;
use pindown_core::{Access, DeviceError, DeviceLimits, DmaBuf, Registrar, Span, Switch};
use procfs_core::process::Status;

use crate::system::error::{checked, device_error};
use crate::system::memory::{pointer_to, require_mapped};
use crate::{Error, Keys, Process, error, host};
use discovery::Card;
use on_demand::OnDemand;

/// Registers memory with an RDMA card.
#[derive(Debug)]
pub struct Verbs {
    pub(crate) domain: NonNull<sys::ibv_pd>,
    /// The card and its port, if pindown opened them and so owns the domain.
    pub(crate) own: Option<(Card, u8)>,
    limits: DeviceLimits,
    fork_safety: ForkSafety,
    /// Whether libibverbs hides registered pages from children, which it may do unasked.
    hides_pages: OnceLock<bool>,
    /// Present if it has been switched on.
    on_demand: Option<OnDemand>,
    pub(crate) process: &'static Process,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Verbs {}
// SAFETY: as for `Send`.
unsafe impl Sync for Verbs {}

impl Verbs {
    /// Opens `name`, such as `mlx5_0` or `mlx5_0:1`, or else the first device with an active port.
    pub fn open(name: Option<&str>, fork_support: Switch) -> Result<Self, Error> {
        discovery::require_sysfs()?;
        let fork_safety = ForkSafety::init(fork_support)?;
        let (card, port) = match name {
            Some(name) => discovery::open(name)?,
            None => discovery::open(&Port::active(1, fork_support)?[0].name())?,
        };
        let (limits, process) = (limits(card.context())?, Process::current()?);
        // SAFETY: the context is open.
        let domain = NonNull::new(unsafe { sys::ibv_alloc_pd(card.context()) })
            .ok_or_else(|| failure("allocate a protection domain", io::Error::last_os_error()))?;
        let own = Some((card, port));
        Ok(Self {
            domain,
            own,
            limits,
            fork_safety,
            hides_pages: OnceLock::new(),
            on_demand: None,
            process,
        })
    }

    /// Registers in the program's own `ibv_pd`, which stays the program's.
    ///
    /// # Safety
    /// `domain` is null or a live `ibv_pd` that outlives this value, which a context keeps until its
    /// last owned lease, pool, block and registered heap are gone too. The program lets peers use a
    /// region's remote rights only while that is safe for the memory in it.
    #[doc(alias = "ibv_pd")]
    pub unsafe fn adopt(domain: *mut c_void, fork_support: Switch) -> Result<Self, Error> {
        let domain = NonNull::new(domain.cast::<sys::ibv_pd>()).ok_or_else(|| {
            error!(InvalidInput, "the protection domain is null", "pass what ibv_alloc_pd returned")
        })?;
        let fork_safety = ForkSafety::init(fork_support)?;
        // SAFETY: the caller's promise.
        let (limits, process) = (limits(unsafe { domain.as_ref() }.context)?, Process::current()?);
        Ok(Self {
            domain,
            own: None,
            limits,
            fork_safety,
            hides_pages: OnceLock::new(),
            on_demand: None,
            process,
        })
    }

    /// The `ibv_pd`, in which the program makes its queue pairs.
    pub fn protection_domain(&self) -> *mut c_void {
        self.domain.as_ptr().cast()
    }

    /// The device's name and the port, if pindown opened them.
    pub fn port(&self) -> Option<(&str, u8)> {
        self.own.as_ref().map(|(card, port)| (card.name(), *port))
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: the domain is live, and so are its device and that one's name.
        let name = unsafe {
            CStr::from_ptr(sys::ibv_get_device_name((*self.domain.as_ref().context).device))
        };
        name.to_string_lossy().into()
    }

    /// What its port can carry. For an adopted domain, that is the first that is active.
    pub(crate) fn link(&self) -> Link {
        // SAFETY: the domain is live.
        let context = unsafe { self.domain.as_ref() }.context;
        let numbers = self.port().map_or(1..=u8::MAX, |(_, number)| number..=number);
        let mut ports = numbers.map_while(|number| Port::query(context, "", number));
        ports.find(|port| port.is_active).map_or(Link::UNKNOWN, |port| port.link)
    }

    /// What keeps registered pages with this process when it forks.
    pub fn fork_safety(&self) -> &ForkSafety {
        &self.fork_safety
    }

    /// Whether a forked child lacks the pages that are registered. It is known once one has been.
    pub(crate) fn hides_pages(&self) -> bool {
        self.hides_pages.get() == Some(&true)
    }

    /// Whether the device says that it does atomics.
    pub(crate) fn has_atomics(&self) -> bool {
        // SAFETY: the domain is live.
        let device = discovery::attributes(unsafe { self.domain.as_ref() }.context);
        device.is_ok_and(|it| it.atomic_cap != sys::IBV_ATOMIC_NONE)
    }

    /// Fails in a forked child, or if the program has closed the device's descriptor. The library
    /// would write its commands to whichever file has that number.
    fn require_own(&self) -> Result<(), DeviceError> {
        self.process.require_own_device()?;
        self.own
            .as_ref()
            .map_or(Ok(()), |(card, _)| card.commands.checked().map(drop).map_err(device_error))
    }

    pub(crate) fn enable_on_demand(&mut self, transports: &str) -> Result<(), Error> {
        // SAFETY: the domain is live.
        self.on_demand = Some(OnDemand::of(unsafe { self.domain.as_ref() }.context, transports)?);
        Ok(())
    }

    fn register_raw(&self, pages: Span, access: Access) -> io::Result<Keys> {
        let (domain, address) = (self.domain.as_ptr(), pages.start() as u64);
        // SAFETY: the domain is live, and the kernel checks the range. Unlike `ibv_reg_mr`, this
        // call drops the optional flag where the kernel lacks it.
        unsafe {
            keys_of(sys::ibv_reg_mr_iova2(
                domain,
                pointer_to(pages),
                pages.len(),
                address,
                access.to_verbs(),
            ))
        }
    }
}

/// # Safety
/// `region` is what a call that registers has just returned.
unsafe fn keys_of(region: *mut sys::ibv_mr) -> io::Result<Keys> {
    // SAFETY: the caller's promise.
    let made = unsafe { region.as_ref() }.ok_or_else(io::Error::last_os_error)?;
    Ok(Keys { lkey: made.lkey.into(), rkey: made.rkey.into(), handle: region.cast() })
}

#[cold]
fn meaning(cause: io::Error, pages: Span) -> DeviceError {
    let is_past_limit = || {
        let pinned = host::read_proc::<Status>("thread-self/status")?.vmpin? << 10;
        Some(pinned + pages.len() as u64 > host::memlock_limit()? as u64)
    };
    match (require_mapped(pages), device_error(cause)) {
        // Hiding a hole fails first, and with the code for "out of memory".
        (Err(hole), _) => hole,
        // bnxt_re, qedr and ocrdma answer that whatever keeps them from pinning.
        (_, DeviceError::BadAddress) if is_past_limit() == Some(true) => {
            DeviceError::OutOfResources
        }
        (_, error) => error,
    }
}

fn limits(context: *mut sys::ibv_context) -> Result<DeviceLimits, Error> {
    let device = discovery::attributes(context)?;
    // A driver that leaves one at 0 knows of no limit.
    let known = |most: u64| usize::try_from(most).ok().filter(|&it| it != 0).unwrap_or(usize::MAX);
    Ok(DeviceLimits::new(known(device.max_mr.max(0) as u64), known(device.max_mr_size)))
}

pub(crate) fn failure(action: &str, cause: io::Error) -> Error {
    let remedy = "check the device with ibv_devinfo, the access to /dev/infiniband, and ulimit -l";
    Error::system(action, cause, remedy)
}

/// Most verbs return their error code. A few providers return -1 and set `errno`.
pub(crate) fn returned(code: i32) -> io::Result<()> {
    match checked(code)? {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code)),
    }
}

impl Registrar for Verbs {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        self.require_own()?;
        if let Some(on_demand) = self.on_demand.as_ref().filter(|it| it.supports(access)) {
            // The card would find a hole only in the middle of a transfer.
            require_mapped(pages)?;
            return on_demand.register(self, pages, access).map_err(device_error);
        }
        let hides_pages = *self.hides_pages.get_or_init(|| fork::hides_pages(self));
        if hides_pages && access.with_implied().contains(Access::LOCAL_WRITE) {
            fork::prepare_to_split(pages);
        }
        let keys = self.register_raw(pages, access).map_err(|cause| meaning(cause, pages))?;
        if hides_pages && let Err(cause) = fork::hide(pages) {
            // SAFETY: the keys were just made.
            unsafe { self.deregister(keys, pages)? };
            return Err(device_error(cause));
        }
        Ok(keys)
    }

    unsafe fn deregister(&self, keys: Keys, _: Span) -> Result<(), DeviceError> {
        self.require_own()?;
        if self.on_demand.iter().flat_map(OnDemand::implicit_keys).any(|it| it == keys) {
            return Ok(());
        }
        // SAFETY: the caller promises that the handle is a live `ibv_mr`.
        returned(unsafe { sys::ibv_dereg_mr(keys.handle.cast()) }).map_err(device_error)
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        require_mapped(pages)
    }

    fn limits(&self) -> DeviceLimits {
        let mut limits = self.limits;
        // Hiding a region splits its mapping in three.
        if self.fork_safety == ForkSafety::Hidden || super::is_asked_to_hide() {
            limits.max_regions = limits.max_regions.min(host::max_map_count() / 4);
        }
        limits
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Keys, DeviceError> {
        self.require_own()?;
        let Some(DmaBuf { descriptor, offset, .. }) = dmabuf else {
            return self.register_raw(pages, access).map_err(device_error);
        };
        let (domain, address, flags) =
            (self.domain.as_ptr(), pages.start() as u64, access.to_verbs() as i32);
        // SAFETY: the domain is live, and the kernel checks the rest.
        unsafe {
            keys_of(sys::ibv_reg_dmabuf_mr(domain, offset, pages.len(), address, descriptor, flags))
        }
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS) => {
                DeviceError::Unsupported
            }
            _ => device_error(cause),
        })
    }

    fn is_on_demand(&self, access: Access) -> bool {
        self.on_demand.as_ref().is_some_and(|it| it.supports(access))
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        for keys in self.on_demand.take().iter().flat_map(OnDemand::implicit_keys) {
            // SAFETY: every region that had these keys has ended.
            let _ = unsafe { self.deregister(keys, Span::ALL) };
        }
        let Some(own) = self.own.take() else { return };
        // SAFETY: the domain is ours, and is not used again.
        let free = || unsafe { sys::ibv_dealloc_pd(self.domain.as_ptr()) } == 0;
        // A forked child shares the parent's objects. A domain that is still in use needs its card.
        if self.process.is_inherited() || !own.0.commands.is_current() || !free() {
            std::mem::forget(own);
        }
    }
}
