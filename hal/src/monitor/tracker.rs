//! The process's record of origins and watches, bound to its userfaultfd and its caches.
#![allow(unsafe_code, reason = "lends caches to the hooks for as long as they are subscribed")]

use std::ops::DerefMut;
use std::sync::Mutex;
use std::{fmt, mem, ptr};

use pindown_core::cache::Cache;
use pindown_core::journal::{Event, Journal};
use pindown_core::unstable::{self, AddressSpace, System};
use pindown_core::{Lock, OutOfMemory, Registrar, Span};

use super::holes::Holes;
use super::uffd::Descriptor;
use crate::system::lock::{HookLock, locked};
use crate::system::process::PerProcess;
use crate::{Chore, Error, InChild, Process, WithStorage, host};

/// Separate ranges of each sort. The default `vm.max_map_count` is 65,530, and most have neighbours.
const CAPACITY: usize = 1 << 15;

static TRACKER: PerProcess<Tracker> = PerProcess::new();

pub(crate) type Record = unstable::Record<'static, Targets>;
type Space = AddressSpace<'static, Targets, HookLock>;

/// A cache, whatever its registrar is.
trait Subscriber: Sync {
    fn try_apply(&self, event: Event) -> bool;
    fn try_has_regions(&self, span: Span) -> Option<bool>;
}

impl<R: Registrar, L: Lock> Subscriber for Cache<'_, R, L> {
    fn try_apply(&self, event: Event) -> bool {
        Cache::try_apply(self, event)
    }

    fn try_has_regions(&self, span: Span) -> Option<bool> {
        Cache::try_has_regions(self, span)
    }
}

/// What the record acts on.
#[expect(missing_debug_implementations, reason = "it is only reached through the record")]
pub struct Targets {
    descriptor: Option<Descriptor>,
    caches: Vec<&'static dyn Subscriber>,
    journal: &'static Journal,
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
            hurry_for(event);
        }
    }

    fn has_regions(&self, span: Span) -> bool {
        self.caches.iter().any(|cache| {
            let ask = |round| (host::pause(round), cache.try_has_regions(span)).1;
            (0..16).find_map(ask).unwrap_or(true)
        })
    }
}

/// Has the collector read the journal soon, if the `event` that has gone there may have ended large regions.
pub(crate) fn hurry_for(event: Event) {
    if let Event::Released(span) = event {
        Chore::hurry(span.len());
    }
}

/// Where the hooks and the userfaultfd report to. A process has one, and a forked child a new one.
pub struct Tracker {
    space: WithStorage<Space>,
    /// The list to change. The record has a copy, since nothing is allocated under its lock.
    caches: Mutex<Vec<&'static dyn Subscriber>>,
    /// Those in the anonymous shared memory that the record knows as such.
    pub holes: &'static Holes,
    process: &'static Process,
}

impl Tracker {
    /// The one for the calling process.
    pub fn current() -> Result<&'static Self, Error> {
        TRACKER.get_or_make(|process| {
            let (bytes, journal) = (Space::storage_bytes(CAPACITY), process.journal());
            let targets = Targets { descriptor: None, caches: Vec::new(), journal };
            let make = |storage| {
                Ok(Space::new(targets, journal, CAPACITY, storage).ok_or(OutOfMemory { bytes })?)
            };
            // SAFETY: the record keeps its storage to itself. A child never looks at it.
            let space = unsafe { WithStorage::new(bytes, InChild::Wiped, make) }?;
            let holes = Holes::new()
                .map_err(|cause| Error::system("map a shared page", cause, "free some memory"))?;
            Ok(Self { space, caches: Mutex::default(), holes, process })
        })
    }

    /// The one for the calling process, if it has been made. This is safe inside `malloc`.
    #[inline]
    pub(crate) fn existing() -> Option<&'static Self> {
        TRACKER.existing()
    }

    /// The record, however long that takes. Do not allocate or free while holding it.
    #[inline]
    pub fn record(&self) -> impl DerefMut<Target = Record> {
        let mut round = 0_u32;
        loop {
            match self.space.lock() {
                Some(record) => return record,
                None => host::pause(round.saturating_mul(16)),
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
        let mut record = self.record();
        record.forget_watches(Span::ALL);
        record.system.descriptor = descriptor;
    }

    /// Has releases applied to `cache` as they happen.
    ///
    /// # Safety
    /// The cache stays where it is until the subscription is dropped.
    pub unsafe fn subscribe<R: Registrar + 'static, L: Lock + 'static>(
        &'static self,
        cache: &Cache<'static, R, L>,
    ) -> Subscription {
        // SAFETY: the caller's promise. The subscription takes the reference back.
        let cache = unsafe { &*ptr::from_ref(cache) };
        self.edit_caches(|caches| caches.push(cache));
        Subscription { tracker: self, cache: ptr::from_ref(cache).addr() }
    }

    fn edit_caches(&self, edit: impl FnOnce(&mut Vec<&'static dyn Subscriber>)) {
        let mut caches = locked(&self.caches);
        edit(&mut caches);
        let mut copy = caches.clone();
        mem::swap(&mut self.record().system.caches, &mut copy);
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
            let is_other = |&cache: &&dyn Subscriber| ptr::from_ref(cache).addr() != self.cache;
            self.tracker.edit_caches(|caches| caches.retain(is_other));
        }
    }
}
