//! Finding a provider, and opening a domain of pindown's own.

use std::ffi::CString;
use std::io;
use std::ptr::{self, null, null_mut};

use super::endpoint::OwnEndpoint;
use super::sys::{self, returned};
use crate::{Error, error};

const REMEDY: &str = "see the providers with fi_info -c FI_RMA -t FI_EP_RDM, and why one fails with FI_LOG_LEVEL=warn";

/// What pindown has opened. Any of them is null while it is being made.
#[derive(Debug)]
pub(crate) struct Opened {
    pub(crate) info: *mut sys::Info,
    fabric: *mut sys::Object<sys::FabricTable>,
    pub(super) domain: *mut sys::Domain,
    /// What regions are bound to, under `FI_MR_ENDPOINT`.
    pub(crate) endpoint: Option<OwnEndpoint>,
}

pub(crate) fn failure(action: &str, cause: io::Error) -> Error {
    Error::system(action, cause, REMEDY)
}

impl Opened {
    /// The first domain that can do RDMA writes, of those that `name` allows.
    pub(super) fn new(name: Option<&str>) -> Result<Self, Error> {
        sys::load()?;
        let mut parts = name.into_iter().flat_map(|it| it.splitn(2, ':')).map(CString::new);
        let mut part = || parts.next().transpose();
        let (Ok(provider), Ok(domain)) = (part(), part()) else {
            return Err(error!(InvalidInput, "a provider's name has a zero byte", "remove it"));
        };
        let mut this =
            Self { info: null_mut(), fabric: null_mut(), domain: null_mut(), endpoint: None };
        // SAFETY: the library is loaded. It frees the names with the hints, so they come from `malloc`.
        let found = unsafe {
            let hints = sys::fi_dupinfo(null()).as_mut();
            let hints = hints
                .ok_or_else(|| failure("list providers", io::ErrorKind::OutOfMemory.into()))?;
            let copy =
                |text: Option<CString>| text.map_or(null_mut(), |it| libc::strdup(it.as_ptr()));
            hints.caps = sys::RMA | sys::WRITE | sys::REMOTE_WRITE;
            (*hints.endpoint).kind = sys::EP_RDM;
            (*hints.fabric).provider = copy(provider);
            let wanted = &mut *hints.domain;
            (wanted.name, wanted.threading) = (copy(domain), sys::THREAD_SAFE);
            wanted.mr_mode = sys::MR_LOCAL
                | sys::MR_VIRT_ADDR
                | sys::MR_ALLOCATED
                | sys::MR_PROV_KEY
                | sys::MR_ENDPOINT;
            let found = sys::fi_getinfo(
                sys::fi_version().min(sys::NEWEST),
                null(),
                null(),
                0,
                ptr::from_ref(hints),
                &mut this.info,
            );
            sys::fi_freeinfo(hints);
            returned(found)
        };
        found.map_err(|cause| match (cause.raw_os_error(), name) {
            (Some(libc::ENODATA), Some(name)) => error!(
                NotFound,
                "libfabric has no provider {name:?} that can do RDMA here", "{REMEDY}"
            ),
            (Some(libc::ENODATA), None) => {
                error!(Unavailable, "libfabric has no provider that can do RDMA here", "{REMEDY}")
            }
            _ => failure("list libfabric's providers", cause),
        })?;
        // SAFETY: each call gets what the one before it has made.
        unsafe {
            returned(sys::fi_fabric((*this.info).fabric, &mut this.fabric, null_mut()))
                .map_err(|cause| failure("open a fabric", cause))?;
            let open = (*(*this.fabric).table).domain;
            returned(open(this.fabric.cast(), this.info, &mut this.domain, null_mut()))
                .map_err(|cause| failure("open a libfabric domain", cause))?;
            let binds = (*(*this.info).domain).mr_mode & sys::MR_ENDPOINT != 0;
            let endpoint = binds.then(|| OwnEndpoint::new(this.domain, this.info)).transpose();
            this.endpoint = endpoint.map_err(|cause| failure("open an endpoint", cause))?;
        }
        Ok(this)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.endpoint = None;
        // SAFETY: they are ours, and are not used again. A domain that is still in use needs the rest.
        unsafe {
            if sys::close(self.domain).and_then(|()| sys::close(self.fabric)).is_ok() {
                sys::fi_freeinfo(self.info);
            }
        }
    }
}
