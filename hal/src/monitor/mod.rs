//! What notices that pages are released: hooks in libc, and the kernel's userfaultfd.

pub(crate) mod userfaultfd;

pub(crate) mod hooks;

pub(crate) mod tracker;

pub(crate) mod mappings;
mod uffd;
