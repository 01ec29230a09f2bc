//! The registration cache: the key for any buffer, with a hit that takes no lock.
//!
//! ```text
//! pin ─ index ─▶ region ─ mark a slot, validate ─▶ lease         hit.rs
//!         │ no
//!         ▼
//!       tree ─ covering region ─▶ lease                          acquire.rs
//!         │ no
//!         ▼
//!       merge ─▶ make room ─▶ watch ─▶ register ─▶ lease         register.rs, evict.rs
//! ```
//!
//! The tree and the lists in `metadata.rs` are the truth, under one lock. The index holds only hints.

mod acquire;
mod budget;
mod classify;
mod config;
mod device_memory;
pub(crate) mod environment;
mod error;
mod evict;
pub mod hit;
mod index;
mod invalidate;
mod lease;
mod loops;
mod metadata;
mod region;
mod register;
mod retire;
mod slots;
mod statistics;

pub use crate::base::error::Limit;
pub use crate::readers::{Host, Reader};
pub(crate) use acquire::CaughtUp;
pub use acquire::{Pin, Request, Serves};
pub use budget::Budget;
pub use config::Config;
pub use device_memory::{DeviceMemory, Location};
pub use environment::{Environment, Monitor, Notice, Unwatched};
pub use error::Error;
pub use lease::Lease;
pub use statistics::{Misses, Statistics};

use core::fmt;

use crate::base::lock::{Mutex, MutexGuard};
use crate::sync::{AtomicUsize, Relaxed};
use crate::{Access, Lock, PageSize, Registrar, SpinLock, Storage};
use index::Index;
use invalidate::Gate;
use lease::Hold;
use metadata::CacheMetadata;
use region::Region;
use slots::{Slot, Slots};

/// Keeps registrations for reuse, within limits, until their pages are released.
///
/// The [crate's example](crate) makes one. Dropping it deregisters everything;
/// [`flush`](Self::flush) first to learn of a failure.
#[repr(C)] // What a hit reads comes first, and away from what a miss writes.
pub struct Cache<'s, R: Registrar, L: Lock = SpinLock> {
    index: Index<'s>,
    regions: &'s [Region<R::Key>],
    slots: Slots<'s>,
    gate: Gate,
    /// The monitor's.
    canary: &'s core::sync::atomic::AtomicUsize,
    /// The classifier's.
    counter: &'s core::sync::atomic::AtomicUsize,
    environment: Environment<'s>,
    config: Config,
    max_region_bytes: usize,
    has_barrier: bool,
    /// A bit for each set of rights with which the registrar pages on demand.
    on_demand: u32,
    registrar: R,
    written: Written<'s, L>,
}

#[repr(align(128))]
struct Written<'s, L: Lock> {
    metadata: Mutex<L, CacheMetadata<'s>>,
    own_budget: Budget,
    /// Lock-free hits that had no slot.
    counted_hits: AtomicUsize,
}

type Guard<'c, 's, L> = MutexGuard<'c, L, CacheMetadata<'s>>;

impl<'s, R: Registrar, L: Lock> Cache<'s, R, L> {
    /// An empty cache. `storage` needs [`Config::storage_bytes`].
    pub fn new(
        registrar: R,
        mut config: Config,
        environment: Environment<'s>,
        mut storage: Storage<'s>,
    ) -> Result<Self, Error> {
        config.validate()?;
        if environment.device_memory.is_some() && !environment::HAS_DEVICES {
            return Err(Error::Config("device memory needs pindown-core's feature device-memory"));
        }
        let short =
            Error::Storage { needed: config.storage_bytes::<R::Key>(), given: storage.len() };
        let entries = config.entries();
        let slots = Slots::new(&config, &mut storage).ok_or(short)?;
        let regions: &[Region<R::Key>] = storage.take(entries).ok_or(short)?;
        let index = Index::new(config.index_pages, &mut storage).ok_or(short)?;
        let head = environment.journal.settled_head(|round| environment.host.pause(round));
        let metadata =
            CacheMetadata::new(entries, environment.journal.end(), &mut storage).ok_or(short)?;
        regions[metadata::NONE as usize].vacate();

        let limits = registrar.limits();
        config.max_regions = config.max_regions.min(limits.max_regions);
        Ok(Self {
            index,
            regions,
            slots,
            gate: Gate { drained: AtomicUsize::new(head), reviewed: AtomicUsize::new(0) },
            canary: environment.monitor.canary(),
            counter: environment
                .classifier()
                .map_or(environment.monitor.canary(), |it| it.counter()),
            environment,
            config,
            max_region_bytes: limits.max_region_bytes,
            has_barrier: environment.host.barrier(),
            on_demand: (0..u32::BITS)
                .filter(|&bits| registrar.is_on_demand(Access::from_bits_retain(bits)))
                .fold(0, |all, bits| all | 1 << bits),
            registrar,
            written: Written {
                metadata: Mutex::new(metadata),
                own_budget: Budget::new(config.max_bytes),
                counted_hits: AtomicUsize::new(0),
            },
        })
    }

    /// The registrar that it was made with.
    pub fn registrar(&self) -> &R {
        &self.registrar
    }

    /// The counters, with every release that was reported so far taken into account.
    pub fn statistics(&self) -> Result<Statistics, Error> {
        let metadata = self.current_metadata()?;
        let mut statistics = metadata.statistics;
        statistics.hits = self.hits(&metadata);
        statistics.max_regions = self.config.max_regions;
        statistics.max_bytes = self.budget().limit();
        Ok(statistics)
    }

    fn hits(&self, metadata: &CacheMetadata<'_>) -> u64 {
        // Relaxed: only a count.
        let counted = self.written.counted_hits.load(Relaxed) as u64;
        metadata.statistics.hits + self.slots.hits() + counted
    }

    /// Takes the lock, except in a forked child, where a thread that is gone may hold it.
    #[inline(always)]
    fn metadata(&self) -> Result<Guard<'_, 's, L>, Error> {
        if self.environment.host.is_inherited() {
            return Err(Error::Inherited);
        }
        Ok(self.written.metadata.lock())
    }

    pub(crate) fn page_size(&self) -> PageSize {
        self.config.page_size
    }

    pub(crate) fn max_region_bytes(&self) -> usize {
        self.max_region_bytes
    }

    pub(crate) fn monitor(&self) -> &dyn Monitor {
        self.environment.monitor
    }

    pub(crate) fn budget(&self) -> &Budget {
        self.environment.budget.unwrap_or(&self.written.own_budget)
    }

    fn region(&self, id: u32) -> &Region<R::Key> {
        &self.regions[id as usize]
    }

    #[inline(always)]
    fn hold<'c>(&'c self, region: &'c Region<R::Key>, slot: Option<&'c Slot>) -> Hold<'c, R::Key> {
        Hold { region, slot, cache: self }
    }

    /// What a region costs the budget.
    #[inline(always)]
    fn charge(&self, metadata: &CacheMetadata<'_>, id: u32) -> usize {
        metadata.records[id as usize].backing.charge(self.region(id).pages())
    }

    /// The observer's time, if there is one.
    #[inline(always)]
    fn now(&self) -> u64 {
        self.environment.observer().map_or(0, |observer| observer.now())
    }
}

impl<R: Registrar, L: Lock> Drop for Cache<'_, R, L> {
    fn drop(&mut self) {
        self.deregister_everything();
    }
}

impl<R: Registrar, L: Lock> fmt::Debug for Cache<'_, R, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("config", &self.config).finish_non_exhaustive()
    }
}
