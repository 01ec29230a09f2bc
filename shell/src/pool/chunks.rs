//! The memory of one pool: mapped, faulted in, and registered with every rail.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, Once};

use pindown_core::cache::Pin;
use pindown_core::cache::Serves;
use pindown_core::unstable::{Parts, Sizing};
use pindown_core::{PageSize, Span, Switch};
use pindown_hal::{PageKind, Pages, Placement, error, host, locked};
use scopeguard::{ScopeGuard, guard};

use super::hints::Kind;
use crate::caches::{Caches, announce_release};
use crate::{CacheError, Error, MemoryRegion};

/// Pauses that add up to a few seconds.
const MAX_PAUSES: u32 = 30_000;
/// The heap notices that a stretch of this size has no block left, so large chunks share none.
const STRETCH: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    InUse,
    /// One thread is releasing it.
    Leaving,
    /// It holds no block, but a lease or the device keeps it registered.
    Unwanted,
}

/// What a block's owner may know of its chunk.
#[derive(Clone, Debug)]
pub(super) struct Properties {
    pub(super) regions: Vec<MemoryRegion>,
    pub(super) pages: PageKind,
    pub(super) is_on_node: bool,
}

#[derive(Debug)]
struct Chunk {
    memory: Pages,
    /// It is one block, of which the heap knows nothing. Only such a chunk can take several regions.
    is_block: bool,
    parts: Vec<Span>,
    state: State,
    /// A thread is registering it with the rails for which it has no key, so it has to stay.
    is_registering: bool,
    /// The free parts that are hidden from a fork that is under way.
    hidden: Vec<Span>,
    properties: Properties,
}

impl Chunk {
    /// How many rails have keys for it.
    fn rails(&self) -> usize {
        self.properties.regions.len() / self.parts.len()
    }
}

#[derive(Debug)]
struct Table {
    by_start: BTreeMap<usize, Chunk>,
    /// The size of those, and of the ones that are being made.
    bytes: usize,
    /// The part of that which is in chunks that are one block.
    block_bytes: usize,
    sizing: Sizing,
}

#[derive(Debug)]
pub(super) struct Chunks {
    kind: Kind,
    /// What the settings and the hints allow.
    max_bytes: usize,
    /// Whether any chunk has hidden parts. Release and acquire: it falls once they are inherited again.
    has_hidden: AtomicBool,
    table: Mutex<Table>,
    /// A copy of the sizing's, which a free can read without the lock. Relaxed: it guards no memory.
    low_water: AtomicUsize,
    reported_pages: Once,
    reported_node: Once,
}

impl Chunks {
    pub(super) fn new(caches: &Caches, kind: Kind, max_bytes: usize) -> Self {
        let most = max_bytes.min(share(caches, kind));
        let sizing = Sizing::new(kind.reserve, most, largest_chunk(caches));
        let table =
            Mutex::new(Table { by_start: BTreeMap::new(), bytes: 0, block_bytes: 0, sizing });
        let (reported_pages, reported_node) = (Once::new(), Once::new());
        let (has_hidden, low_water) = (false.into(), 0.into());
        Self { kind, max_bytes, has_hidden, table, low_water, reported_pages, reported_node }
    }

    /// The limit on the size of all the chunks.
    pub(super) fn max_bytes(&self, caches: &Caches) -> usize {
        self.max_bytes.min(share(caches, self.kind))
    }

    /// Keeps a fork from copying `free`. The caller has the heap's lock.
    pub(super) fn hide(&self, free: Span) {
        let mut table = locked(&self.table);
        let Some((_, chunk)) = table.by_start.range_mut(..=free.start()).next_back() else {
            return;
        };
        let page = chunk.properties.pages.size().bytes();
        if let Some(pages) =
            Span::between(free.start().next_multiple_of(page), free.end() & !(page - 1))
        {
            chunk.hidden.push(pages);
            self.has_hidden.store(true, Release);
            chunk.memory.set_inherited(pages, false);
        }
    }

    /// Undoes `hide`, after the fork, or before a block that was free is used.
    #[inline]
    pub(super) fn reveal(&self) {
        if self.has_hidden.load(Acquire) {
            let mut table = locked(&self.table);
            for Chunk { memory, hidden, .. } in table.by_start.values_mut() {
                hidden.drain(..).for_each(|pages| memory.set_inherited(pages, true));
            }
            self.has_hidden.store(false, Release);
        }
    }

    pub(super) fn holding(&self, address: usize) -> Option<Properties> {
        let table = locked(&self.table);
        table.by_start.range(..=address).next_back().map(|(_, chunk)| chunk.properties.clone())
    }

    /// The chunks that are one allocated block each.
    pub(super) fn blocks(&self) -> Vec<Span> {
        let table = locked(&self.table);
        let all = table.by_start.values().take_while(|_| table.block_bytes != 0);
        all.filter(|it| it.is_block && it.state == State::InUse)
            .map(|it| it.memory.span())
            .collect()
    }

    /// Frees one of those, and returns whether this call was the one to do so.
    pub(super) fn free_block(&self, caches: &Caches, block: Span) -> bool {
        let mut was_allocated = false;
        self.update(block, |chunk| {
            was_allocated = chunk.state == State::InUse;
            chunk.state = if was_allocated { State::Unwanted } else { chunk.state };
        });
        // A failure has been logged, and that chunk is tried again with the next.
        let _ = self.release(caches, &[]);
        was_allocated
    }

    /// How many chunks there are, and their size.
    pub(super) fn totals(&self) -> (usize, usize) {
        let table = locked(&self.table);
        (table.by_start.len(), table.bytes)
    }

    /// The pool is too large while less than this is taken.
    pub(super) fn low_water(&self) -> usize {
        self.low_water.load(Relaxed)
    }

    /// Lends the policy, with the size of the heap's chunks.
    pub(super) fn with_sizing<T>(&self, work: impl FnOnce(&mut Sizing, usize) -> T) -> T {
        let Table { sizing, bytes, block_bytes, .. } = &mut *locked(&self.table);
        let result = work(sizing, *bytes - *block_bytes);
        self.low_water.store(sizing.low_water(*bytes - *block_bytes), Relaxed);
        result
    }

    /// Waits for the threads that are releasing chunks.
    pub(super) fn await_releases(&self) {
        let is_pending =
            || locked(&self.table).by_start.values().any(|it| it.state == State::Leaving);
        // Bounded, since a registrar that allocates would wait for itself.
        (0..MAX_PAUSES).take_while(|_| is_pending()).for_each(host::pause);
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

    /// Makes a chunk of `ample` bytes, or else of those that are `needed`. Returns it and its alignment.
    ///
    /// If it `is_block`, it is allocated as it is.
    pub(super) fn add(
        &self,
        caches: &Caches,
        [ample, needed]: [usize; 2],
        align: usize,
        is_block: bool,
    ) -> Result<(Span, usize), Error> {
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
                match self.make(caches, (size, align.max(page)), pages, is_block) {
                    Ok(span) => {
                        if rank != 0 || pages.size().bytes() < wanted {
                            self.reported_pages.call_once(|| {
                                let context = format_args!("a pool has {pages} instead");
                                caches.fallbacks.report(first_failure.with_context(context));
                            });
                        }
                        self.with_sizing(|sizing, _| sizing.note_growth(size));
                        return Ok((span, align.max(page)));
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
        (size, align): (usize, usize),
        pages: PageKind,
        is_block: bool,
    ) -> Result<Span, Error> {
        self.charge(caches, size)?;
        let mapped = self.map(caches, size, align, pages).and_then(|(memory, is_on_node)| {
            let parts =
                if is_block { caches.parts_of(memory.span())? } else { vec![memory.span()] };
            Ok((memory, parts, is_on_node))
        });
        let (memory, parts, is_on_node) =
            mapped.inspect_err(|_| locked(&self.table).bytes -= size)?;
        let (span, properties) =
            (memory.span(), Properties { regions: Vec::new(), pages, is_on_node });
        let mut table = locked(&self.table);
        table.block_bytes += if is_block { size } else { 0 };
        table.by_start.insert(
            span.start(),
            Chunk {
                memory,
                is_block,
                parts,
                state: State::InUse,
                is_registering: true,
                hidden: Vec::new(),
                properties,
            },
        );
        drop(table);
        // After a failure or a panic, this gives the memory back.
        let rollback = guard((), |()| match std::thread::panicking() {
            true => self.update(span, |chunk| chunk.state = State::Unwanted),
            false => drop(self.release(caches, &[span])),
        });
        self.register(caches, span)?;
        ScopeGuard::into_inner(rollback);
        Ok(span)
    }

    /// Registers a chunk that the caller has marked as registering, with each rail for which it has no key.
    fn register(&self, caches: &Caches, span: Span) -> Result<(), CacheError> {
        let unfinished = guard((), |()| self.update(span, |chunk| chunk.is_registering = false));
        loop {
            let (mut parts, mut rails, mut is_private) = (Vec::new(), 0..0, true);
            // Under the lock, so that a new rail is seen either here or by `add_new_rails`.
            self.update(span, |chunk| {
                (parts, rails) = (chunk.parts.clone(), chunk.rails()..caches.all().len());
                is_private = !is_shared(caches, chunk.properties.pages);
                chunk.is_registering = !rails.is_empty();
            });
            if rails.is_empty() {
                ScopeGuard::into_inner(unfinished);
                return Ok(());
            }
            let Kind { access, widen_rights, .. } = self.kind;
            let serves = if widen_rights { Serves::FewerRights } else { Serves::SameRights };
            let made = caches.register(&parts, rails, access, Pin::Owned { serves, is_private })?;
            self.update(span, |chunk| chunk.properties.regions.extend(made.iter().map(|it| it.0)));
        }
    }

    /// Registers every chunk with the rails that have been added since it was made.
    pub(super) fn add_new_rails(&self, caches: &Caches) -> Result<(), CacheError> {
        let claim = || {
            let mut table = locked(&self.table);
            let chunk = table.by_start.values_mut().find(|it| {
                it.state == State::InUse && !it.is_registering && it.rails() < caches.all().len()
            })?;
            chunk.is_registering = true;
            Some(chunk.memory.span())
        };
        std::iter::from_fn(claim).try_for_each(|span| self.register(caches, span))
    }

    fn update(&self, span: Span, change: impl FnOnce(&mut Chunk)) {
        locked(&self.table).by_start.get_mut(&span.start()).map(change);
    }

    fn charge(&self, caches: &Caches, size: usize) -> Result<(), Error> {
        let (most, mut table) = (self.max_bytes(caches), locked(&self.table));
        let held = table.bytes;
        if size > most.saturating_sub(held) {
            return Err(error!(
                OutOfMemory,
                "no room for {size} more bytes: the pool holds {held} and may hold {most}",
                "free some blocks, or raise pool_max_bytes, max_bytes and the memlock limit \
                 (ulimit -l)"
            ));
        }
        table.bytes += size;
        Ok(())
    }

    /// Returns the memory, and whether it is on the node that was asked for.
    fn map(
        &self,
        caches: &Caches,
        size: usize,
        align: usize,
        pages: PageKind,
    ) -> Result<(Pages, bool), Error> {
        let remedy = match pages {
            PageKind::Hugetlb(_) => {
                "reserve more in /sys/kernel/mm/hugepages, or raise the cgroup's limit on them"
            }
            PageKind::Transparent(_) => "check /sys/kernel/mm/transparent_hugepage",
            _ => "free some memory, or raise ulimit -v",
        };
        // More than the host has is not touched.
        if !matches!(pages, PageKind::Hugetlb(_)) && size <= host::physical_bytes() {
            caches.allowance.cgroup.require_room(size)?;
        }
        let is_shared = is_shared(caches, pages);
        let placement = Placement {
            align: if size < STRETCH { align } else { align.max(STRETCH) },
            pages,
            node: self.kind.numa_node,
            is_shared,
            is_hidden: is_shared || caches.needs_fork_protection,
        };
        let (memory, is_on_node) = Pages::faulted_in(size, placement).map_err(|cause| {
            error!(OutOfMemory, "cannot get {size} bytes of {pages}: {cause}", "{remedy}")
        })?;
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
        Ok((memory, is_on_node))
    }

    /// Releases `returned`, and what could not be released before. Returns the bytes that went,
    /// and the first failure other than a lease.
    pub(super) fn release(
        &self,
        caches: &Caches,
        returned: &[Span],
    ) -> (usize, Result<(), CacheError>) {
        let mut leaving = Vec::new();
        for chunk in locked(&self.table).by_start.values_mut() {
            if chunk.state == State::Unwanted || returned.contains(&chunk.memory.span()) {
                chunk.state = if chunk.is_registering { State::Unwanted } else { State::Leaving };
                leaving.extend((!chunk.is_registering).then(|| chunk.memory.span()));
            }
        }
        // Whatever is left, also after a panic, is tried again later.
        let mut left = guard(leaving, |left| {
            left.into_iter().for_each(|span| self.update(span, |it| it.state = State::Unwanted));
        });
        let (mut bytes, mut outcome) = (0, Ok(()));
        left.retain(|&span| match revoke(caches, span) {
            Ok(()) => {
                let mut table = locked(&self.table);
                let chunk = table.by_start.remove(&span.start());
                table.block_bytes -=
                    chunk.as_ref().filter(|it| it.is_block).map_or(0, |_| span.len());
                (table.bytes, bytes) = (table.bytes - span.len(), bytes + span.len());
                drop((table, chunk));
                false
            }
            Err(CacheError::Leased { .. }) => true,
            Err(error) => {
                outcome = outcome.and(Err(error));
                true
            }
        });
        self.with_sizing(|_, _| ());
        (bytes, outcome)
    }

    /// Ends the keys of every chunk, even after a failure.
    pub(super) fn revoke_all(&self, caches: &Caches) -> Result<(), CacheError> {
        let spans: Vec<_> =
            locked(&self.table).by_start.values().map(|it| it.memory.span()).collect();
        spans.into_iter().map(|span| revoke(caches, span)).fold(Ok(()), Result::and)
    }
}

fn is_shared(caches: &Caches, pages: PageKind) -> bool {
    caches.needs_shared_pages && pages == PageKind::Ordinary
}

/// The most that can be pinned with every rail at once.
fn share(caches: &Caches, kind: Kind) -> usize {
    let rails = caches.pinning_rails(kind.access);
    caches.allowance.ceiling(rails).checked_div(rails).unwrap_or(usize::MAX)
}

/// A larger block gets a chunk to itself.
pub(super) fn largest_chunk(caches: &Caches) -> usize {
    Parts::new(caches.all()).largest.min(usize::try_from(32_u64 << 30).unwrap_or(1 << 30))
}

/// Ends this context's keys for `span`, and has every other context drop its own.
fn revoke(caches: &Caches, span: Span) -> Result<(), CacheError> {
    announce_release(span);
    caches.on_every_rail(|cache| cache.revoke_owned(span))
}
