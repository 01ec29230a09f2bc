//! The exchange for a job on one node, which needs nothing installed.

use std::fmt::{self, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use log::Level;
use pindown_core::Switch;
use pindown_core::symmetric::Exchange;
use pindown_core::unstable::{EXCHANGE_BYTES, SegmentExchange};
use pindown_hal::{Segment, host, launcher, with_ample_stack};

use crate::diagnostics::Log;
use crate::shared::backend;
use crate::{Error, Settings};

/// An [`Exchange`] among up to 1,024 processes of one node that have the same `job` setting.
///
/// It notices at once if one of them dies. For one that is late it waits as long as `timeout` allows, and
/// tells the log.
pub struct NodeExchange(Box<SegmentExchange<Segment, Wait>>);

type Wait = Box<dyn Fn(usize, u32) -> bool + Send + Sync + UnwindSafe + RefUnwindSafe>;

pub(super) fn report_wait(log: &Log, whom: impl Display, waited: Duration) {
    log.say(Level::Warn, format_args!("still waiting for {whom}, after {} s", waited.as_secs()));
}

fn waiter(timeout: Duration, log: Log) -> Wait {
    // In seconds. Relaxed: one thread waits at a time.
    let next_report = AtomicU64::new(0);
    Box::new(move |rank, round| {
        let waited = host::nap(round);
        if round == 0 {
            next_report.store(host::FIRST_REPORT.as_secs(), Relaxed);
        } else if waited.as_secs() >= next_report.load(Relaxed) {
            next_report.store(2 * waited.as_secs(), Relaxed);
            report_wait(&log, format_args!("PE {rank}"), waited);
        }
        waited < timeout
    })
}

impl fmt::Debug for NodeExchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeExchange(PE {} of {})", self.rank(), self.size())
    }
}

impl NodeExchange {
    /// Joins as PE `rank`, and waits for all `size` of them.
    pub fn open(rank: usize, size: usize, settings: &Settings) -> Result<Self, Error> {
        with_ample_stack(|| Self::join(rank, size, settings))
    }

    fn join(rank: usize, size: usize, settings: &Settings) -> Result<Self, Error> {
        let (mut settings, fallbacks) = (settings.clone(), settings.fallbacks());
        settings.use_hugepages = Switch::Off;
        settings.shm_directory.take_if(|directory| backend::has_huge_pages(directory));
        let location =
            backend::choose(&format!("{}exchange", backend::OWN_PREFIX), &settings, &fallbacks)?;
        let segment = backend::open(
            &location,
            backend::named(EXCHANGE_BYTES, false, &settings),
            &settings,
            &fallbacks,
            || Ok(None),
            |_| Ok(()),
        )?;
        segment.accept();
        let exchange =
            SegmentExchange::join(segment, rank, size, waiter(settings.timeout, fallbacks.log))?;
        // Everyone is in, so the name is free for the job's next exchange.
        exchange.attachment().remove()?;
        Ok(Self(exchange.into()))
    }

    /// Joins with the rank and the size that the launcher gives for this node. Without a launcher,
    /// or in a batch script, this process is alone. It fails if the launcher does not give them.
    pub fn from_launcher(settings: &Settings) -> Result<Self, Error> {
        match launcher::local_place(settings.local_processes)? {
            Some((rank, size)) if (rank, size) != (0, 1) => Self::open(rank, size, settings),
            _ => {
                let mut alone = settings.clone();
                alone.job = Some(super::unique_name());
                Self::open(0, 1, &alone)
            }
        }
    }

    fn exchange(&mut self) -> Result<&mut SegmentExchange<Segment, Wait>, Error> {
        self.0.attachment().process().require_own("exchange", "a child is no PE")?;
        Ok(&mut self.0)
    }
}

impl Exchange for NodeExchange {
    type Error = Error;

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        Ok(self.exchange()?.all_gather(mine, all)?)
    }

    fn barrier(&mut self) -> Result<(), Error> {
        Ok(self.exchange()?.barrier()?)
    }
}
