//! Making a context's report.

use std::sync::Arc;
use std::time::Instant;

use pindown_hal::{host, launcher};

use crate::caches::{Cache, User};
use crate::diagnostics::Log;
use crate::pool::Pools;
use crate::profile::Cause;
use crate::report::distinct;
use crate::{CacheError, Report, Span};

/// All that a report is made from. It keeps the caches open.
#[derive(Clone, Debug)]
pub(super) struct Reporter {
    pub(super) caches: User,
    pub(super) pools: Arc<Pools>,
    pub(super) opened: Instant,
}

impl Reporter {
    pub(super) fn log(&self) -> &Log {
        &self.caches.fallbacks.log
    }

    /// Whether no lock is held that a report needs.
    pub(super) fn is_free(&self) -> bool {
        self.caches.all().iter().all(|cache| cache.try_has_regions(Span::ALL).is_some())
            && self.caches.profile.as_ref().is_none_or(|profile| profile.is_free())
    }

    pub(super) fn report(&self) -> Result<Report, CacheError> {
        let caches = &self.caches;
        let rails = caches.all().iter().map(Cache::statistics).collect::<Result<Vec<_>, _>>()?;
        let mut report = Report {
            host: host::name(),
            pid: std::process::id(),
            rank: launcher::rank(),
            command: host::command(),
            seconds: self.opened.elapsed().as_secs_f64(),
            backend: distinct(caches.all().iter().map(|cache| cache.registrar().backend())),
            monitor: caches.monitors.kind().to_string(),
            pinned_bytes: caches.budget.used() as u64,
            max_bytes: caches.budget.limit() as u64,
            pools: self.pools.reports(),
            fallbacks: caches.fallbacks.messages(),
            ..Report::default()
        };
        for rail in rails {
            report.hits += rail.hits;
            report.misses += rail.misses.total();
            report.evictions += rail.evictions;
            report.regions += rail.regions as u64;
            for (cause, count) in Cause::counts(&rail.misses) {
                *report.misses_by_cause.entry(cause.name().into()).or_default() += count;
            }
        }
        caches.profile.as_ref().inspect(|profile| profile.fill(&mut report));
        report.advice.extend(caches.fallbacks.advice());
        Ok(report)
    }
}
