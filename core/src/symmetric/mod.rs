//! A heap of the same size in every process (PE), so that a local address names an object in each.

mod descriptor;
#[cfg(feature = "unstable")]
pub(crate) mod frame;
#[cfg(feature = "unstable")]
pub(crate) mod placement;
#[cfg(feature = "unstable")]
pub(crate) mod segment_exchange;
mod translation;

pub use descriptor::HeapDescriptor;
pub use translation::{Error, Peer, Remote, Target, Translation};

/// How the PEs of a job reach each other while they set up. A runtime can put its own MPI behind it.
///
/// Every PE makes the same calls in the same order. A call that cannot finish has to fail in
/// time, and not wait for ever.
pub trait Exchange {
    /// Why a call failed.
    type Error;

    /// This PE's number, from 0.
    fn rank(&self) -> usize;

    /// How many PEs there are.
    fn size(&self) -> usize;

    /// Fills `all` with every PE's `mine`, in the order of their ranks. `mine` is equally long
    /// in all of them, and `all` is `size` times that.
    #[doc(alias = "MPI_Allgather")]
    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Self::Error>;

    /// Returns once every PE has called it.
    fn barrier(&mut self) -> Result<(), Self::Error>;
}
