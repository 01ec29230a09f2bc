//! What can go wrong, and what to do about it.

use super::Limit;
use crate::base::error::explain;
use crate::{DeviceError, Span};

/// Why a cache could not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The length is 0.
    Empty,
    /// The range, rounded to pages, passes the end of the address space.
    #[non_exhaustive]
    Wraps {
        /// The start of the request.
        address: usize,
        /// Its length.
        len: usize,
    },
    /// The range could not fit even in an empty cache.
    #[non_exhaustive]
    TooLarge {
        /// The size of the request, in whole pages.
        bytes: usize,
        /// What it exceeds.
        limit: Limit,
    },
    /// There is no room, and nothing idle to evict. Retry after releasing a lease.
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
    #[non_exhaustive]
    Register {
        /// The request, in whole pages.
        pages: Span,
        /// The registrar's answer.
        cause: DeviceError,
    },
    /// The registrar kept a region. Its key still works, so keep its memory.
    #[non_exhaustive]
    Deregister {
        /// The first region that failed.
        pages: Span,
        /// The registrar's answer.
        cause: DeviceError,
    },
    /// Some regions are leased. They serve no new pin, and go at their last release.
    #[non_exhaustive]
    Leased {
        /// How many.
        regions: usize,
    },
    /// The range holds an owned region, which stays. The other regions were revoked.
    Owned,
    /// One region has as many leases as it can count: 2^16 on a 32-bit target.
    TooManyLeases,
    /// The cache belongs to the parent of this forked process.
    Inherited,
    /// The storage is too small.
    #[non_exhaustive]
    Storage {
        /// What [`Config::storage_bytes`](super::Config::storage_bytes) says.
        needed: usize,
        /// What there is.
        given: usize,
    },
    /// A value is out of range.
    Config(&'static str),
    /// There is no room, and releasing leases would not make any.
    #[non_exhaustive]
    NoRoom {
        /// The size of the request, in whole pages.
        bytes: usize,
        /// What stands in the way.
        limit: Limit,
        /// Bytes in pools, in persistent regions, and in regions that the registrar has kept.
        lasting_bytes: usize,
    },
    /// The buffer is in a device's memory, and cannot be registered.
    #[non_exhaustive]
    DeviceMemory {
        /// The start of the request.
        address: usize,
        /// Why not.
        reason: &'static str,
        /// What to do instead.
        remedy: &'static str,
    },
    /// No region covers the buffer. The documented lookups return `None` instead.
    #[doc(hidden)]
    NotCached,
}

explain!(Error {
    Self::Empty => ("cannot pin 0 bytes"), "an empty transfer needs no key";
    Self::Wraps { address, len } =>
        ("{len} bytes at {address:#x} pass the end of the address space"), "check the length";
    Self::TooLarge { bytes, limit } => ("cannot pin {bytes} bytes at once: {limit}"), match limit {
        Limit::RegionBytes(_) => "pin it in pieces",
        _ => "pin it in pieces, or raise max_bytes and the memlock limit (ulimit -l)",
    };
    Self::Exhausted { bytes, limit, regions, pinned_bytes } => (
        "no room to pin {bytes} bytes: {limit}, and {regions} regions with {pinned_bytes} bytes \
         are in use"
    ), match limit {
        Limit::Regions(_) => "release leases and retry, or raise max_regions",
        Limit::Bytes(_) =>
            "release leases and retry, or raise max_bytes and the memlock limit (ulimit -l)",
        _ => "release leases and retry, or raise the memlock limit (ulimit -l)",
    };
    Self::NoRoom { bytes, limit, lasting_bytes } => (
        "no room to pin {bytes} bytes, even with no lease: {limit}, and pools and persistent \
         regions hold {lasting_bytes} bytes"
    ), match limit {
        Limit::Regions(_) => "revoke persistent regions, free blocks, or raise max_regions",
        _ => "pin it in pieces, free blocks, or raise max_bytes and the memlock limit (ulimit -l)",
    };
    Self::DeviceMemory { address, reason, remedy } =>
        ("cannot register the device memory at {address:#x}: {reason}"), remedy;
    Self::Register { pages, cause } =>
        ("cannot register {pages}: {}", cause.reason()), cause.remedy();
    Self::Deregister { pages, cause } =>
        ("cannot deregister {pages}: {}", cause.reason()), "keep that memory and flush again later";
    Self::Leased { regions } =>
        ("{regions} regions are still leased, so their keys still work"), "release those leases";
    Self::Owned => ("that memory belongs to a pool or a symmetric heap, whose key still works"),
        "free its blocks and trim the pool";
    Self::TooManyLeases => ("the region has too many leases"), "release some";
    Self::Inherited => ("this cache was inherited through fork"), "open a new one in the child";
    Self::Storage { needed, given } =>
        ("the cache needs {needed} bytes of storage but was given {given}"), "";
    Self::NotCached => ("no region covers that buffer"), "pin it";
    Self::Config(rule) => ("{rule}"), "";
});

impl Error {
    /// Whether the same call can succeed once leases have been released.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Exhausted { .. } | Self::Leased { .. } | Self::TooManyLeases)
    }

    /// Turns the failure of a lookup into `None`.
    #[doc(hidden)]
    #[inline]
    pub fn if_cached<T>(outcome: Result<T, Self>) -> Result<Option<T>, Self> {
        outcome
            .map(Some)
            .or_else(|it| if matches!(it, Self::NotCached) { Ok(None) } else { Err(it) })
    }
}
