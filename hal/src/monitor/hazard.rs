//! What code that has no hooks can do to memory.

use std::fmt::Display;

/// The worst that some code can do without the hooks seeing it. The mildest comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hazard {
    /// Nothing that leaves a stale key, so hooks alone are exact.
    #[default]
    None,
    /// It can drop pages but cannot map any. The kernel reports that in time, so a watch is enough.
    Discards,
    /// It can make any call. The kernel reports an unmap late, so each hit has to be checked too.
    Remaps,
}

impl Hazard {
    /// Says that `file` has this hazard.
    pub fn blame(self, file: impl Display) -> String {
        let what = if self == Self::Discards { "discard pages" } else { "replace memory" };
        format!("{file} has system calls of its own, which can {what} and cannot be hooked")
    }
}
