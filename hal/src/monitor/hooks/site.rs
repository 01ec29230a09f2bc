//! What each processor's module finds in a function.

/// A place where a function enters the kernel.
pub(super) enum Entrance {
    /// With the instruction's address, and the way to hook it if there is one.
    Open { at: usize, site: Option<Site> },
    /// A copy of pindown has hooked it.
    Hooked { at: usize, stub: usize },
}

/// Code with room for a jump to a stub, which every way to one system call then takes.
#[derive(Debug)]
pub(super) struct Site {
    pub(super) address: usize,
    pub(super) bytes: Vec<u8>,
    /// Where in them the jump goes. With 0, they are straight code that ends by entering the kernel.
    /// Otherwise they start by entering it, and that place is padding.
    pub(super) room: usize,
    /// What follows the system call in the function's first bytes, which Open MPI and UCX overwrite
    /// whoever is inside. In libc the stub runs a copy, so that no thread returns into their jump.
    pub(super) tail: Vec<u8>,
}

/// Whose code a site is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    /// A small function of libc's, which has nothing in the flags or in the wide halves of vectors.
    Libc,
    /// Any other.
    Other,
}
