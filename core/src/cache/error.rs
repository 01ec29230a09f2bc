//! What can go wrong, and what to do about it.

use core::fmt;

use crate::{DeviceError, Span};

/// Why a cache could not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The length is 0.
    #[error("cannot pin 0 bytes; an empty transfer needs no key")]
    Empty,
    /// The range, rounded to pages, passes the end of the address space.
    #[error("{len} bytes at {address:#x} pass the end of the address space; check the length")]
    #[non_exhaustive]
    Wraps {
        /// The start of the request.
        address: usize,
        /// Its length.
        len: usize,
    },
    /// The range could not fit even in an empty cache.
    #[error("cannot pin {bytes} bytes at once: {limit}; pin it in pieces{}", limit.remedy())]
    #[non_exhaustive]
    TooLarge {
        /// The size of the request, in whole pages.
        bytes: usize,
        /// What it exceeds.
        limit: Limit,
    },
    /// There is no room, and nothing idle to evict. Retry after releasing a lease.
    #[error(
        "no room to pin {bytes} bytes: {limit}, and {regions} regions with {pinned_bytes} bytes \
         are in use; release leases and retry{}", limit.remedy()
    )]
    #[non_exhaustive]
    Exhausted {
        /// The size of the request, in whole pages.
        bytes: usize,
        /// What stands in the way.
        limit: Limit,
        /// Regions that are registered.
        regions: usize,
        /// Bytes that count against `max_bytes`.
        pinned_bytes: usize,
    },
    /// The registrar refused the range.
    #[error("cannot register {pages}: {cause}")]
    #[non_exhaustive]
    Register {
        /// The request, in whole pages.
        pages: Span,
        /// The registrar's answer.
        cause: DeviceError,
    },
    /// The registrar kept a region. Its key still works, so keep its memory.
    #[error("cannot deregister {pages}, so keep that memory and flush again later: {cause}")]
    #[non_exhaustive]
    Deregister {
        /// The first region that failed.
        pages: Span,
        /// The registrar's answer.
        cause: DeviceError,
    },
    /// Some regions are leased. They serve no new pin, and go at their last release.
    #[error("{regions} regions are still leased, so their keys still work; release those leases")]
    #[non_exhaustive]
    Leased {
        /// How many.
        regions: usize,
    },
    /// The range holds an owned region, which stays. The other regions were revoked.
    #[error(
        "that memory belongs to a pool, whose key still works; free its blocks and trim the pool"
    )]
    Owned,
    /// One region has as many leases as it can count: 2^17 on a 32-bit target.
    #[error("the region has too many leases; release some")]
    TooManyLeases,
    /// The cache belongs to the parent of this forked process.
    #[error("this cache was inherited through fork; open a new one in the child")]
    Inherited,
    /// The storage is too small.
    #[error("the cache needs {needed} bytes of storage but was given {given}")]
    #[non_exhaustive]
    Storage {
        /// What [`Config::storage_bytes`](super::Config::storage_bytes) says.
        needed: usize,
        /// What there is.
        given: usize,
    },
    /// A value is out of range.
    #[error("{0}")]
    Config(&'static str),
}

impl Error {
    /// Whether the same call can succeed once leases have been released.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Exhausted { .. } | Self::Leased { .. } | Self::TooManyLeases)
    }
}

/// The limit that a request met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// `max_regions`, with its value.
    Regions(usize),
    /// `max_bytes`, with its value.
    Bytes(usize),
    /// The largest region that the device takes.
    RegionBytes(usize),
    /// The registrar is out of resources, though the cache's own limits leave room.
    Device,
}

impl Limit {
    fn remedy(&self) -> &'static str {
        match self {
            Self::Regions(_) => ", or raise max_regions",
            Self::Bytes(_) => ", or raise max_bytes and the memlock limit (ulimit -l)",
            Self::RegionBytes(_) => "",
            Self::Device => ", or raise the memlock limit (ulimit -l)",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Regions(most) => write!(f, "max_regions is {most}"),
            Self::Bytes(most) => write!(f, "max_bytes is {most}"),
            Self::RegionBytes(most) => write!(f, "the device's largest region is {most} bytes"),
            Self::Device => f.write_str("the device or the kernel refuses more"),
        }
    }
}
