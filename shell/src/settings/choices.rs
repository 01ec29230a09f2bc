//! The settings that choose among named things.

use std::fmt;
use std::str::FromStr;

use pindown_hal::{Error, error};

use super::kinds::Kind;

/// An enum whose variants have names that people type.
macro_rules! choice {
    ($(#[$doc:meta])* $setting:literal $name:ident { $($(#[$attribute:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$attribute])* $variant,)* }

        impl $name {
            pub(super) const KIND: Kind<Self> = Kind {
                accepts: || [$($text),*].join(", "),
                parse: |text| text.parse().ok(),
                show: Self::to_string,
            };
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(error!(InvalidInput, ("{} cannot be {text:?}", $setting), ("choose one of: {}", (Self::KIND.accepts)()))),
                }
            }
        }
    };
}

choice! {
    /// What registers memory.
    "backend" Backend {
        /// The first that works here of `Verbs`, `IoUring` and `Mlock`.
        #[default]
        Auto = "auto",
        /// An RDMA card. It needs the `verbs` feature.
        Verbs = "verbs",
        /// The fixed buffers of an io_uring.
        IoUring = "io_uring",
        /// Locked pages, where io_uring is forbidden.
        Mlock = "mlock",
        /// A domain of libfabric that only the command can use. A program adopts its own.
        Libfabric = "libfabric",
    }
}

choice! {
    /// What tells the cache that pages were released.
    "monitor" Monitor {
        /// The cheapest that is exact for this process, of `Hooks`, `Layered`, `Both`, `Userfaultfd`
        /// and `None`. That can change as the process loads libraries.
        #[default]
        Auto = "auto",
        /// The kernel does. It takes a thread, and a system call on each hit.
        Userfaultfd = "userfaultfd",
        /// Hooks in the process's memory calls do, whose code stays patched for good. A hit makes no
        /// system call. If it is asked for by name, it is used even where some calls cannot be hooked.
        Hooks = "hooks",
        /// `Userfaultfd` and `Hooks`, which see each other's blind spots. Every hit is checked.
        Both = "both",
        /// The program does, for every kind of mapping, through
        /// [`Context::invalidate`](crate::Context::invalidate).
        Manual = "manual",
        /// Nothing does, so memory that pindown does not own is registered for each use.
        None = "none",
        /// `Hooks` over `Userfaultfd`. A hit makes no system call, and the kernel reports the pages
        /// that an io_uring discards. It becomes `Both` where that would not be exact.
        Layered = "layered",
        /// The same as `Auto`.
        Fastest = "fastest",
    }
}

choice! {
    /// What a shared pool is made of.
    "shm_backend" ShmBackend {
        /// The first of the others that works here.
        #[default]
        Auto = "auto",
        /// A file in the job's directory.
        Mmap = "mmap",
        /// An object of `shm_open`.
        Posix = "posix",
        /// A SysV segment, which the size of `/dev/shm` does not limit.
        Sysv = "sysv",
    }
}

choice! {
    /// What a symmetric heap is made of.
    "symmetric_backend" SymmetricBackend {
        /// The first of the others that works here.
        #[default]
        Auto = "auto",
        /// Memory that is registered with an RDMA card. It needs the `verbs` feature.
        Verbs = "verbs",
        /// A SysV segment.
        Sysv = "sysv",
        /// A file in the job's directory.
        Mmap = "mmap",
    }
}

choice! {
    /// How much pindown's own log says.
    "log" LogLevel {
        /// Nothing.
        #[default]
        Off = "off",
        /// Each thing that is wrong, once, with its remedy.
        Warn = "warn",
        /// Also what each context got when it was opened, and what it has done when it is closed.
        Info = "info",
        /// Also each registration and each deregistration.
        Debug = "debug",
    }
}

/// A way of releasing pages that a [`Monitor`] may miss, which leaves a stale key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlindSpot {
    /// A call that cannot be hooked: some inline instructions, or io_uring.
    RawCall,
    /// A call that the kernel does not report: `shmat` over other memory, `shmdt`, guard pages,
    /// and `mprotect` where that moves pinned pages.
    SilentCall,
    /// A call that is both of those.
    RawSilentCall,
    /// An unhooked unmap that races with an unhooked map and a pin. No monitor misses this.
    RawRace,
}

impl Monitor {
    /// What it can miss, or for `Auto` and `Fastest` what any of their choices can. `pindown verify`
    /// checks this on a host. `Manual` knows only what it is told.
    pub fn blind_spots(self) -> &'static [BlindSpot] {
        use BlindSpot::{RawCall, RawSilentCall, SilentCall};
        match self {
            Self::Auto | Self::Fastest | Self::Userfaultfd => &[SilentCall, RawSilentCall],
            Self::Hooks => &[RawCall, RawSilentCall],
            Self::Layered | Self::Both => &[RawSilentCall],
            Self::Manual | Self::None => &[],
        }
    }
}
