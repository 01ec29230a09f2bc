//! The operating system, as the core sees it.
#![allow(unsafe_code, reason = "vouches for the barrier")]

use std::sync::{OnceLock, Weak};

use pindown_core::cache::{Host, Limit};
use pindown_core::{DeviceError, Span};
use pindown_hal::{Process, host};

use crate::engine::Engine;

#[derive(Debug)]
pub(crate) struct Services {
    pub(crate) process: &'static Process,
    /// What can make room. It is set as soon as it exists.
    pub(crate) engine: OnceLock<Weak<Engine>>,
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

    fn relieve(&self, limit: Limit) -> bool {
        self.engine.get().and_then(Weak::upgrade).is_some_and(|engine| engine.relieve(limit))
    }

    fn deregistration_failed(&self, pages: Span, cause: DeviceError) {
        log::error!("cannot deregister {pages}, which stays pinned: {cause}");
    }
}
