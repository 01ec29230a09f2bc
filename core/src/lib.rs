//! The part of pindown that needs no operating system and no heap.
//!
//! The embedder supplies a [`Registrar`], which pins memory and makes keys, and some [`Storage`].
//! The [`Cache`] then hands out the key for any buffer. Hosted programs use the `pindown` crate,
//! which does this wiring for Linux.
//!
//! ```
//! use pindown_core::cache::{Cache, Config, Environment, Reader};
//! use pindown_core::{Access, PageSize, Storage, sim};
//!
//! let device = sim::Device::<64, 8>::new(0x10_0000, PageSize::KIB_4);
//! let mut bytes = [core::mem::MaybeUninit::uninit(); 8192];
//! let config = Config::new(PageSize::KIB_4, 8, 1 << 20);
//! let cache: Cache<_> = Cache::new(&device, config, Environment::BARE, Storage::new(&mut bytes))?;
//!
//! let key = cache.pin(Reader::SHARED, 0x10_0100, 5000, Access::REMOTE_READ)?.key();
//! let again = cache.pin(Reader::SHARED, 0x10_1000, 16, Access::REMOTE_READ)?;
//! assert_eq!(again.key(), key);
//! # Ok::<(), pindown_core::cache::Error>(())
//! ```
//!
//! Everything here is stable, except the module that the `unstable` feature adds.
//!
//! [`Cache`]: cache::Cache

#![no_std]
#![cfg_attr(not(feature = "unstable"), allow(unreachable_pub, reason = "`unstable` exports them"))]
#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// A module uses only those below it. docs/architecture.md has the order, and a test enforces it.
mod testing;

pub mod symmetric;

pub mod rails;
pub mod shared;

#[cfg(feature = "unstable")]
mod address_space;
pub mod cache;
pub mod heap;

pub mod journal;
mod readers;

mod storage;
pub mod tree;

mod base;
mod sync;

pub use base::access::Access;
pub use base::arena::Arena;
pub use base::lock::{Lock, SpinLock};
pub use base::registrar::{DeviceError, DeviceLimits, DmaBuf, Registrar};
pub use base::source::{OutOfMemory, Source};
pub use base::span::{PageSize, Span};
pub use base::switch::Switch;
pub use base::wire::DescriptorError;
pub use storage::Storage;
pub use testing::{conformance, sim};

/// The parts that pindown's hosted crates are built from. They may change in any release.
#[cfg(feature = "unstable")]
pub mod unstable {
    pub use crate::address_space::{AddressSpace, Kind, Record, System};
    pub use crate::base::error::Explain;
    pub use crate::base::gaps::gaps;
    pub use crate::base::size::{parse_shmem_size, parse_size};
    pub use crate::base::text::{Printable, Roughly};
    pub use crate::cache::environment::{Classifier, End, Observer, Terms};
    pub use crate::heap::allocator::STRATEGY_NAMES;
    pub use crate::heap::concurrent::{Concurrent, Freed, Resized};
    pub use crate::heap::relocate::relocate;
    pub use crate::heap::sizing::Sizing;
    pub use crate::rails::parts::Parts;
    pub use crate::shared::owners::inspect_pool;
    pub use crate::symmetric::frame::FrameHeader;
    pub use crate::symmetric::placement::candidates;
    pub use crate::symmetric::segment_exchange::{EXCHANGE_BYTES, ExchangeError, SegmentExchange};
}
