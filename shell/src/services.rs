//! The operating system, as the core sees it.
#![allow(unsafe_code, reason = "vouches for the barrier")]

use pindown_core::cache::Host;
use pindown_core::{DeviceError, Span};
use pindown_hal::{Process, host};

#[derive(Debug)]
pub(crate) struct Services {
    pub(crate) process: &'static Process,
}

// SAFETY: `membarrier` returns only when every running thread of the process has fenced.
unsafe impl Host for Services {
    fn barrier(&self) -> bool {
        host::barrier()
    }

    fn pause(&self, round: u32) {
        host::pause(round);
    }

    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    fn deregistration_failed(&self, pages: Span, cause: DeviceError) {
        log::error!("cannot deregister {pages}, which stays pinned: {cause}");
    }
}
