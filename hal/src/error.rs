//! Failures to set something up.

use std::fmt::Display;
use std::io;

use pindown_core::DeviceError;

/// Why something could not be opened or made. The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct SetupError {
    kind: ErrorKind,
    message: String,
}

/// What sort of [`SetupError`] it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This host, or this build, does not have it.
    Unavailable,
    /// Nothing has that name.
    NotFound,
    /// A setting or an argument is wrong.
    InvalidInput,
    /// A system call failed, with this `errno` value.
    System(i32),
}

impl SetupError {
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
        let kind = ErrorKind::System(cause.raw_os_error().unwrap_or(libc::EIO));
        Self::new(kind, format_args!("cannot {action}: {cause}; {remedy}"))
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
