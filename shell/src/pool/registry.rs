//! All the pools of one context.

use std::io::{self, Write};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use pindown_core::heap::{self, Strategy};
use pindown_hal::{Occasion, error, host, locked, with_ample_stack};

use super::hints::Kind;
use super::store::Store;
use super::{Allocation, Hints, Pool};
use crate::caches::{Caches, OwnedMemory, User};
use crate::diagnostics::Fallbacks;
use crate::{CacheError, Error, PoolReport, Settings};

const MAX_POOLS: usize = 64;
/// Memory that a pool has kept for reuse goes back once it has not been wanted for this long.
const KEPT_FOR: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Pools {
    /// Filled from the front, and never emptied, so that finding a pool takes no lock.
    stores: Box<[OnceLock<Arc<Store>>]>,
    adding: Mutex<()>,
    strategy: Strategy,
    max_bytes: usize,
    reviewed: Mutex<Instant>,
    leaks_to_show: usize,
}

impl Pools {
    pub(crate) fn new(settings: &Settings, fallbacks: &Fallbacks) -> Self {
        Self {
            stores: (0..MAX_POOLS).map(|_| OnceLock::new()).collect(),
            adding: Mutex::new(()),
            strategy: settings.strategy(fallbacks),
            max_bytes: settings
                .pool_max_bytes
                .unwrap_or_else(|| settings.max_bytes.unwrap_or(0).max(host::physical_bytes())),
            reviewed: Mutex::new(Instant::now()),
            leaks_to_show: settings.show_leaks.try_into().unwrap_or(usize::MAX),
        }
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Arc<Store>> {
        self.stores.iter().map_while(OnceLock::get)
    }

    #[inline]
    fn holding(&self, address: usize) -> Option<&Arc<Store>> {
        let by_mark = self.iter().find(|store| store.has_block_at(address));
        by_mark.or_else(|| self.iter().find(|store| store.has(address)))
    }

    pub(crate) fn pool(&self, caches: &User, hints: &Hints) -> Result<Pool, Error> {
        let alignment = hints.checked_alignment()?;
        Ok(Pool { store: Arc::clone(self.get(caches, hints)?), caches: caches.clone(), alignment })
    }

    pub(crate) fn allocate(
        &self,
        caches: &Caches,
        size: usize,
        hints: &Hints,
    ) -> Result<NonNull<u8>, Error> {
        let alignment = hints.checked_alignment()?;
        self.get(caches, hints)?.allocate(caches, size, alignment)
    }

    #[inline]
    pub(crate) fn free(&self, caches: &Caches, address: usize) -> Result<(), Error> {
        match self.holding(address) {
            Some(store) => store.free(caches, address).or_else(|error| {
                // A mark that is read without the lock may by then be another chunk's.
                let owner = self.iter().find(|it| !Arc::ptr_eq(it, store) && it.has(address));
                owner.ok_or(error)?.free(caches, address)
            }),
            None if address == 0 => Ok(()),
            None if caches.process.is_inherited() => Err(CacheError::Inherited.into()),
            None => Err(heap::Error::Foreign.into()),
        }
    }

    /// What each pool holds. Unlike its statistics, it does not visit the blocks.
    pub(crate) fn reports(&self) -> Vec<PoolReport> {
        let report = |store: &Arc<Store>| {
            let (chunks, bytes) = store.chunk_totals();
            let rights = store.kind.access.iter_names().map(|(name, _)| name.to_lowercase());
            let access = Vec::from_iter(rights).join("+");
            PoolReport {
                name: store.name.clone(),
                access,
                chunks: chunks as u64,
                bytes: bytes as u64,
            }
        };
        self.iter().map(report).collect()
    }

    pub(crate) fn find(&self, caches: &User, address: usize) -> Option<Allocation> {
        let store = self.holding(address)?;
        let (block, chunk) = store.find(caches, address)?;
        Some(Allocation {
            pool: Pool { store: Arc::clone(store), caches: caches.clone(), alignment: 1 },
            base: std::ptr::with_exposed_provenance_mut(block.start()),
            size: block.len(),
            keys: chunk.regions.iter().map(|it| it.keys).collect(),
            region: chunk.regions.first().map_or(block, |it| it.span),
            pages: chunk.pages,
            numa_node: store.kind.numa_node.filter(|_| chunk.is_on_node),
        })
    }

    fn get(&self, caches: &Caches, hints: &Hints) -> Result<&Arc<Store>, Error> {
        let store = self.find_or_make(caches, hints)?;
        store.fill_reserve(caches).map(|()| store)
    }

    fn find_or_make(&self, caches: &Caches, hints: &Hints) -> Result<&Arc<Store>, Error> {
        if caches.process.is_inherited() {
            return Err(CacheError::Inherited.into());
        }
        if let Some(store) = self.existing(hints)? {
            return Ok(store);
        }
        let _adding = locked(&self.adding);
        if let Some(store) = self.existing(hints)? {
            return Ok(store);
        }
        let place = self.stores.get(self.iter().count()).ok_or_else(|| {
            error!(
                InvalidInput,
                "a context has at most {MAX_POOLS} pools", "use fewer names and hints"
            )
        })?;
        let (name, kind) = (hints.pool.clone(), Kind::PLAIN.with(hints));
        let max_bytes = kind.max_bytes.unwrap_or(self.max_bytes);
        if kind.reserve > max_bytes {
            return Err(error!(
                InvalidInput,
                ("a pool cannot reserve {} bytes and hold at most {max_bytes}", kind.reserve),
                "lower the hint reserve, or raise the hint max_bytes"
            ));
        }
        // A reserve is whole pages too.
        let max_bytes = max_bytes
            .max(kind.reserve.next_multiple_of(kind.page_size.unwrap_or(caches.page_size).bytes()));
        let store = with_ample_stack(|| {
            Store::new(caches, name, kind, self.strategy, max_bytes).map(Arc::new)
        })?;
        Ok(place.get_or_init(|| store))
    }

    fn existing(&self, hints: &Hints) -> Result<Option<&Arc<Store>>, Error> {
        let mut named = self.iter().filter(|store| store.name == hints.pool);
        match (&hints.pool, Kind::PLAIN.with(hints)) {
            (None, kind) => Ok(named.find(|store| store.kind == kind)),
            (Some(name), _) => match named.next() {
                Some(store) if store.kind.with(hints) != store.kind => Err(error!(
                    InvalidInput,
                    "the pool {name:?} was made with other hints",
                    "give only its name, or choose another"
                )),
                store => Ok(store),
            },
        }
    }

    /// Trims every pool, even after a failure. Returns the bytes that went, or the first failure.
    pub(crate) fn trim(&self, caches: &Caches) -> Result<usize, CacheError> {
        let outcomes: Vec<_> = self.iter().map(|store| store.trim(caches)).collect();
        outcomes.into_iter().map(|(bytes, outcome)| outcome.map(|()| bytes)).sum()
    }

    /// Registers every chunk with the rails that are new, even after a failure.
    pub(crate) fn add_new_rails(&self, caches: &Caches) -> Result<(), CacheError> {
        self.iter().map(|store| store.add_new_rails(caches)).fold(Ok(()), Result::and)
    }

    pub(crate) fn show_leaks(&self, caches: &Caches) {
        if self.leaks_to_show == 0 || caches.process.is_inherited() {
            return;
        }
        let (mut shown, mut count, mut bytes) = (Vec::new(), 0, 0);
        for store in self.iter() {
            store.for_each_block(|block| match shown.len() < self.leaks_to_show {
                true => shown.push(block),
                false => (count, bytes) = (count + 1, bytes + block.len()),
            });
        }
        // If standard error is closed, there is nobody to tell.
        let mut out = io::stderr().lock();
        for block in shown {
            let _ = writeln!(
                out,
                "pindown: {} bytes at {:#x} are still allocated",
                block.len(),
                block.start()
            );
        }
        if count != 0 {
            let _ = writeln!(out, "pindown: and {count} more blocks, of {bytes} bytes in all");
        }
    }

    /// Deregisters every chunk, before the pools are dropped and unmap them.
    pub(crate) fn close(&self, caches: &Caches) -> Result<(), CacheError> {
        self.iter().map(|store| store.close(caches)).fold(Ok(()), Result::and)
    }
}

impl OwnedMemory for Pools {
    fn make_room(&self, caches: &Caches) -> bool {
        self.iter().any(|store| store.trim(caches).0 != 0)
    }

    fn do_chores(&self, caches: &Caches, occasion: Occasion) {
        match occasion {
            Occasion::BeforeFork => self.iter().for_each(|store| store.before_fork()),
            Occasion::AfterFork => self.iter().for_each(|store| store.after_fork()),
            Occasion::Round if locked(&self.reviewed).elapsed() < KEPT_FOR => {}
            Occasion::Round => {
                *locked(&self.reviewed) = Instant::now();
                self.iter().for_each(|store| store.review(caches));
            }
        }
    }

    fn shut_down(&self, caches: &Caches) {
        // In a forked child, another thread may have been changing the metadata. After a failure,
        // which has been logged, some key still works. Either way the memory has to stay.
        let has_to_stay =
            |it: &&Arc<Store>| caches.process.is_inherited() || it.close(caches).is_err();
        self.iter().filter(has_to_stay).for_each(|store| std::mem::forget(Arc::clone(store)));
    }
}
