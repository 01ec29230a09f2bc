//! What a key allows.

bitflags::bitflags! {
    /// The rights of a region. The empty set still lets the device read it locally, to send.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The local device may write. Implied by `REMOTE_WRITE` and `ATOMIC`.
        const LOCAL_WRITE = 1;
        /// A peer may read.
        const REMOTE_READ = 1 << 1;
        /// A peer may write.
        const REMOTE_WRITE = 1 << 2;
        /// A peer may do atomic operations.
        const ATOMIC = 1 << 3;
        /// The device may reorder its writes. A permission: a strict region can serve the request.
        const RELAXED_ORDERING = 1 << 4;
    }
}

impl Access {
    /// Only the rights that a peer gets.
    #[inline]
    pub const fn remote(self) -> Self {
        self.intersection(Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::ATOMIC))
    }

    /// Adds `LOCAL_WRITE` where another right implies it, and drops unknown bits.
    #[inline]
    pub const fn with_implied(self) -> Self {
        let known = self.intersection(Self::all());
        if known.intersects(Self::REMOTE_WRITE.union(Self::ATOMIC)) {
            known.union(Self::LOCAL_WRITE)
        } else {
            known
        }
    }
}
