//! The memory of one pool: mapped, faulted in, and registered with every rail.
#![allow(unsafe_code, reason = "fills and clears parts of the pool's window")]

use std::collections::BTreeMap;
use std::sync::{Mutex, Once};

use pindown_core::unstable::first_fit;
use pindown_core::{PageSize, Registrar, Span, Switch};
use pindown_hal::{PageKind, Window, error, host, locked};

use super::hints::Kind;
use crate::caches::{Caches, announce_release};
use crate::{CacheError, Error, Keys};

/// Pauses that add up to a few seconds.
const MAX_PAUSES: u32 = 30_000;
const SMALLEST: usize = 64 << 10;
const FIRST: usize = 2 << 20;
const LARGEST: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// One thread is making it, or releasing it.
    Claimed,
    InUse,
    /// It holds no block, but a lease or the device keeps it registered.
    Unwanted,
    /// The window no longer has these addresses.
    Lost,
}

#[derive(Clone, Debug)]
pub(super) struct Chunk {
    span: Span,
    state: State,
    pub(super) keys: Vec<Keys>,
    pub(super) pages: PageKind,
    pub(super) is_on_node: bool,
}

#[derive(Debug, Default)]
struct Table {
    by_start: BTreeMap<usize, Chunk>,
    bytes: usize,
    /// Threads between starting on a chunk and giving it to the heap, or releasing one.
    busy_threads: usize,
    /// Counts the chunks that heaps have been given.
    changes: usize,
}

#[derive(Debug)]
pub(super) struct Chunks {
    window: Window,
    kind: Kind,
    pub(super) max_bytes: usize,
    table: Mutex<Table>,
    reported_pages: Once,
    reported_node: Once,
}

/// A new chunk, on its way to the heap.
pub(super) struct Growth<'c> {
    pub(super) span: Span,
    pub(super) align: usize,
    chunks: &'c Chunks,
}

impl Drop for Growth<'_> {
    fn drop(&mut self) {
        let mut table = locked(&self.chunks.table);
        (table.busy_threads, table.changes) =
            (table.busy_threads - 1, table.changes.wrapping_add(1));
    }
}

impl Chunks {
    /// The window is larger than the pool can get, since chunks leave gaps and need aligning.
    pub(super) fn new(kind: Kind, max_bytes: usize) -> Result<Self, Error> {
        let slack = kind.page_size.map_or(0, PageSize::bytes).max(1 << 30);
        let ample = max_bytes.saturating_mul(4).saturating_add(slack).min(isize::MAX as usize / 2);
        let mut sizes =
            std::iter::successors(Some(ample), |&size| (size > FIRST).then_some(size / 2));
        let window = sizes.find_map(|size| Window::reserve(size).ok());
        let window = window.ok_or_else(|| {
            error!(OutOfMemory, "no addresses are left for a pool", "raise ulimit -v")
        })?;
        let (reported_pages, reported_node) = (Once::new(), Once::new());
        Ok(Self { window, kind, max_bytes, table: Mutex::default(), reported_pages, reported_node })
    }

    #[inline]
    pub(super) fn window(&self) -> Span {
        self.window.span()
    }

    pub(super) fn holding(&self, address: usize) -> Option<Chunk> {
        locked(&self.table).by_start.range(..=address).next_back().map(|(_, chunk)| chunk.clone())
    }

    /// How many chunks there are, and their size.
    pub(super) fn totals(&self) -> (usize, usize) {
        let table = locked(&self.table);
        (table.by_start.values().filter(|it| it.state != State::Lost).count(), table.bytes)
    }

    pub(super) fn changes(&self) -> usize {
        locked(&self.table).changes
    }

    /// Waits for the threads that are at work on chunks, and returns whether one added any.
    pub(super) fn has_grown_since(&self, changes: usize) -> bool {
        let is_pending = || {
            let table = locked(&self.table);
            table.busy_threads != 0 && table.changes == changes
        };
        // Bounded, since a registrar that allocates would wait for itself.
        (0..MAX_PAUSES).take_while(|_| is_pending()).for_each(host::pause);
        self.changes() != changes
    }

    /// The kinds of page to try, best first.
    fn page_kinds(&self) -> Vec<PageKind> {
        let Kind { page_size, transparent, require, .. } = self.kind;
        let Some(wanted) = page_size else { return vec![PageKind::Ordinary] };
        let mut kinds = Vec::new();
        if transparent != Switch::On && wanted > host::page_size() {
            kinds.extend([wanted, PageSize::MIB_2].map(PageKind::Hugetlb));
            kinds.dedup();
        }
        let available = host::transparent_page_size().filter(|_| transparent != Switch::Off);
        kinds.extend(available.map(PageKind::Transparent));
        kinds.retain(|kind| kind.size() <= wanted);
        kinds.push(PageKind::Ordinary);
        kinds.retain(|kind| !require || kind.size() == wanted);
        kinds
    }

    /// Makes a chunk of at least `needed` bytes. It takes more if it can, and more as the pool grows.
    pub(super) fn add(
        &self,
        caches: &Caches,
        needed: usize,
        align: usize,
    ) -> Result<Growth<'_>, Error> {
        let device_limit =
            caches.all().iter().map(|cache| cache.registrar().limits().max_region_bytes);
        let most =
            (self.max_bytes / 16).clamp(SMALLEST, LARGEST).min(device_limit.min().unwrap_or(0));
        let ample = (self.totals().1 / 2).max(FIRST).min(most).max(needed);

        let wanted = self.kind.page_size.map_or(0, PageSize::bytes);
        let mut failure = error!(
            Unavailable,
            "this host has no pages of {wanted} bytes of that kind",
            "change the hints, or drop require"
        );
        for (rank, pages) in self.page_kinds().into_iter().enumerate() {
            let page = pages.size().max(caches.page_size).bytes();
            let mut sizes = [ample, needed]
                .map(|size| size.checked_next_multiple_of(page).unwrap_or(usize::MAX))
                .to_vec();
            sizes.dedup();
            let first_failure = failure.clone();
            for size in sizes {
                match self.make(caches, size, align.max(page), pages) {
                    Ok(growth) => {
                        if rank != 0 || pages.size().bytes() < wanted {
                            self.reported_pages.call_once(|| {
                                let context = format_args!("a pool has {pages} instead");
                                caches.fallbacks.report(first_failure.with_context(context));
                            });
                        }
                        return Ok(growth);
                    }
                    Err(error) => failure = error,
                }
            }
        }
        Err(failure)
    }

    fn make(
        &self,
        caches: &Caches,
        size: usize,
        align: usize,
        pages: PageKind,
    ) -> Result<Growth<'_>, Error> {
        let span = self.claim(size, align, pages)?;
        let made = self.fill(caches, span, pages).and_then(|is_on_node| {
            let keys = caches.pin_owned(span, self.kind.access)?;
            Ok(Chunk { span, state: State::InUse, keys, pages, is_on_node })
        });
        match made {
            Ok(chunk) => {
                locked(&self.table).by_start.insert(span.start(), chunk);
                Ok(Growth { span, align, chunks: self })
            }
            Err(error) => {
                // It rolls back the rails that succeeded. If it cannot, a later trim tries again.
                let _ = self.release_claimed(caches, span);
                Err(error)
            }
        }
    }

    /// Sets aside the lowest addresses that fit.
    fn claim(&self, size: usize, align: usize, pages: PageKind) -> Result<Span, Error> {
        let mut table = locked(&self.table);
        let (held, most, window) = (table.bytes, self.max_bytes, self.window());
        if size > most - held {
            return Err(error!(
                OutOfMemory,
                "no room for {size} more bytes: the pool holds {held} and may hold {most}",
                "free some blocks, or raise pool_max_bytes, max_bytes and the memlock limit \
                 (ulimit -l)"
            ));
        }
        let span = first_fit(window, table.by_start.values().map(|chunk| chunk.span), size, align);
        let span = span.ok_or_else(|| {
            error!(
                OutOfMemory,
                "the pool has no addresses for {size} bytes aligned to {align}", "ask for less"
            )
        })?;
        let chunk =
            Chunk { span, state: State::Claimed, keys: Vec::new(), pages, is_on_node: false };
        table.by_start.insert(span.start(), chunk);
        (table.bytes, table.busy_threads) = (held + size, table.busy_threads + 1);
        Ok(span)
    }

    /// Returns whether the pages are on the node that was asked for.
    fn fill(&self, caches: &Caches, span: Span, pages: PageKind) -> Result<bool, Error> {
        let failed = |cause| {
            let remedy = match pages {
                PageKind::Hugetlb(_) => "reserve more in /sys/kernel/mm/hugepages",
                PageKind::Transparent(_) => "check /sys/kernel/mm/transparent_hugepage",
                _ => "free some memory",
            };
            error!(OutOfMemory, ("cannot get {} bytes of {pages}: {cause}", span.len()), "{remedy}")
        };
        let is_shared = caches.needs_shared_pages && pages == PageKind::Ordinary;
        if is_shared {
            // SAFETY: this thread has claimed the span.
            unsafe { self.window.share(span) }.map_err(failed)?;
        }
        // SAFETY: this thread has claimed the span, which is whole pages of that kind.
        let is_on_node =
            unsafe { self.window.fill(span, pages, self.kind.numa_node) }.map_err(failed)?;
        if caches.needs_fork_protection || is_shared {
            self.window.hide_from_children(span).map_err(failed)?;
        }
        if let Some(node) = self.kind.numa_node.filter(|_| !is_on_node) {
            let error = error!(
                Unavailable,
                "NUMA node {node} is full or missing", "see numactl --hardware"
            );
            if self.kind.require {
                return Err(error);
            }
            let report = || caches.fallbacks.report(error.with_context("a pool lies elsewhere"));
            self.reported_node.call_once(report);
        }
        Ok(is_on_node)
    }

    /// Releases `returned`, and what could not be released before. Returns the bytes that went,
    /// and the first failure other than a lease.
    pub(super) fn release(
        &self,
        caches: &Caches,
        returned: &[Span],
    ) -> (usize, Result<(), CacheError>) {
        let mut table = locked(&self.table);
        let mut claimed = Vec::new();
        for chunk in table.by_start.values_mut() {
            if chunk.state == State::Unwanted || returned.contains(&chunk.span) {
                chunk.state = State::Claimed;
                claimed.push(chunk.span);
            }
        }
        table.busy_threads += claimed.len();
        drop(table);

        let (mut bytes, mut outcome) = (0, Ok(()));
        for span in claimed {
            match self.release_claimed(caches, span) {
                Ok(()) => bytes += span.len(),
                Err(CacheError::Leased { .. }) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        (bytes, outcome)
    }

    fn release_claimed(&self, caches: &Caches, span: Span) -> Result<(), CacheError> {
        // SAFETY: this thread has claimed the span, which holds no block and no key.
        let outcome = self.revoke(caches, span).inspect(|()| unsafe { self.window.clear(span) });
        let mut table = locked(&self.table);
        table.busy_threads -= 1;
        table.bytes -= if outcome.is_ok() { span.len() } else { 0 };
        if outcome.is_ok() && !self.window.is_lost(span) {
            table.by_start.remove(&span.start());
        } else if let Some(chunk) = table.by_start.get_mut(&span.start()) {
            chunk.state = if outcome.is_ok() { State::Lost } else { State::Unwanted };
        }
        outcome
    }

    /// Ends this context's keys for `span`, and has every other context drop its own.
    pub(super) fn revoke(&self, caches: &Caches, span: Span) -> Result<(), CacheError> {
        announce_release(span);
        caches.on_every_rail(|cache| cache.revoke_owned(span))
    }
}
