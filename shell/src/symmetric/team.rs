//! Steps that all PEs take together, and fail together.

use pindown_core::OutOfMemory;
use pindown_core::symmetric::Exchange;
use pindown_core::unstable::FrameHeader;
use pindown_hal::error;

use crate::Error;

pub(super) struct Team {
    /// After a failure the PEs are out of step, so that takes its place for good. The others then see this PE leave.
    exchange: Result<Box<dyn Exchange<Error = Error> + Send>, Error>,
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Team {
    pub(super) fn new(exchange: Box<dyn Exchange<Error = Error> + Send>) -> Result<Self, Error> {
        match (exchange.rank(), exchange.size()) {
            (rank, size) if rank < size && size <= 1 << 24 => {
                Ok(Self { exchange: Ok(exchange), rank, size })
            }
            (rank, size) => Err(error!(
                InvalidInput,
                "the exchange has rank {rank} of {size}",
                "give a rank below a size of at most 16777216"
            )),
        }
    }

    fn with_exchange(
        &mut self,
        call: impl FnOnce(&mut dyn Exchange<Error = Error>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        call(&mut **self.exchange.as_mut().map_err(|it| it.clone())?)
            .map_err(|reason| self.leave(reason))
    }

    /// Makes every later step fail with `reason`, and returns that.
    #[cold]
    pub(super) fn leave(&mut self, reason: Error) -> Error {
        let reason = self.exchange.as_ref().err().cloned().unwrap_or(reason);
        self.exchange = Err(reason.clone());
        reason
    }

    #[inline]
    pub(super) fn barrier(&mut self) -> Result<(), Error> {
        if self.size == 1 { Ok(()) } else { self.with_exchange(|it| it.barrier()) }
    }

    /// Everyone's `mine`, which is equally long in all.
    pub(super) fn gather(&mut self, mine: &[u8]) -> Result<Vec<u8>, Error> {
        let (mut all, bytes) = (Vec::new(), mine.len() * self.size);
        all.try_reserve_exact(bytes).map_err(|_| self.leave(OutOfMemory { bytes }.into()))?;
        all.resize(bytes, 0);
        if !mine.is_empty() {
            self.with_exchange(|it| it.all_gather(mine, &mut all))?;
        }
        Ok(all)
    }

    /// What `say` makes of everyone's outcome, or in every PE the first failure's reason.
    pub(super) fn share<T>(
        &mut self,
        outcome: Result<T, Error>,
        say: impl FnOnce(&T) -> Vec<u8>,
    ) -> Result<(T, Vec<Vec<u8>>), Error> {
        let mine = outcome.as_ref().map_or_else(|error| error.to_string().into_bytes(), say);
        let shared = self.gather_frames(mine, outcome.is_err());
        Ok((outcome?, shared?))
    }

    fn gather_frames(
        &mut self,
        mut mine: Vec<u8>,
        has_failed: bool,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let headers = self.gather(&FrameHeader { len: mine.len(), has_failed }.to_bytes())?;
        let read = |(rank, &bytes): (usize, &[u8; 2])| {
            FrameHeader::from_bytes(bytes).map_err(|_| {
                error!(
                    Version,
                    "PE {rank} runs an incompatible release of pindown",
                    "use the same pindown in every process"
                )
            })
        };
        let headers = headers.as_chunks().0.iter().enumerate().map(read);
        // After a header that cannot be read, nobody knows how much the others will gather.
        let headers = headers.collect::<Result<Vec<_>, _>>().map_err(|it| self.leave(it))?;
        mine.resize(headers.iter().map(|header| header.len).max().unwrap_or(0), 0);
        let all = self.gather(&mine)?;
        let message = |(rank, header): (usize, &FrameHeader)| {
            let message = &all[rank * mine.len()..][..header.len];
            match header.has_failed {
                true => {
                    Err(error!(Peer, ("PE {rank} failed: {}", String::from_utf8_lossy(message))))
                }
                false => Ok(message.to_vec()),
            }
        };
        headers.iter().enumerate().map(message).collect()
    }

    /// Returns `outcome` if every PE has succeeded, and otherwise a failure in all.
    pub(super) fn agree<T>(&mut self, outcome: Result<T, Error>) -> Result<T, Error> {
        self.share(outcome, |_| Vec::new()).map(|(value, _)| value)
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PE {} of {}", self.rank, self.size)
    }
}
