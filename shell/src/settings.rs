//! What a program can choose.

use std::fmt;
use std::str::FromStr;

use pindown_core::{PageSize, Switch};
use pindown_hal::{ErrorKind, SetupError};

/// The choices of one [`Context`](crate::Context). Start from the default and change fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What registers memory.
    pub backend: Backend,
    /// The RDMA device, such as `mlx5_0` or `mlx5_0:1`. Naming one means the verbs back end.
    /// Default: the first with an active port.
    pub device: Option<String>,
    /// Whether to switch on libibverbs' fork protection where the kernel needs it.
    pub fork_support: Switch,
    /// What tells the cache that pages were released.
    pub monitor: Monitor,
    /// Whether regions stay cached after their last lease. `Auto`: if a monitor works.
    pub leave_pinned: Switch,
    /// Whether a key may carry remote rights that were not asked for, which raises the hit rate.
    pub widen_rights: bool,
    /// Regions at one time. Default: what the device holds, up to 1,048,576.
    pub max_regions: Option<usize>,
    /// Bytes pinned at one time. Default: the memlock limit, up to three quarters of the memory.
    pub max_bytes: Option<usize>,
    /// Requests are rounded outward to this. Default: the system's page size. With a larger one,
    /// all of the rounded range has to be mapped.
    pub page_size: Option<PageSize>,
}

/// An enum whose variants have names that people type.
macro_rules! choice {
    ($(#[$doc:meta])* $setting:literal $name:ident { $($(#[$attribute:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$attribute])* $variant,)* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl FromStr for $name {
            type Err = SetupError;

            fn from_str(text: &str) -> Result<Self, SetupError> {
                match text.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(invalid(format_args!(
                        "{} cannot be {text:?}; choose one of: {}", $setting, [$($text),*].join(", ")
                    ))),
                }
            }
        }
    };
}

choice! {
    /// What registers memory.
    "backend" Backend {
        /// The first of the others that works here.
        #[default]
        Auto = "auto",
        /// An RDMA card. It needs the `verbs` feature.
        Verbs = "verbs",
        /// The fixed buffers of an io_uring.
        IoUring = "io_uring",
        /// Locked pages, where io_uring is forbidden.
        Mlock = "mlock",
    }
}

choice! {
    /// What tells the cache that pages were released.
    "monitor" Monitor {
        /// The program does, through [`Context::invalidate`](crate::Context::invalidate).
        Manual = "manual",
        /// Nothing does, so memory that pindown does not own is registered for each use.
        #[default]
        None = "none",
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> SetupError {
    SetupError::new(ErrorKind::InvalidInput, message)
}
