//! All the pools of one context.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, OnceLock};

use pindown_core::heap::Strategy;
use pindown_hal::{host, locked};

use super::Hints;
use super::hints::Kind;
use super::store::Store;
use crate::engine::Engine;
use crate::settings::invalid;
use crate::statistics::Fallbacks;
use crate::{CacheError, Error, Settings};

const MAX_POOLS: usize = 64;

#[derive(Debug)]
pub(crate) struct Pools {
    /// Filled from the front, and never emptied, so that finding a pool takes no lock.
    stores: Box<[OnceLock<Arc<Store>>]>,
    adding: Mutex<()>,
    strategy: Strategy,
    max_bytes: usize,
    leaks_to_show: usize,
}

impl Pools {
    /// `pinnable` is how much memory can be registered with every rail at once.
    pub(crate) fn new(settings: &Settings, pinnable: usize, fallbacks: &Fallbacks) -> Self {
        let max_bytes = settings.pool_max_bytes.unwrap_or(usize::MAX);
        Self {
            stores: (0..MAX_POOLS).map(|_| OnceLock::new()).collect(),
            adding: Mutex::new(()),
            strategy: settings.strategy(fallbacks),
            max_bytes: max_bytes.min(pinnable).min(host::physical_bytes()),
            leaks_to_show: settings.show_leaks.try_into().unwrap_or(usize::MAX),
        }
    }

    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Arc<Store>> {
        self.stores.iter().map_while(OnceLock::get)
    }

    #[inline]
    pub(super) fn holding(&self, address: usize) -> Option<&Arc<Store>> {
        self.iter().find(|store| store.has(address))
    }

    pub(super) fn get(&self, engine: &Engine, hints: &Hints) -> Result<&Arc<Store>, Error> {
        if engine.is_inherited() {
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
            invalid(format_args!(
                "a context has at most {MAX_POOLS} pools; use fewer names and hints"
            ))
        })?;
        let store = Store::new(
            engine,
            hints.pool.clone(),
            Kind::PLAIN.with(hints),
            self.strategy,
            self.max_bytes,
        )?;
        Ok(place.get_or_init(|| Arc::new(store)))
    }

    fn existing(&self, hints: &Hints) -> Result<Option<&Arc<Store>>, Error> {
        let mut named = self.iter().filter(|store| store.name == hints.pool);
        match (&hints.pool, Kind::PLAIN.with(hints)) {
            (None, kind) => Ok(named.find(|store| store.kind == kind)),
            (Some(name), _) => match named.next() {
                Some(store) if store.kind.with(hints) != store.kind => Err(invalid(format_args!(
                    "the pool {name:?} was made with other hints; give only its name, or choose another"
                ))),
                store => Ok(store),
            },
        }
    }

    /// Goes on after a failure, and returns the first.
    pub(crate) fn trim(&self, engine: &Engine) -> Result<usize, CacheError> {
        let outcomes: Vec<_> = self.iter().map(|store| store.trim(engine)).collect();
        outcomes.into_iter().map(|(bytes, outcome)| outcome.map(|()| bytes)).sum()
    }

    /// Trims until something has been released, and returns whether it has.
    pub(crate) fn relieve(&self, engine: &Engine) -> bool {
        self.iter().any(|store| store.trim(engine).0 != 0)
    }

    pub(crate) fn show_leaks(&self, engine: &Engine) {
        if self.leaks_to_show == 0 || engine.is_inherited() {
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
    pub(crate) fn close(&self, engine: &Engine) -> Result<(), CacheError> {
        self.iter().map(|store| store.close(engine)).fold(Ok(()), Result::and)
    }

    /// The last attempt. A failure has been logged, and there is nobody else to tell.
    pub(crate) fn close_or_leak(&self, engine: &Engine) {
        for store in self.iter().filter(|store| store.close(engine).is_err()) {
            // Some key still works, so its memory has to stay.
            std::mem::forget(Arc::clone(store));
        }
    }

    /// For a forked child, in which another thread may have been changing the books.
    pub(crate) fn abandon(&self) {
        self.iter().for_each(|store| std::mem::forget(Arc::clone(store)));
    }
}
