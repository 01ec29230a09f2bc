//! Telling a full device from a bad range.
//!
//! A card that is out of translation entries may answer `EIO`, `EAGAIN` or `EFAULT`, and some drivers give
//! the last for the memlock limit too. Then only the memory itself can tell whether evicting may help.

use std::ops::ControlFlow;

use pindown_core::{Access, Span};

use crate::system::memory::{fault_in, require_mapped};
use crate::{Mappings, host};

/// Whether nothing about `pages` themselves keeps a device from pinning them with `access`.
#[cold]
pub fn is_pinnable(pages: Span, access: Access) -> bool {
    let writes = access.with_implied().contains(Access::LOCAL_WRITE);
    let is_accessible = |mappings: Mappings| {
        let visit = |it: crate::Mapping| match it.is_accessible {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        };
        matches!(mappings.visit(pages, visit), Ok(None))
    };
    require_mapped(pages).is_ok()
        && Mappings::open().is_ok_and(is_accessible)
        && (!writes || fault_in(pages, host::page_size()).is_ok())
}
