//! Linux bindings of the traits in `pindown-core`. They make system calls and take no decisions.
//!
//! Programs use the `pindown` crate, which chooses among these and wires them together.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(not(target_os = "linux"))]
compile_error!("pindown-hal needs Linux; on other systems, use pindown-core");

mod device;
mod error;
mod fixed_buffers;
mod hooks;
pub mod host;
mod lock;
mod loopback;
mod mappings;
mod memory;
mod mlock;
#[cfg(feature = "pmix")]
mod pmix;
mod process;
mod segment;
mod signals;
mod slots;
mod system_call;
mod thread;
mod userfaultfd;
#[cfg(feature = "verbs")]
mod verbs;
mod window;

pub use device::{Device, Keys};
pub use error::{Error, ErrorKind};
pub use fixed_buffers::FixedBuffers;
pub use hooks::{Canary, Hooks, keep_freed_memory};
pub use lock::FutexLock;
pub use loopback::{Endpoint, Loopback};
pub use mappings::{Mapping, Mappings};
pub use memory::{Anonymous, Pages};
pub use mlock::Mlock;
#[cfg(feature = "pmix")]
pub use pmix::Pmix;
pub use process::Process;
pub use segment::{Blueprint, FileSystem, Location, Segment, SegmentStatus};
pub use userfaultfd::Userfaultfd;
#[cfg(feature = "verbs")]
pub use verbs::{ForkSafety, Port, QueuePair, Verbs};
pub use window::{PageKind, Window};
