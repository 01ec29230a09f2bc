//! The exchange for a job on one node, which needs nothing installed.

use pindown_core::Switch;
use pindown_core::symmetric::Exchange;
use pindown_core::unstable::SegmentExchange;
use pindown_hal::{Segment, launcher, with_ample_stack};

use crate::shared::backend;
use crate::{Error, Settings};

/// An [`Exchange`] among up to 1,024 processes of one node that have the same `job` setting.
///
/// It notices at once if one of them dies.
#[derive(Debug)]
pub struct NodeExchange(Box<SegmentExchange<Segment>>);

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
            (SegmentExchange::<Segment>::BYTES, false, None),
            &settings,
            &fallbacks,
            || Ok(None),
            |_| Ok(()),
        )?;
        segment.accept();
        let exchange = SegmentExchange::join(segment, rank, size)?;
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

    fn exchange(&mut self) -> Result<&mut SegmentExchange<Segment>, Error> {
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
