//! Every atomic that the core uses. None is wider than a pointer, for the sake of 32-bit targets.

pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicU8, AtomicU32, AtomicUsize, compiler_fence, fence,
};
