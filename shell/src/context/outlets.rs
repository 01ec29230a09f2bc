//! Where a process's report goes: to files as contexts close or the process exits, and to `pindown top`.
//!
//! A file or a publication has the sum of all the contexts that have asked for it, open or closed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use log::Level;
use pindown_hal::{Error, Output, PerProcess, Publisher, at_exit, host, locked, with_ample_stack};

use super::reporter::Reporter;
use crate::diagnostics::{Log, destination, printable};
use crate::{Report, Settings};

/// How many pauses an exit waits for a lock, which its own thread may hold: about a second.
const MAX_PAUSES: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outlet {
    StandardError,
    File(PathBuf),
    Top,
}

#[derive(Default)]
struct Outlets {
    open: Vec<(Arc<Reporter>, Vec<Outlet>)>,
    closed: BTreeMap<Outlet, Report>,
    has_exit_handler: bool,
}

static OUTLETS: PerProcess<Mutex<Outlets>> = PerProcess::new();
/// It is locked first. Its thread takes the other lock, so it is not dropped under that.
static PUBLISHER: PerProcess<Mutex<Option<Publisher>>> = PerProcess::new();

impl Outlets {
    fn sum(&self, outlet: &Outlet) -> Option<Report> {
        let open = self.open.iter().filter(|(_, outlets)| outlets.contains(outlet));
        let reports = open.filter_map(|(reporter, _)| reporter.report().ok());
        reports
            .chain(self.closed.get(outlet).cloned())
            .reduce(|mut sum, report| (sum.add(&report), sum).1)
    }

    fn is_published(&self) -> bool {
        self.open.iter().any(|(_, outlets)| outlets.contains(&Outlet::Top))
    }
}

fn write(outlet: &Outlet, report: &Report, log: &Log) {
    match outlet {
        Outlet::StandardError => {
            let rank = report.rank.map_or("-".into(), |rank| rank.to_string());
            let heading = format!(
                "pindown [{} pid {} rank {rank}] report of {}",
                report.host, report.pid, report.command
            );
            // There is nobody else to tell.
            let _ = Output::StandardError.write(&format!("{}\n{report}", printable(&heading)));
        }
        Outlet::File(path) => {
            let text = report.to_json().ok_or_else(|| std::io::ErrorKind::FileTooLarge.into());
            if let Err(cause) = text.and_then(|text| Output::Replace(path).write(&(text + "\n"))) {
                log.complain(format_args!(
                    "cannot write the report to {path:?}: {cause}; check the setting report"
                ));
            }
        }
        Outlet::Top => {}
    }
}

/// Keeps a context's report going to the outlets that its settings name.
#[derive(Debug)]
pub(super) struct Subscription(Arc<Reporter>);

impl Subscription {
    /// `None` if they name none.
    pub(super) fn new(reporter: &Reporter, settings: &Settings) -> Result<Option<Self>, Error> {
        let report = settings
            .report
            .as_deref()
            .map(|it| destination(it).map_or(Outlet::StandardError, Outlet::File));
        let wanted: Vec<_> =
            report.into_iter().chain(settings.publish.then_some(Outlet::Top)).collect();
        if wanted.is_empty() {
            return Ok(None);
        }
        let (outlets, reporter) = (OUTLETS.get_or_default()?, Arc::new(reporter.clone()));
        let mut publisher = locked(PUBLISHER.get_or_default()?);
        let mut guard = locked(outlets);
        guard.open.push((Arc::clone(&reporter), wanted));
        if settings.report.is_some() && !std::mem::replace(&mut guard.has_exit_handler, true) {
            at_exit(write_at_exit);
        }
        drop(guard);
        if settings.publish && publisher.is_none() {
            let text = move || locked(outlets).sum(&Outlet::Top)?.to_json();
            // The job is worth more than the view of it.
            *publisher =
                Publisher::start(text).map_err(|error| reporter.log().complain(error)).ok();
        }
        Ok(Some(Self(reporter)))
    }
}

/// Writes the context's last report.
impl Drop for Subscription {
    fn drop(&mut self) {
        let Some((outlets, publisher)) = OUTLETS.existing().zip(PUBLISHER.existing()) else {
            return;
        };
        let (mut publisher, mut guard) = (locked(publisher), locked(outlets));
        // In a forked child, an inherited one is not there.
        let Some(index) = guard.open.iter().position(|(it, _)| Arc::ptr_eq(it, &self.0)) else {
            return;
        };
        let (reporter, wanted) = guard.open.remove(index);
        with_ample_stack(|| {
            let Ok(report) = reporter.report() else { return };
            for outlet in wanted {
                let sum = guard
                    .closed
                    .entry(outlet.clone())
                    .and_modify(|it| it.add(&report))
                    .or_insert_with(|| report.clone());
                match outlet {
                    // What is gone pins nothing.
                    Outlet::Top => (sum.regions, sum.pinned_bytes, sum.pools) = (0, 0, Vec::new()),
                    // Each context has its own lines there.
                    Outlet::StandardError => write(&outlet, &report, reporter.log()),
                    Outlet::File(_) => {
                        guard.sum(&outlet).iter().for_each(|it| write(&outlet, it, reporter.log()))
                    }
                }
            }
        });
        let is_published = guard.is_published();
        drop(guard);
        publisher.take_if(|_| !is_published);
    }
}

extern "C" fn write_at_exit() {
    let try_lock = |round| -> Option<MutexGuard<'static, Outlets>> {
        host::pause(round);
        match OUTLETS.existing()?.try_lock() {
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            guard => guard.ok(),
        }
    };
    let write_all = || {
        let Some(mut guard) = OUTLETS.existing().and_then(|_| (0..MAX_PAUSES).find_map(try_lock))
        else {
            return;
        };
        // A later handler may close the contexts, which then has nothing to write.
        for (reporter, wanted) in std::mem::take(&mut guard.open) {
            let is_free = (0..MAX_PAUSES).any(|round| (host::pause(round), reporter.is_free()).1);
            let Some(report) = is_free.then(|| reporter.report().ok()).flatten() else {
                reporter
                    .log()
                    .say(Level::Error, "no report: the program has exited in the middle of a call");
                continue;
            };
            for outlet in wanted {
                let sum = guard
                    .closed
                    .entry(outlet.clone())
                    .and_modify(|it| it.add(&report))
                    .or_insert_with(|| report.clone());
                write(
                    &outlet,
                    if outlet == Outlet::StandardError { &report } else { sum },
                    reporter.log(),
                );
            }
        }
    };
    let _ = std::panic::catch_unwind(|| with_ample_stack(write_all));
}
