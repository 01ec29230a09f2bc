//! The exchange for a job on one node, which needs nothing installed.

use pindown_core::Switch;
use pindown_core::symmetric::{Board, Exchange};
use pindown_hal::Segment;

use crate::settings::invalid;
use crate::shared::backend;
use crate::statistics::Fallbacks;
use crate::{Error, ErrorKind, Settings, launcher};

/// An [`Exchange`] among up to 1,024 processes of one node that have the same `job` setting.
///
/// It notices at once if one of them dies.
#[derive(Debug)]
pub struct NodeExchange(Board<Segment>);

impl NodeExchange {
    /// Joins as PE `rank`, and waits for all `size` of them.
    pub fn open(rank: usize, size: usize, settings: &Settings) -> Result<Self, Error> {
        let (mut settings, fallbacks) = (settings.clone(), Fallbacks::default());
        settings.use_hugepages = Switch::Off;
        settings.shm_directory.take_if(|directory| backend::has_huge_pages(directory));
        let location =
            backend::choose(&format!("{}exchange", backend::OWN_PREFIX), &settings, &fallbacks)?;
        let segment = backend::open(
            &location,
            (Board::<Segment>::BYTES, false),
            &settings,
            &fallbacks,
            || Ok(None),
            |_| Ok(()),
        )?;
        segment.accept();
        let board = Board::join(segment, rank, size)?;
        // Everyone is in, so the name is free for the job's next exchange.
        board.attachment().remove()?;
        Ok(Self(board))
    }

    /// The same, with the rank and the size that the launcher gives for this node. Without a
    /// launcher, this process is alone.
    pub fn from_launcher(settings: &Settings) -> Result<Self, Error> {
        match launcher::local_processes()? {
            Some((size, Some(rank))) => Self::open(rank, size, settings),
            Some((2.., None)) => {
                Err(invalid("the launcher gives no local rank; pass the rank and the size"))
            }
            _ => {
                let mut alone = settings.clone();
                alone.job = Some(super::unique_name());
                Self::open(0, 1, &alone)
            }
        }
    }

    fn board(&mut self) -> Result<&mut Board<Segment>, Error> {
        if self.0.attachment().is_inherited() {
            return Err(Error::new(
                ErrorKind::Inherited,
                "this exchange was inherited through fork; a child is no PE",
            ));
        }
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
        Ok(self.board()?.all_gather(mine, all)?)
    }

    fn barrier(&mut self) -> Result<(), Error> {
        Ok(self.board()?.barrier()?)
    }
}
