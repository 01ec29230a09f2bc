//! What every binding needs of Linux: errors, memory, threads, locks, fork and facts about the host.

pub(crate) mod cgroup;
pub(crate) mod chores;
pub(crate) mod descriptor;
pub(crate) mod error;
pub(crate) mod fork;
pub mod host;
pub(crate) mod last_thread;
pub(crate) mod library;
pub(crate) mod loader;
pub(crate) mod lock;
pub(crate) mod memory;
pub(crate) mod output;
pub(crate) mod page_kind;
mod pinned_pages;
pub(crate) mod process;
pub(crate) mod raw;
pub(crate) mod stack;
pub(crate) mod storage;
pub(crate) mod streams;
pub(crate) mod thread;
pub(crate) mod topology;
