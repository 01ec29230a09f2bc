//! What notices that pages are released: hooks in libc, and the kernel's userfaultfd and inotify.

pub(crate) mod userfaultfd;

pub(crate) mod files;
pub(crate) mod hooks;

pub(crate) mod tracker;

pub(crate) mod mappings;
mod uffd;
