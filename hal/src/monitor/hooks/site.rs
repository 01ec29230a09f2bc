//! What each processor's module finds in a function.

use std::ffi::c_long;

/// A place where a function enters the kernel.
pub(super) enum Entrance {
    /// With the call's number if it is a constant, and the way to hook it if there is one.
    Open { number: Option<c_long>, site: Option<Site> },
    /// A copy of pindown has hooked it.
    Hooked { stub: usize },
}

/// Straight code that ends by entering the kernel. Nothing jumps into it, and its first
/// instruction has room for a jump.
#[derive(Debug)]
pub(super) struct Site {
    pub(super) address: usize,
    pub(super) bytes: Vec<u8>,
}
