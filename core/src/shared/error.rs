//! What can go wrong in a shared heap.

use crate::base::error::explain;
use crate::heap;

/// Why a shared heap refused a call. No block has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// There is no room, or the arguments are wrong.
    Heap(heap::Error),
    /// Its maker has not finished it.
    NotReady,
    /// It has this version of the format, which this build does not know.
    Version(u32),
    /// The memory holds something else.
    NotAPool,
    /// Its metadata holds an impossible value, or it was cut short.
    Corrupt,
    /// A process that is alive has held the lock for too long.
    #[non_exhaustive]
    TimedOut {
        /// The holder's slot.
        slot: u32,
    },
    /// Processes may map the pool at addresses that are aligned no better than this.
    Alignment(usize),
    /// A value is out of range.
    Limit(&'static str),
    /// Processes of an earlier release of pindown are using it.
    EarlierRelease,
    /// The block has been freed, or has passed to another owner.
    OtherOwner,
}

explain!(Error {
    Self::Heap(error) => ("{}", error.reason()), error.remedy();
    Self::NotReady =>
        ("the shared pool is not ready"), "check that the process that makes it is running";
    Self::Version(version) =>
        ("the shared pool has format version {version}"), "use the same pindown in every process";
    Self::EarlierRelease => ("processes of an earlier release of pindown are using the shared pool"),
        "use the same pindown in every process";
    Self::OtherOwner => ("that owner has no block at that offset"),
        "leave it alone, since it has been freed or has passed to another";
    Self::NotAPool => ("that segment is not a shared pool"), "check the name or the descriptor";
    Self::Corrupt => ("the shared pool was overwritten or truncated"),
        "find the stray write, and make a new one";
    Self::TimedOut { slot } =>
        ("the process in slot {slot} keeps the shared pool locked"), "let it continue, or end it";
    Self::Alignment(most) =>
        ("blocks of this shared pool can be aligned to at most {most} bytes"), "ask for less";
    Self::Limit(rule) => ("{rule}"), "";
});

impl From<heap::Error> for Error {
    fn from(error: heap::Error) -> Self {
        Self::Heap(error)
    }
}
