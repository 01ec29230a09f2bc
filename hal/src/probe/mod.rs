//! Real transfers through a device's keys, and calls that go round libc, for the command, the examples and the tests.

mod fabric_pair;
pub(crate) mod loopback;
#[cfg(feature = "verbs")]
pub(crate) mod queue_pair;
pub(crate) mod round_libc;

use crate::Keys;

/// One end of a copy: an address inside a region, and the region's keys.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    /// Where the bytes are. For the far end of a zero-based link, it is their offset in the region.
    pub address: *mut u8,
    /// The keys of a region that holds them.
    pub keys: Keys,
}
