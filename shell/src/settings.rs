//! What a program can choose.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use pindown_core::heap::Strategy;
use pindown_core::{PageSize, Switch};
use pindown_hal::{Error, ErrorKind};

use crate::statistics::Fallbacks;

/// The choices of one [`Context`](crate::Context). Start from the default and change fields.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// Whether to add libc hooks to the monitor. Default: `Off`.
    pub use_mem_hooks: Switch,
    /// Whether to stop glibc's `malloc` from returning memory, for the whole process and for good.
    /// It raises the hit rate, and replaces no monitor. Default: `Off`.
    pub disable_sbrk: Switch,
    /// Vouches that nothing takes pages from shared and file-backed mappings except by unmapping
    /// them here: no hole is punched and no file is truncated, in any process.
    pub cache_shared_mappings: bool,
    /// Whether regions stay cached after their last lease. `Auto`: if a monitor works.
    pub leave_pinned: Switch,
    /// Whether a key may carry remote rights that were not asked for, which raises the hit rate.
    pub widen_rights: bool,
    /// Regions at one time. Default: what the device holds, up to 1,048,576.
    pub max_regions: Option<usize>,
    /// Bytes pinned at one time. Default: the memlock limit, up to three quarters of the memory.
    pub max_bytes: Option<usize>,
    /// Requests are rounded outward to this. Default: the system's page size. With a larger one,
    /// all of the rounded range has to be mapped, and `userfaultfd` alone caches nothing.
    pub page_size: Option<PageSize>,
    /// How pools place blocks: `bucket`, `tlsf` (or `basic`, `ptmalloc`) or `buddy`.
    pub allocator: String,
    /// The most that one registered pool holds. Default: as much as may be pinned.
    pub pool_max_bytes: Option<usize>,
    /// Whether freeing a leased block of a registered pool is an error. It slows every pin.
    pub check_leases: bool,
    /// How many blocks that are still allocated at close to list on standard error. Below 0: all.
    pub show_leaks: i64,
    /// What shared pools are made of.
    pub shm_backend: ShmBackend,
    /// Where job directories are made. Default: `/dev/shm`.
    pub shm_directory: Option<PathBuf>,
    /// Processes with the same job find each other's shared pools. Default: the launcher's id.
    pub job: Option<String>,
    /// Whether shared segments have huge pages.
    pub use_hugepages: Switch,
    /// The size of a new shared pool. Default: what the next four come to.
    pub shared_size: Option<usize>,
    /// The job's processes on this node. Default: what the launcher says, or else 1.
    pub local_processes: Option<usize>,
    /// Bytes of a shared pool for each of them.
    pub per_peer_size: usize,
    /// The least size of a shared pool.
    pub min_size: usize,
    /// The largest size of a shared pool.
    pub max_size: usize,
    /// How long to wait for another process.
    pub timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            device: None,
            fork_support: Switch::Auto,
            monitor: Monitor::Auto,
            use_mem_hooks: Switch::Off,
            disable_sbrk: Switch::Off,
            cache_shared_mappings: false,
            leave_pinned: Switch::Auto,
            widen_rights: false,
            max_regions: None,
            max_bytes: None,
            page_size: None,
            allocator: "bucket".into(),
            pool_max_bytes: None,
            check_leases: false,
            show_leaks: 0,
            shm_backend: ShmBackend::Auto,
            shm_directory: None,
            job: None,
            use_hugepages: Switch::Auto,
            shared_size: None,
            local_processes: None,
            per_peer_size: 32 << 20,
            min_size: 128 << 20,
            max_size: 512 << 20,
            timeout: Duration::from_secs(30),
        }
    }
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
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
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
        /// `Userfaultfd` if it works here, otherwise `None`.
        #[default]
        Auto = "auto",
        /// The kernel does. It takes a thread, and a system call on each hit.
        Userfaultfd = "userfaultfd",
        /// Hooks in libc do. Hits are fastest, but libc's code stays patched for good.
        Hooks = "hooks",
        /// `Userfaultfd` and `Hooks`, which see each other's blind spots.
        Both = "both",
        /// The program does, for every kind of mapping, through
        /// [`Context::invalidate`](crate::Context::invalidate).
        Manual = "manual",
        /// Nothing does, so memory that pindown does not own is registered for each use.
        None = "none",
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

/// A way of releasing pages that a [`Monitor`] may miss, which leaves a stale key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlindSpot {
    /// A call that goes round libc's function for it: `syscall`, assembly, io_uring, the loader.
    RawCall,
    /// A call that the kernel does not report: `shmat` over other memory, `shmdt`, guard pages.
    SilentCall,
    /// A call that is both of those.
    RawSilentCall,
}

impl Monitor {
    /// What it can miss. `pindown verify` checks this on a host. `Manual` knows only what it is told.
    pub fn blind_spots(self) -> &'static [BlindSpot] {
        match self {
            Self::Auto | Self::Userfaultfd => &[BlindSpot::SilentCall, BlindSpot::RawSilentCall],
            Self::Hooks => &[BlindSpot::RawCall, BlindSpot::RawSilentCall],
            Self::Both => &[BlindSpot::RawSilentCall],
            Self::Manual | Self::None => &[],
        }
    }
}

impl Settings {
    /// What `allocator` names, or else the default.
    pub(crate) fn strategy(&self, fallbacks: &Fallbacks) -> Strategy {
        Strategy::from_name(&self.allocator).unwrap_or_else(|| {
            let names: Vec<_> = Strategy::NAMES.iter().map(|named| named.0).collect();
            fallbacks.report(format_args!(
                "no allocator is named {:?}, so using bucket; choose one of: {}",
                self.allocator,
                names.join(", ")
            ));
            Strategy::default()
        })
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
