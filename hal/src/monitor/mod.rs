//! What notices that pages are released: hooks in libc, and the kernel's userfaultfd and inotify.

pub(crate) mod userfaultfd;

#[cfg_attr(not(has_hooks), path = "hooks/unsupported.rs")]
pub(crate) mod hooks;

pub(crate) mod hidden;

#[cfg(has_hooks)]
mod code;
pub(crate) mod files;
pub(crate) mod tracker;

pub(crate) mod hazard;
pub(crate) mod holes;
pub(crate) mod mappings;
mod uffd;
