//! A domain of libfabric, as a registrar.
#![allow(unsafe_code, reason = "calls libfabric")]

pub(crate) mod discovery;
pub(crate) mod endpoint;
pub(crate) mod sys;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, io};

use pindown_core::rails::Link;
use pindown_core::{Access, DeviceError, DmaBuf, Registrar, Span};

use crate::system::error::device_error;
use crate::system::memory::{pointer_to, require_mapped};
use crate::system::streams::above_standard_streams;
use crate::{Error, Keys, Process, error};
use discovery::Opened;

/// How many keys that are taken one registration tries, before the domain counts as full.
const KEY_ATTEMPTS: usize = 1024;

/// Registers memory in a domain of libfabric.
///
/// A lease's `lkey` is the region's descriptor, its `rkey` the key, and its `handle` the `fid_mr`.
/// Some providers address a region by offset, so give a peer [`Link::remote_address`].
#[derive(Debug)]
#[doc(alias = "libfabric", alias = "OFI")]
pub struct Fabric {
    pub(crate) domain: NonNull<sys::Domain>,
    /// What regions are bound to, under `FI_MR_ENDPOINT`.
    endpoint: Option<NonNull<sys::Fid>>,
    pub(crate) own: Option<Opened>,
    name: String,
    mode: c_int,
    is_thread_safe: bool,
    /// In bytes, and 0 if the provider does not say.
    key_size: usize,
    /// The flags of each registration.
    flags: u64,
    link: Link,
    pub(crate) process: &'static Process,
}

// SAFETY: pindown opens only thread-safe domains, and whoever adopts one promises as much.
unsafe impl Send for Fabric {}
// SAFETY: as for `Send`.
unsafe impl Sync for Fabric {}

impl Fabric {
    /// Opens `name`, such as `tcp` or `verbs:mlx5_0`, or else the first provider that can do RDMA.
    pub(crate) fn open(name: Option<&str>) -> Result<Self, Error> {
        let own = above_standard_streams(|| Opened::new(name))?;
        let (domain, info) = (own.domain.cast(), own.info.cast());
        let endpoint = own.endpoint.as_ref().map_or(ptr::null_mut(), |it| it.endpoint.cast());
        // SAFETY: they belong together, and the result owns them.
        let mut fabric = unsafe { Self::adopt(domain, info, endpoint) }?;
        fabric.own = Some(own);
        Ok(fabric)
    }

    /// Registers in the program's own `fid_domain`, which was opened with the `fi_info` `info`.
    ///
    /// Under `FI_MR_ENDPOINT`, each region is bound to the `fid_ep` `endpoint`. Otherwise it may be null.
    ///
    /// # Safety
    /// Each pointer is null or live. The domain and the endpoint outlive this value, which a context
    /// keeps until its last owned lease, pool, block and registered heap are gone too. The domain allows
    /// `fi_mr_reg` and `fi_close` on every thread that uses the context. The program lets peers use a
    /// region's remote rights only while that is safe for the memory in it.
    #[doc(alias = "fid_domain")]
    pub unsafe fn adopt(
        domain: *mut c_void,
        info: *const c_void,
        endpoint: *mut c_void,
    ) -> Result<Self, Error> {
        let wrong = |what: &str| {
            error!(InvalidInput, "{what}", "pass the fid_domain, and the fi_info that opened it")
        };
        // SAFETY: the caller's promise.
        let (domain, info) = unsafe {
            let is_domain = |it: &NonNull<sys::Domain>| it.as_ref().fid.class == sys::CLASS_DOMAIN;
            (NonNull::new(domain.cast()).filter(is_domain), info.cast::<sys::Info>().as_ref())
        };
        let domain = domain.ok_or_else(|| wrong("that is no domain of libfabric"))?;
        // SAFETY: the caller's promise covers what the info points to.
        let (attributes, fabric, limits) = info
            .and_then(|it| unsafe {
                Some((it.domain.as_ref()?, it.fabric.as_ref()?, it.endpoint.as_ref()?))
            })
            .ok_or_else(|| wrong("the fi_info is null, or lacks attributes"))?;
        let text = |it: *mut c_char| {
            // SAFETY: as above.
            unsafe { it.as_ref().map_or(c"", |it| CStr::from_ptr(it)) }.to_string_lossy()
        };
        let name = format!("{}:{}", text(fabric.provider), text(attributes.name));
        let mode = match attributes.mr_mode {
            sys::MR_BASIC => sys::MR_VIRT_ADDR | sys::MR_ALLOCATED | sys::MR_PROV_KEY,
            mode => mode,
        };
        let unbound = || {
            error!(
                InvalidInput,
                "{name} binds each region to an endpoint (FI_MR_ENDPOINT)", "pass one"
            )
        };
        let endpoint = (mode & sys::MR_ENDPOINT != 0)
            .then(|| NonNull::new(endpoint.cast()).ok_or_else(unbound));

        let can_skip_cache = matches!(name.split([';', ':']).next(), Some("verbs" | "efa"));
        let mut link = Link::UNKNOWN;
        link.is_zero_based = mode & sys::MR_VIRT_ADDR == 0;
        if let Ok(largest @ 1..) = u32::try_from(limits.max_msg_size) {
            link.max_piece = link.max_piece.min(largest);
        }
        Ok(Self {
            domain,
            endpoint: endpoint.transpose()?,
            own: None,
            mode,
            is_thread_safe: attributes.threading == sys::THREAD_SAFE,
            key_size: attributes.mr_key_size,
            flags: if can_skip_cache { sys::MR_NOCACHE } else { 0 },
            link,
            name,
            process: Process::current()?,
        })
    }

    /// The provider and the domain, such as `tcp;ofi_rxm:eth0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn link(&self) -> Link {
        self.link
    }

    /// Whether keys are too long for an `rkey`, so that only `fi_mr_raw_attr` gives them.
    pub(crate) fn has_raw_keys(&self) -> bool {
        self.mode & sys::MR_RAW != 0 && self.key_size > size_of::<u64>()
    }

    /// Whether the provider may keep a cache of its own behind `fi_mr_reg`.
    pub(crate) fn may_cache(&self) -> bool {
        let is = |name, value: &str| env::var_os(name).is_some_and(|it| it == value);
        self.mode & sys::MR_ALLOCATED != 0
            && self.flags & sys::MR_NOCACHE == 0
            && !is("FI_MR_CACHE_MAX_COUNT", "0")
            && !is("FI_MR_CACHE_MONITOR", "disabled")
    }

    /// A key for a provider that lets its caller choose. It is from the upper half of the range,
    /// since programs count their own up from 0, and is not used again until that half runs out.
    fn next_key(&self) -> u64 {
        /// For the process, since contexts may share a domain. Relaxed: it guards no memory.
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let bytes = if self.key_size == 0 { 4 } else { self.key_size.min(8) };
        let half = 1_u64 << (8 * bytes - 1);
        // All ones would be `FI_KEY_NOTAVAIL`.
        half + COUNT.fetch_add(1, Relaxed) % (half - 1)
    }

    fn register_with(&self, pages: Span, access: u64, key: u64) -> io::Result<Keys> {
        let (domain, mut region) = (self.domain.as_ptr(), ptr::null_mut::<sys::Region>());
        // SAFETY: the domain and the endpoint are live, and the region is once the call has succeeded.
        unsafe {
            let (register, address) = ((*(*domain).regions).register, pointer_to(pages));
            sys::returned(register(
                domain.cast(),
                address,
                pages.len(),
                access,
                0,
                key,
                self.flags,
                &mut region,
                ptr::null_mut(),
            ))?;
            if let Some(endpoint) = self.endpoint {
                sys::enable(region.cast(), &[(endpoint.as_ptr(), 0)])
                    .inspect_err(|_| _ = sys::close(region))?;
            }
            let lkey = (*region).descriptor.expose_provenance() as u64;
            Ok(Keys { lkey, rkey: (*region).key, handle: region.cast() })
        }
    }
}

fn flags(access: Access) -> u64 {
    let flags = [
        (Access::empty(), sys::SEND | sys::WRITE),
        (Access::LOCAL_WRITE, sys::RECV | sys::READ),
        (Access::REMOTE_READ, sys::REMOTE_READ),
        (Access::REMOTE_WRITE, sys::REMOTE_WRITE),
        (Access::ATOMIC, sys::REMOTE_READ | sys::REMOTE_WRITE),
    ];
    let wanted = flags.iter().filter(|(right, _)| access.with_implied().contains(*right));
    wanted.fold(0, |all, (_, flag)| all | flag)
}

impl Registrar for Fabric {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        self.process.require_own_device()?;
        // A provider that pins nothing would crash on a hole, in the middle of a transfer.
        require_mapped(pages)?;
        let chooses = self.mode & sys::MR_PROV_KEY == 0;
        for _ in 0..KEY_ATTEMPTS {
            match self.register_with(
                pages,
                flags(access),
                if chooses { self.next_key() } else { 0 },
            ) {
                Err(cause) if chooses && cause.raw_os_error() == Some(sys::ENOKEY) => {}
                outcome => return outcome.map_err(device_error),
            }
        }
        Err(DeviceError::OutOfResources)
    }

    unsafe fn deregister(&self, keys: Keys, _: Span) -> Result<(), DeviceError> {
        self.process.require_own_device()?;
        // SAFETY: the caller promises that the handle is a live `fid_mr`.
        unsafe { sys::close(keys.handle) }.map_err(device_error)
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        require_mapped(pages)
    }

    fn is_thread_bound(&self) -> bool {
        !self.is_thread_safe
    }

    /// A provider would take a bare address for the host's memory.
    fn register_device_memory(
        &self,
        _: Span,
        _: Access,
        _: Option<DmaBuf>,
    ) -> Result<Keys, DeviceError> {
        Err(DeviceError::Unsupported)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        // A forked child shares the parent's objects.
        std::mem::forget(self.own.take_if(|_| self.process.is_inherited()));
    }
}
