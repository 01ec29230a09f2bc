//! Linux bindings of the traits in `pindown-core`.
//!
//! Programs use the `pindown` crate, which chooses among these bindings. The types that it
//! re-exports are stable, and everything else here may change in any release.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(not(target_os = "linux"))]
compile_error!("pindown-hal needs Linux; on other systems, use pindown-core");

// A module uses only those below it. docs/architecture.md has the order, and a test enforces it.
mod probe;

mod cuda;
mod registrar;

mod monitor;

mod launch;
mod publish;
mod segment;

mod system;

pub use cuda::Cuda;
pub use launch::environment as launcher;
#[cfg(feature = "pmix")]
pub use launch::pmix::Pmix;
pub use monitor::files::{FileChanges, FileVersion, MappedFile};
pub use monitor::hazard::Hazard;
pub use monitor::holes::Holes;
pub use monitor::hooks::Hooks;
pub use monitor::mappings::{Census, FileView, Mapping, Mappings, parse_mapping};
pub use monitor::tracker::{Subscription, Tracker};
pub use monitor::userfaultfd::Userfaultfd;
pub use probe::Endpoint;
pub use probe::loopback::Loopback;
#[cfg(feature = "verbs")]
pub use probe::queue_pair::QueuePair;
pub use probe::round_libc::{RawCode, inline_call};
pub use publish::{Publication, Publisher};
pub use registrar::fabric::Fabric;
pub use registrar::fixed_buffers::FixedBuffers;
pub use registrar::mlock::Mlock;
#[cfg(feature = "verbs")]
pub use registrar::verbs::{ForkSafety, Port, Verbs};
pub use registrar::{
    Device, Keys, card_name, enable_on_demand, has_raw_keys, hides_pages, is_pinnable,
    lacks_atomics, may_cache, open_fabric,
};
pub use segment::{FileSystem, Location, OwnerStatus, Segment, SegmentOptions, SegmentStatus};
pub use system::cgroup::MemoryLimits;
pub use system::chores::{Chore, Occasion};
pub use system::error::{Error, ErrorKind};
pub use system::host;
pub use system::loader::{loaded_object_at, program_data};
pub use system::lock::{FutexLock, locked};
pub use system::memory::{Anonymous, Pages, touch};
pub use system::output::Output;
pub use system::page_kind::{PageKind, Placement};
pub use system::process::{PerProcess, Process};
pub use system::raw::raw;
pub use system::stack::with_ample_stack;
pub use system::storage::{InChild, WithStorage, ZeroedPages};
pub use system::thread::{AtThreadExit, Uncancellable, at_exit, in_parallel};
pub use system::topology::{Place, node_of};
