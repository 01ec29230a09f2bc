//! Every failure outside the cache's own calls.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use pindown_core::unstable::{ExchangeError, Explain};
use pindown_core::{
    DescriptorError, DeviceError, OutOfMemory, cache, heap, rails, shared, symmetric,
};

/// Why something could not be done. Its message is the reason and then the remedy.
///
/// Its [`source`](std::error::Error::source) is the error that it was made from, if any: an
/// `io::Error`, or one of the core's with its figures. That is how to tell a cache that is full
/// from a buffer that can never fit, which both have the kind `OutOfMemory`.
///
/// ```
/// use std::error::Error as _;
/// # use {pindown_core::cache::Error as CacheError, pindown_hal::Error};
///
/// fn is_worth_retrying(error: &Error) -> bool {
///     error.source().and_then(|it| it.downcast_ref()).is_some_and(CacheError::is_retryable)
/// }
///
/// let error = Error::from(CacheError::TooManyLeases);
/// assert_eq!((error.reason(), error.remedy()), ("the region has too many leases", Some("release some")));
/// assert!(is_worth_retrying(&error));
/// ```
#[derive(Clone, Debug)]
pub struct Error {
    /// Outside the box. With an error of one word, the compiler tests each fast path's result twice.
    kind: ErrorKind,
    details: Box<Details>,
}

#[derive(Clone, Debug)]
struct Details {
    reason: String,
    remedy: String,
    source: Option<Source>,
}

/// It is only ever read, so a panic cannot leave it half changed.
type Source = Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>;

/// Makes an [`Error`] from a kind, a reason and perhaps a remedy.
///
/// Each text is a format string, or one with its arguments in parentheses.
#[macro_export]
macro_rules! error {
    (@text ($($arguments:tt)+)) => { format_args!($($arguments)+) };
    (@text $text:tt) => { format_args!($text) };
    ($kind:ident, $reason:tt $(, $remedy:tt)? $(,)?) => {
        $crate::Error::new($crate::ErrorKind::$kind, $crate::error!(@text $reason))
            $(.with_remedy($crate::error!(@text $remedy)))?
    };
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
    /// An error whose reason is `message`.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let (reason, remedy) = (message.to_string(), String::new());
        Self { kind, details: Box::new(Details { reason, remedy, source: None }) }
    }

    /// Adds what to do about it.
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl fmt::Display) -> Self {
        self.details.remedy = remedy.to_string();
        self
    }

    /// Adds the error that it was made from.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.details.source = Some(Arc::new(AssertUnwindSafe(Box::new(source))));
        self
    }

    /// Puts `context` and a colon before the reason, and keeps the rest.
    #[must_use]
    pub fn with_context(mut self, context: impl fmt::Display) -> Self {
        self.details.reason = format!("{context}: {}", self.details.reason);
        self
    }

    /// What sort of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong.
    pub fn reason(&self) -> &str {
        &self.details.reason
    }

    /// What to do about it, unless the reason says that already.
    pub fn remedy(&self) -> Option<&str> {
        Some(self.details.remedy.as_str()).filter(|remedy| !remedy.is_empty())
    }

    pub(crate) fn system(action: impl fmt::Display, cause: io::Error, remedy: &str) -> Self {
        let is_refusal = cause.kind() == io::ErrorKind::PermissionDenied;
        let code =
            cause.raw_os_error().unwrap_or(if is_refusal { libc::EACCES } else { libc::EIO });
        Self::new(ErrorKind::System(code), format_args!("cannot {action}: {cause}"))
            .with_remedy(remedy)
            .with_source(cause)
    }

    fn of_core(kind: ErrorKind, error: impl Explain + Copy + Send + Sync + 'static) -> Self {
        Self::new(kind, error.reason()).with_remedy(error.remedy()).with_source(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason())?;
        self.remedy().map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.details.source.as_ref().map(|source| &*source.0 as _)
    }
}

/// Errors are equal if they have the same kind and the same message.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind() && self.to_string() == other.to_string()
    }
}

impl Eq for Error {}

impl From<cache::Error> for Error {
    fn from(error: cache::Error) -> Self {
        use cache::Error::*;
        let kind = match error {
            Exhausted { .. } | NoRoom { .. } | TooLarge { .. } => ErrorKind::OutOfMemory,
            Leased { .. } | Owned | TooManyLeases => ErrorKind::Busy,
            Inherited => ErrorKind::Inherited,
            DeviceMemory { .. } => ErrorKind::Unavailable,
            Register { cause, .. } | Deregister { cause, .. } => ErrorKind::System(match cause {
                DeviceError::Other(code) => code,
                DeviceError::BadAddress => libc::EFAULT,
                DeviceError::Unsupported => libc::EOPNOTSUPP,
                _ => libc::ENOMEM,
            }),
            _ => ErrorKind::InvalidInput,
        };
        Self::of_core(kind, error)
    }
}

impl From<heap::Error> for Error {
    fn from(error: heap::Error) -> Self {
        let is_short = matches!(error, heap::Error::OutOfMemory { .. });
        Self::of_core(
            if is_short { ErrorKind::OutOfMemory } else { ErrorKind::InvalidInput },
            error,
        )
    }
}

impl From<shared::Error> for Error {
    fn from(error: shared::Error) -> Self {
        use shared::Error::*;
        let kind = match error {
            Heap(error) => return error.into(),
            NotReady | TimedOut { .. } => ErrorKind::TimedOut,
            Version(_) | EarlierRelease => ErrorKind::Version,
            NotAPool | Corrupt => ErrorKind::Corrupt,
            OtherOwner => ErrorKind::NotFound,
            _ => ErrorKind::InvalidInput,
        };
        Self::of_core(kind, error)
    }
}

impl From<symmetric::Error> for Error {
    fn from(error: symmetric::Error) -> Self {
        let lacks_key = matches!(error, symmetric::Error::NoKey(_));
        Self::of_core(
            if lacks_key { ErrorKind::Unavailable } else { ErrorKind::InvalidInput },
            error,
        )
    }
}

impl From<ExchangeError> for Error {
    fn from(error: ExchangeError) -> Self {
        let kind = match error {
            ExchangeError::Gone(_) => ErrorKind::Peer,
            ExchangeError::Version(_) => ErrorKind::Version,
            ExchangeError::Late(_) => ErrorKind::TimedOut,
            _ => ErrorKind::InvalidInput,
        };
        Self::of_core(kind, error)
    }
}

impl From<rails::Stopped> for Error {
    fn from(stopped: rails::Stopped) -> Self {
        Self::of_core(Self::from(stopped.cause).kind(), stopped)
    }
}

impl From<DescriptorError> for Error {
    fn from(error: DescriptorError) -> Self {
        let is_newer = matches!(error, DescriptorError::Version(_));
        Self::of_core(if is_newer { ErrorKind::Version } else { ErrorKind::Corrupt }, error)
    }
}

impl From<OutOfMemory> for Error {
    fn from(error: OutOfMemory) -> Self {
        Self::of_core(ErrorKind::OutOfMemory, error)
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
