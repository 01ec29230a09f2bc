//! The key for any buffer, fast: an RDMA registration cache for Linux programs.
//!
//! A [`Context`] registers memory with a verbs device, libfabric, io_uring, or with the program's own
//! [`Registrar`], and keeps the registrations for reuse.
//!
//! ```
//! use pindown::{Access, Context, Settings};
//!
//! let context = Context::open(&Settings::load()?)?;
//! let buffer = vec![0_u8; 16 << 10];
//! let lease = context.pin(buffer.as_ptr(), buffer.len(), Access::REMOTE_WRITE)?;
//! println!("rkey {:#x}", lease.keys().rkey);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | For | Start at |
//! | --- | --- |
//! | The key of any buffer | [`Context::pin`] |
//! | Memory that is registered already | [`Pool`] |
//! | A huge buffer on every card | [`Context::register`] |
//! | A large message over several devices | [`Context::route`] |
//! | Memory that a node's processes share | [`SharedPool`] |
//! | One heap in every process of a job | [`SymmetricHeap`] |
//! | A binding to another language | [`embed`] |
//!
//! The cache's calls fail with a [`CacheError`], which allocates nothing and has the figures as
//! fields. Everything else fails with an [`Error`], into which `?` converts the other errors.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[cfg(doctest)]
mod attempts;

// A module uses only those below it. docs/architecture.md has the order, and a test enforces it.
pub mod embed;
pub mod unstable;

mod symmetric;

mod shared;

mod context;

mod pool;
mod transfer;

mod caches;

mod device_memory;
mod monitor;
mod profile;
mod readers;

mod report;
mod settings;

mod diagnostics;

pub use caches::{Lease, MemoryRegion, OwnedLease, Registration};
pub use context::{Context, Rail, Statistics};
pub use pindown_core::DescriptorError;
pub use pindown_core::cache::{
    DeviceMemory, Error as CacheError, Limit, Location, Misses, Monitor as Watcher, Notice,
    Request, Statistics as CacheStatistics, Unwatched,
};
pub use pindown_core::rails::{Link, RailKey, Stopped};
pub use pindown_core::shared::{
    Backing, Block as SharedBlock, Bound as SizeBound, Owner, PoolSize as SharedSize,
    SegmentDescriptor, Statistics as SharedStatistics,
};
pub use pindown_core::symmetric::{Exchange, Remote, Target};
pub use pindown_core::{
    Access, DeviceError, DeviceLimits, DmaBuf, PageSize, Registrar, Span, Switch,
};
#[cfg(feature = "pmix")]
pub use pindown_hal::Pmix;
pub use pindown_hal::{
    Device, Error, ErrorKind, Fabric, FixedBuffers, Keys, Mlock, OwnerStatus, PageKind,
    SegmentStatus,
};
#[cfg(feature = "verbs")]
pub use pindown_hal::{ForkSafety, Verbs};
pub use pool::{Allocation, Block, Buffer, Hints, Pool, PoolAllocator, PoolStatistics};
pub use report::{MappingReport, PoolReport, Report};
pub use settings::{
    Backend, BlindSpot, LogLevel, Monitor, Origin, Setting, Settings, ShmBackend, SymmetricBackend,
};
pub use shared::SharedPool;
pub use symmetric::{NodeExchange, SymmetricHeap};
pub use transfer::{Choice, Piece, Pipeline, Plan, Route};
