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
//! What this reference shows is stable. Items that it hides serve pindown's other crates, and may
//! change in any release.
//!
//! [`Cache`]: cache::Cache

#![no_std]
#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod access;
#[doc(hidden)]
pub mod address_space;
mod arena;
pub mod cache;
pub mod conformance;
pub mod heap;
pub mod journal;
mod lock;
pub mod rails;
mod registrar;
pub mod shared;
pub mod sim;
mod size;
mod source;
mod span;
mod storage;
mod switch;
pub mod symmetric;
mod sync;
pub mod tree;
mod wire;

pub use access::Access;
pub use arena::Arena;
pub use lock::{Lock, SpinLock};
pub use registrar::{DeviceError, DeviceLimits, Registrar};
#[doc(hidden)]
pub use size::parse_size;
pub use source::{OutOfMemory, Source};
pub use span::{PageSize, Span};
pub use storage::Storage;
pub use switch::Switch;
pub use wire::DescriptorError;
