//! The process's record of origins and watches, bound to its userfaultfd and its caches.
#![allow(unsafe_code, reason = "lends caches to the hooks for as long as they are subscribed")]

use std::ops::DerefMut;
use std::sync::Mutex;
use std::{fmt, mem, ptr};

use pindown_core::address_space::{self, AddressSpace, System};
use pindown_core::journal::{Event, Journal};
use pindown_core::{Span, Storage};

use crate::lock::{BoundedLock, locked};
use crate::userfaultfd::Descriptor;
use crate::{Device, Error, FutexLock, Pages, Process, host};

/// Separate ranges of each sort. The default `vm.max_map_count` is 65,530, and most have neighbours.
const CAPACITY: usize = 1 << 15;

type Cache = pindown_core::cache::Cache<'static, Device, FutexLock>;
pub(crate) type Record = address_space::Record<'static, Targets>;
type Space = AddressSpace<'static, Targets, BoundedLock>;

/// What the record acts on.
#[derive(Debug)]
pub struct Targets {
    descriptor: Option<Descriptor>,
    caches: Vec<&'static Cache>,
    journal: &'static Journal,
}

impl Targets {
    pub(crate) fn is_watching(&self) -> bool {
        self.descriptor.is_some()
    }
}

impl System for Targets {
    fn start_watch(&self, span: Span) -> bool {
        self.descriptor.is_some_and(|descriptor| descriptor.watch(span).is_ok())
    }

    fn end_watch(&self, span: Span) {
        // After a failure the kernel goes on reporting, which is only slower.
        let _ = self.descriptor.map(|descriptor| descriptor.unwatch(span));
    }

    #[inline]
    fn report(&self, event: Event) {
        // A busy cache is about to read the journal anyway.
        if self.caches.iter().filter(|cache| !cache.try_apply(event)).count() != 0 {
            self.journal.record(event);
        }
    }

    fn has_regions(&self, span: Span) -> bool {
        self.caches.iter().any(|cache| {
            let ask = |round| (host::pause(round), cache.try_has_regions(span)).1;
            (0..1000).find_map(ask).unwrap_or(true)
        })
    }
}

/// Where the hooks and the userfaultfd report to. A process has one, and a forked child a new one.
pub struct Tracker {
    space: Space,
    /// The list to change. The record has a copy, since nothing is allocated under its lock.
    caches: Mutex<Vec<&'static Cache>>,
    process: &'static Process,
    /// Dropped after `space`, and only by the loser of a race to make the tracker.
    _storage: Pages,
}

impl Tracker {
    /// The one for the calling process.
    pub fn current() -> Result<&'static Self, Error> {
        if let Some(tracker) = Self::existing() {
            return Ok(tracker);
        }
        let (process, bytes) = (Process::current()?, Space::storage_bytes(CAPACITY));
        let (pages, journal) = (Pages::wiped_on_fork(bytes)?, process.journal());
        // SAFETY: the pages are fresh, and outlive the record. A child never looks at them.
        let storage = unsafe { Storage::from_zeroed(pages.start(), bytes) };
        let targets = Targets { descriptor: None, caches: Vec::new(), journal };
        let space = Space::new(targets, journal, CAPACITY, storage)
            .ok_or(pindown_core::OutOfMemory { bytes })?;
        let tracker = Self { space, caches: Mutex::default(), process, _storage: pages };
        Ok(Process::shared()?.tracker.get_or_init(|| tracker))
    }

    /// The one for the calling process, if it has been made. This is safe inside `malloc`.
    #[inline]
    pub(crate) fn existing() -> Option<&'static Self> {
        Process::existing_shared()?.tracker.get()
    }

    /// The record, unless its holder is stuck. Do not allocate or free while holding it.
    #[inline]
    pub fn record(&self) -> Option<impl DerefMut<Target = Record>> {
        self.space.lock()
    }

    /// The record, however long that takes.
    pub(crate) fn await_record(&self) -> impl DerefMut<Target = Record> {
        let mut round = 0_u32;
        loop {
            match self.record() {
                Some(record) => return record,
                None => host::pause(round),
            }
            round = round.saturating_add(1);
        }
    }

    #[inline]
    pub(crate) fn space(&self) -> &Space {
        &self.space
    }

    pub(crate) fn journal(&self) -> &Journal {
        self.process.journal()
    }

    /// Forgets every watch, and starts new ones on `descriptor`.
    pub(crate) fn watch_with(&self, descriptor: Option<Descriptor>) {
        let mut record = self.await_record();
        record.forget_watches(Span::ALL);
        record.system.descriptor = descriptor;
    }

    /// Has releases applied to `cache` as they happen.
    ///
    /// # Safety
    /// The cache stays where it is until the subscription is dropped.
    pub unsafe fn subscribe(&'static self, cache: &Cache) -> Subscription {
        // SAFETY: the caller's promise. The subscription takes the reference back.
        let cache = unsafe { &*ptr::from_ref(cache) };
        self.edit_caches(|caches| caches.push(cache));
        Subscription { tracker: self, cache: ptr::from_ref(cache).addr() }
    }

    fn edit_caches(&self, edit: impl FnOnce(&mut Vec<&'static Cache>)) {
        let mut caches = locked(&self.caches);
        edit(&mut caches);
        let mut copy = caches.clone();
        mem::swap(&mut self.await_record().system.caches, &mut copy);
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracker").finish_non_exhaustive()
    }
}

/// Keeps a cache on the [`Tracker`]'s list.
#[derive(Debug)]
pub struct Subscription {
    tracker: &'static Tracker,
    cache: usize,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.tracker.process.is_inherited() {
            let is_other = |&cache: &&Cache| ptr::from_ref(cache).addr() != self.cache;
            self.tracker.edit_caches(|caches| caches.retain(is_other));
        }
    }
}
