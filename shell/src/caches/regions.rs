//! Registering one buffer with many rails, in as many regions as it takes, at the same time.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use log::Level;
use pindown_core::cache::{Pin, Reader};
use pindown_core::unstable::{Parts, Roughly};
use pindown_hal::{error, host, in_parallel, locked, touch};
use scopeguard::{ScopeGuard, guard};

use super::{Caches, CoreLease};
use crate::{Access, CacheError, Error, Keys, Request, Span};

/// Registering this much takes a card ten times as long as starting a thread does.
const WORTH_THREADS: usize = 8 << 20;
/// More would only queue in the card's driver.
const THREADS_PER_RAIL: usize = 4;

/// A range that is registered with one rail, and its keys there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryRegion {
    /// The rail.
    pub rail: usize,
    /// What the keys reach, in whole pages. On a zero-based rail, offsets count from its start.
    pub span: Span,
    /// The keys.
    pub keys: Keys,
}

/// Tells the log how far a long task has got, once a second.
struct Progress<'c> {
    caches: &'c Caches,
    verb: &'static str,
    total: usize,
    /// The bytes that are done, and when the log was last told.
    state: Mutex<(usize, Instant)>,
}

impl<'c> Progress<'c> {
    fn new(caches: &'c Caches, verb: &'static str, total: usize) -> Self {
        Self { caches, verb, total, state: Mutex::new((0, Instant::now())) }
    }

    fn add(&self, bytes: usize) {
        let (done, told) = &mut *locked(&self.state);
        *done += bytes;
        if told.elapsed() >= Duration::from_secs(1) || *done == self.total && *done >= 1 << 30 {
            let [done, total] = [*done, self.total].map(|it| Roughly(it as u64));
            self.caches
                .fallbacks
                .log
                .say(Level::Info, format_args!("{} {done} of {total}", self.verb));
            *told = Instant::now();
        }
    }
}

impl Caches {
    /// The fewest parts of `buffer` that each fit a region.
    pub(crate) fn parts_of(&self, buffer: Span) -> Result<Vec<Span>, Error> {
        let parts = Parts::new(self.all());
        let (count, most) = (parts.cut(buffer).len(), self.cache_of(0)?.statistics()?.max_regions);
        match parts.fits(buffer) {
            true => Ok(vec![buffer]),
            false if count <= most => Ok(parts.cut(buffer).collect()),
            false => Err(error!(
                OutOfMemory,
                ("{} bytes take {count} regions, and a rail has at most {most}", buffer.len()),
                "register less, or raise max_regions"
            )),
        }
    }

    /// Whether `pages` on every rail take at most a quarter of what is not yet pinned for good.
    pub(crate) fn is_cheap(&self, pages: Span) -> bool {
        let room = self.allowance.ceiling(self.all().len()).saturating_sub(self.budget.lasting());
        pages.len().saturating_mul(self.all().len()) <= room / 4
    }

    /// Has the kernel provide the `pages` that are about to be pinned, so that the rails need not take turns at it.
    pub(crate) fn touch(&self, pages: Span, access: Access) -> Result<(), Error> {
        let rails = self.pinning_rails(access);
        let (bytes, most) =
            (pages.len().saturating_mul(rails), self.allowance.ceiling(self.all().len()));
        if bytes > most.saturating_sub(self.budget.lasting()) {
            return Err(error!(
                OutOfMemory,
                (
                    "no room to pin {} bytes on {rails} rails: the limit is {most} bytes, and pools and \
                  persistent regions hold {}",
                    pages.len(),
                    self.budget.lasting()
                ),
                "use fewer rails, or raise max_bytes and the memlock limit (ulimit -l)"
            ));
        }
        let progress = Progress::new(self, "touched", pages.len());
        let writes = access.with_implied().contains(Access::LOCAL_WRITE);
        // The registrar finds whatever is wrong with them.
        let _ =
            (rails != 0).then(|| touch(pages, host::page_size(), writes, |it| progress.add(it)));
        Ok(())
    }

    /// Registers each of `parts` with each of `rails`, or else none. The leases come part by part.
    ///
    /// `pin` is one that always makes a new region.
    pub(crate) fn register(
        &self,
        parts: &[Span],
        rails: Range<usize>,
        access: Access,
        pin: Pin,
    ) -> Result<Vec<(MemoryRegion, CoreLease<'_>)>, CacheError> {
        let (count, bytes) =
            (parts.len() * rails.len(), parts.iter().map(|it| it.len()).sum::<usize>());
        // The collector's thread has the same need: that any thread may call the registrars.
        let threads = match count > 1 && bytes >= WORTH_THREADS && self.has_collector.load(Relaxed)
        {
            true => rails.len() * host::processors().min(THREADS_PER_RAIL),
            false => 1,
        };
        let progress = Progress::new(self, "registered", bytes.saturating_mul(rails.len()));
        // After a failure or a panic, this ends the regions that have been made.
        let made =
            guard(Mutex::new(Vec::new()), |made| self.end(std::mem::take(&mut *locked(&made))));
        let shared = &*made;
        in_parallel(threads, count, |job| {
            let (part, rail) = (parts[job / rails.len()], rails.start + job % rails.len());
            let request = Request::new(part.start(), part.len(), access);
            let lease = self.cache_of(rail)?.acquire(Reader::SHARED, request, &pin, &mut None)?;
            locked(shared)
                .push((MemoryRegion { rail, span: lease.region(), keys: lease.key() }, lease));
            progress.add(part.len());
            Ok(())
        })?;
        let mut made = std::mem::take(&mut *locked(&ScopeGuard::into_inner(made)));
        made.sort_unstable_by_key(|(region, _)| (region.span.start(), region.rail));
        Ok(made)
    }

    /// Ends the regions that [`register`](Self::register) has made. Failures are logged.
    pub(crate) fn end(&self, made: Vec<(MemoryRegion, CoreLease<'_>)>) {
        made.into_iter().for_each(|(region, lease)| self.all()[region.rail].end(lease));
    }
}
