//! Linux bindings of the traits in `pindown-core`. They make system calls and take no decisions.
//!
//! This crate has no API of its own. Programs use the `pindown` crate, which chooses among the
//! bindings and re-exports the types that this reference shows. Everything else may change in any
//! release.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(not(target_os = "linux"))]
compile_error!("pindown-hal needs Linux; on other systems, use pindown-core");

mod device;
mod error;
mod fixed_buffers;
mod hooks;
#[doc(hidden)]
pub mod host;
mod lock;
mod loopback;
mod mappings;
mod memory;
mod mlock;
mod pinned_pages;
#[cfg(feature = "pmix")]
mod pmix;
mod process;
mod segment;
mod signals;
mod slots;
mod system_call;
mod thread;
mod tracker;
mod userfaultfd;
#[cfg(feature = "verbs")]
mod verbs;
mod window;

pub use device::{Device, Keys};
pub use error::{Error, ErrorKind};
pub use fixed_buffers::FixedBuffers;
pub use mlock::Mlock;
#[cfg(feature = "pmix")]
pub use pmix::Pmix;
pub use segment::SegmentStatus;
#[cfg(feature = "verbs")]
pub use verbs::{ForkSafety, Verbs};
pub use window::PageKind;

#[cfg(feature = "verbs")]
#[doc(hidden)]
pub use verbs::{Port, QueuePair};
#[doc(hidden)]
pub use {
    hooks::{Health, Hooks, keep_freed_memory},
    lock::{FutexLock, locked},
    loopback::{Endpoint, Loopback},
    mappings::{Mapping, Mappings},
    memory::{Anonymous, Pages},
    process::Process,
    segment::{Blueprint, FileSystem, Location, Segment},
    system_call::raw,
    tracker::{Subscription, Tracker},
    userfaultfd::Userfaultfd,
    window::Window,
};
