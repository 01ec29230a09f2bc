//! What a driver means when it refuses a registration.
//!
//! bnxt_re, qedr and ocrdma answer `EFAULT` whatever keeps them from pinning the pages, even the
//! memlock limit. Then only the memory itself can tell whether evicting something may help.

use std::io;
use std::ops::ControlFlow;

use pindown_core::{Access, DeviceError, Span};
use procfs_core::process::Status;

use crate::system::error::device_error;
use crate::system::memory::{fault_in, require_mapped};
use crate::{Mappings, host};

#[cold]
pub(super) fn meaning(cause: io::Error, pages: Span, access: Access) -> DeviceError {
    // Hiding a hole fails first, and with the code for "out of memory".
    if let Err(hole) = require_mapped(pages) {
        return hole;
    }
    match cause.raw_os_error() {
        Some(libc::EFAULT) if is_for_want_of_room(pages, access) == Some(true) => {
            DeviceError::OutOfResources
        }
        _ => device_error(cause),
    }
}

fn is_for_want_of_room(pages: Span, access: Access) -> Option<bool> {
    let mut is_private = true;
    let inaccessible = Mappings::open().ok()?.visit(pages, |mapping| {
        is_private &= mapping.is_private;
        if mapping.is_accessible { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    if inaccessible.ok()?.is_some() {
        return Some(false);
    }
    if is_private {
        let writes = access.with_implied().contains(Access::LOCAL_WRITE);
        return Some(!writes || fault_in(pages, host::page_size()).is_ok());
    }
    // The kernel refuses to pin some files' pages for good, so for those only the count can tell.
    let pinned = host::read_proc::<Status>("thread-self/status")?.vmpin? << 10;
    Some(pinned + pages.len() as u64 > host::memlock_limit()? as u64)
}
