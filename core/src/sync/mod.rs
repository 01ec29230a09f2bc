//! Every atomic that the core uses. None is wider than a pointer, for the sake of 32-bit targets.

#[cfg(all(test, loom))]
mod models;
#[cfg(all(test, loom))]
mod shadow;

pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicUsize, compiler_fence, fence,
};
#[cfg(all(test, loom))]
pub(crate) use shadow::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, compiler_fence, fence};
