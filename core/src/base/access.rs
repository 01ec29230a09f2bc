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

const VERBS: [(Access, u32); 5] = [
    (Access::LOCAL_WRITE, 1),
    (Access::REMOTE_WRITE, 2),
    (Access::REMOTE_READ, 4),
    (Access::ATOMIC, 8),
    (Access::RELAXED_ORDERING, 1 << 20),
];

impl Access {
    /// Only the rights that a peer gets.
    #[inline]
    pub const fn remote(self) -> Self {
        self.intersection(Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::ATOMIC))
    }

    /// The rights that the `IBV_ACCESS_*` `flags` stand for, whose bits differ from these. `None` if
    /// one of them stands for none.
    ///
    /// ```
    /// # use pindown_core::Access;
    /// const IBV_ACCESS_REMOTE_WRITE: u32 = 2;
    /// assert_eq!(Access::from_verbs(IBV_ACCESS_REMOTE_WRITE), Some(Access::REMOTE_WRITE));
    /// assert_eq!((Access::REMOTE_READ.to_verbs(), Access::from_verbs(16)), (4, None));
    /// ```
    #[doc(alias = "ibv_access_flags")]
    pub fn from_verbs(flags: u32) -> Option<Self> {
        let access: Self = VERBS.iter().filter(|it| flags & it.1 != 0).map(|it| it.0).collect();
        (access.to_verbs() & flags == flags).then_some(access)
    }

    /// The `IBV_ACCESS_*` flags for `ibv_reg_mr`, with those that are implied.
    pub fn to_verbs(self) -> u32 {
        VERBS.iter().filter(|it| self.with_implied().contains(it.0)).map(|it| it.1).sum()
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
