//! What every binding needs of Linux: errors, memory, threads, locks, fork and facts about the host.

pub(crate) mod error;
pub(crate) mod fork;
pub mod host;
pub(crate) mod lock;
pub(crate) mod memory;
mod pinned_pages;
pub(crate) mod process;
pub(crate) mod raw;
pub(crate) mod storage;
pub(crate) mod thread;
pub(crate) mod window;
