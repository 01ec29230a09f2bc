//! Every failure outside the cache's own calls.

use std::fmt::Display;
use std::io;

use pindown_core::{
    DescriptorError, DeviceError, OutOfMemory, cache, heap, rails, shared, symmetric,
};

/// Why something could not be done. The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What sort of [`Error`] it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This host, or this build, does not have it.
    Unavailable,
    /// Nothing has that name.
    NotFound,
    /// A setting or an argument is wrong.
    InvalidInput,
    /// There is no room. Freeing or releasing something may help.
    OutOfMemory,
    /// It is in use, and the call can succeed once it is not.
    Busy,
    /// Another process did not do its part in time.
    TimedOut,
    /// Shared memory or a descriptor holds something that it cannot.
    Corrupt,
    /// Shared memory or a descriptor has a format that this build does not know.
    Version,
    /// Another PE failed or died. The message has its reason.
    Peer,
    /// The handle belongs to the parent of this forked process.
    Inherited,
    /// A system call failed, with this `errno` value.
    System(i32),
}

impl Error {
    /// An error that says `message`.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What sort of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn system(action: impl Display, cause: io::Error, remedy: &str) -> Self {
        let is_refusal = cause.kind() == io::ErrorKind::PermissionDenied;
        let kind = ErrorKind::System(cause.raw_os_error().unwrap_or(if is_refusal {
            libc::EACCES
        } else {
            libc::EIO
        }));
        Self::new(kind, format_args!("cannot {action}: {cause}; {remedy}"))
    }
}

impl From<cache::Error> for Error {
    fn from(error: cache::Error) -> Self {
        use cache::Error::*;
        let kind = match error {
            Exhausted { .. } | TooLarge { .. } => ErrorKind::OutOfMemory,
            Leased { .. } | Owned | TooManyLeases => ErrorKind::Busy,
            Inherited => ErrorKind::Inherited,
            Register { cause, .. } | Deregister { cause, .. } => ErrorKind::System(match cause {
                DeviceError::Other(code) => code,
                DeviceError::BadAddress => libc::EFAULT,
                _ => libc::ENOMEM,
            }),
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl From<heap::Error> for Error {
    fn from(error: heap::Error) -> Self {
        let is_short = matches!(error, heap::Error::OutOfMemory { .. });
        Self::new(if is_short { ErrorKind::OutOfMemory } else { ErrorKind::InvalidInput }, error)
    }
}

impl From<shared::Error> for Error {
    fn from(error: shared::Error) -> Self {
        use shared::Error::*;
        let kind = match error {
            Heap(error) => return error.into(),
            NotReady | TimedOut { .. } => ErrorKind::TimedOut,
            Version(_) => ErrorKind::Version,
            NotAPool | Corrupt => ErrorKind::Corrupt,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl From<symmetric::Error> for Error {
    fn from(error: symmetric::Error) -> Self {
        let lacks_key = matches!(error, symmetric::Error::NoKey(_));
        Self::new(if lacks_key { ErrorKind::Unavailable } else { ErrorKind::InvalidInput }, error)
    }
}

impl From<symmetric::BoardError> for Error {
    fn from(error: symmetric::BoardError) -> Self {
        let kind = match error {
            symmetric::BoardError::Gone(_) => ErrorKind::Peer,
            symmetric::BoardError::Version(_) => ErrorKind::Version,
            symmetric::BoardError::Late(_) => ErrorKind::TimedOut,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl From<rails::Stopped> for Error {
    fn from(stopped: rails::Stopped) -> Self {
        Self::new(Self::from(stopped.cause).kind, stopped)
    }
}

impl From<DescriptorError> for Error {
    fn from(error: DescriptorError) -> Self {
        let is_newer = matches!(error, DescriptorError::Version(_));
        Self::new(if is_newer { ErrorKind::Version } else { ErrorKind::Corrupt }, error)
    }
}

impl From<OutOfMemory> for Error {
    fn from(error: OutOfMemory) -> Self {
        Self::new(ErrorKind::OutOfMemory, error)
    }
}

/// The value of a system call, or the error that a negative one stands for.
pub(crate) fn checked<T: PartialOrd + Default>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// What the failure of a call that pins memory means for the cache.
pub(crate) fn device_error(cause: io::Error) -> DeviceError {
    match cause.raw_os_error().unwrap_or(libc::EIO) {
        // `EPERM` is what a memlock limit of 0 gives.
        libc::ENOMEM | libc::EAGAIN | libc::ENOSPC | libc::EPERM => DeviceError::OutOfResources,
        libc::EFAULT | libc::EOVERFLOW => DeviceError::BadAddress,
        code => DeviceError::Other(code),
    }
}
