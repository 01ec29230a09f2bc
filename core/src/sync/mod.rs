//! Every atomic that the core uses. None is wider than a pointer, for the sake of 32-bit targets.

#[cfg(all(test, loom))]
pub(crate) mod shadow;

pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
#[cfg_attr(not(feature = "unstable"), expect(unused_imports, reason = "only it has flags"))]
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicUsize, compiler_fence, fence,
};
#[cfg(all(test, loom))]
pub(crate) use shadow::{
    AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicUsize, compiler_fence, fence,
};
