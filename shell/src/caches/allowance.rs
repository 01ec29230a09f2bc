//! How much one context may pin.
//!
//! The kernel charges a page to the memlock limit once for each region, but the page takes memory only once.
//! Idle regions keep within this rank's share of the memory. Regions that are in use may go beyond it, as they
//! would without a cache.

use pindown_core::unstable::gaps;
use pindown_core::{Access, Registrar, Span};
use pindown_hal::{Error, MemoryLimits, error, host, launcher};

use super::Caches;
use crate::settings::Settings;

#[derive(Debug)]
pub(crate) struct Allowance {
    /// The setting, which replaces all the rest.
    stated: Option<usize>,
    pub(crate) cgroup: MemoryLimits,
    /// The cgroup's or the host's.
    memory: usize,
    /// The job's processes on this node.
    ranks: usize,
}

impl Allowance {
    pub(crate) fn new(settings: &Settings) -> Result<Self, Error> {
        if let Some(bytes) = settings.max_bytes.filter(|&it| it < host::page_size().bytes()) {
            return Err(error!(
                InvalidInput,
                "max_bytes is {bytes}, which is less than a page", "give it a unit, as in 5g"
            ));
        }
        let cgroup = MemoryLimits::current();
        // A count that makes no sense is an error only for what depends on it.
        let ranks = settings.local_processes.or_else(|| launcher::local_processes().ok()?);
        let memory = cgroup.lowest().unwrap_or_else(host::physical_bytes);
        Ok(Self { stated: settings.max_bytes, cgroup, memory, ranks: ranks.unwrap_or(1).max(1) })
    }

    /// The most that can be pinned with that many `rails`.
    pub(crate) fn ceiling(&self, rails: usize) -> usize {
        let usable = (self.memory / 16 * 15).saturating_mul(rails.max(1));
        self.stated.unwrap_or_else(|| host::memlock_limit().unwrap_or(usize::MAX).min(usable))
    }

    /// What a rail's tables have to cope with. The memlock limit may be raised later.
    pub(super) fn expected(&self) -> usize {
        self.stated.unwrap_or_else(|| self.ceiling(1).max(64 << 20))
    }

    /// What could be freed and filled again while it is still pinned.
    fn room(&self) -> usize {
        let rooms = [self.cgroup.room(), host::available_bytes()];
        rooms.into_iter().flatten().min().unwrap_or(usize::MAX) / self.ranks
    }
}

impl Caches {
    /// How many rails pin what they register with `access`.
    pub(crate) fn pinning_rails(&self, access: Access) -> usize {
        self.all().iter().filter(|it| !it.registrar().is_on_demand(access)).count()
    }

    /// Brings the budget up to date, for when the `coming` pages are registered too.
    pub(super) fn set_budget(&self, coming: Option<Span>, has_collector: bool) {
        let (allowance, ceiling) = (&self.allowance, self.allowance.ceiling(self.all().len()));
        let share = allowance.memory / 4 * 3 / allowance.ranks;
        let mut limit = if allowance.stated.is_some() { ceiling } else { share };
        if allowance.stated.is_none() && !has_collector {
            limit = limit.min(allowance.room().saturating_sub(coming.map_or(0, Span::len)));
        }
        // Pools must not leave the cache without any.
        limit = limit.max(self.budget.lasting().saturating_add(share / 8));
        let is_near = || self.budget.used().saturating_add(coming.map_or(0, Span::len)) > limit / 2;
        let stride = limit.min(ceiling) / 8 / self.all().len().max(1);
        if limit < ceiling && self.all().len() > 1 && is_near() {
            limit += self.repeated_bytes();
        }
        self.budget.set(limit, ceiling, stride);
    }

    /// The bytes that are charged for pages which another region has too.
    fn repeated_bytes(&self) -> usize {
        let mut all = Vec::new();
        for cache in self.all() {
            // Nothing is allocated under a cache's lock. What is left out counts in full.
            let _ = all.try_reserve(cache.statistics().map_or(0, |it| it.regions + 8));
            cache
                .for_each_pinned(|pages| all.extend((all.len() < all.capacity()).then_some(pages)));
        }
        all.sort_unstable_by_key(|pages| pages.start());
        let unpinned: usize = gaps(Span::ALL, all.iter().copied()).map(Span::len).sum();
        all.iter().map(|pages| pages.len()).sum::<usize>() - (Span::ALL.len() - unpinned)
    }
}
