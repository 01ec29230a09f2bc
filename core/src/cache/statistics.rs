//! Counters.

/// What a cache has done and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Pins and lookups that an existing region served. A 32-bit target counts modulo 2^32 for
    /// each reader.
    pub hits: u64,
    /// Pins that registered, by reason.
    pub misses: Misses,
    /// Regions that a larger one absorbed.
    pub merges: u64,
    /// Idle regions that were dropped to make room.
    pub evictions: u64,
    /// Regions that were invalidated, revoked or flushed.
    pub invalidations: u64,
    /// Times that releases were reported faster than they were read, which empties the cache.
    pub overflows: u64,
    /// Deregistrations that the registrar refused.
    pub failed_deregistrations: u64,
    /// Regions that are registered now, valid or not.
    pub regions: usize,
    /// Their size.
    pub bytes: usize,
    /// The highest `regions` so far.
    pub peak_regions: usize,
    /// The highest `bytes` so far.
    pub peak_bytes: usize,
    /// The limit on `regions`.
    pub max_regions: usize,
    /// The limit on `bytes`.
    pub max_bytes: usize,
}

/// Why pins had to register. Each counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Misses {
    /// No region touched the buffer.
    pub absent: u64,
    /// Regions held only part of it.
    pub partial: u64,
    /// A region held it, but with other rights.
    pub rights: u64,
    /// The caller asked for a region of its own: a bypass or a persistent pin.
    pub requested: u64,
    /// Not cached: there is no monitor.
    pub no_monitor: u64,
    /// Not cached: a shared or file-backed mapping.
    pub shared_mapping: u64,
    /// Not cached: a mapping that the processor cannot access.
    pub inaccessible: u64,
    /// Not cached: the monitor could not watch it, or could not catch up.
    pub unwatchable: u64,
}

impl Misses {
    /// All of them, which is the number of successful pins that registered.
    pub fn total(&self) -> u64 {
        let cached = self.absent + self.partial + self.rights;
        let unwatched = self.no_monitor + self.shared_mapping + self.inaccessible;
        cached + self.requested + unwatched + self.unwatchable
    }
}

/// Which field of [`Misses`] a pin counts in.
pub(super) type Reason = fn(&mut Misses) -> &mut u64;
