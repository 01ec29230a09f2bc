//! A heap of the same size in every process (PE), so that a local address names an object in each.

mod board;
mod descriptor;
mod translation;

#[doc(hidden)]
pub use board::{Board, BoardError};
pub use descriptor::HeapDescriptor;
pub use translation::{Error, Peer, Remote, Target, Translation};

use crate::{Span, parse_size};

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

/// The places that the PEs try in turn for a heap of `len` bytes. They depend on nothing else, and
/// lie far from where kernels put mappings: first for 47-bit addresses, then for 39 and 32.
#[doc(hidden)]
pub fn candidates(len: usize) -> impl Iterator<Item = Span> {
    let areas = [
        (0x2000_0000_0000_u64, 1 << 30, 8),
        (0x10_0000_0000, 1 << 30, 4),
        (0x5000_0000, 1 << 26, 4),
    ];
    areas.into_iter().flat_map(move |(first, align, count)| {
        (0..count).filter_map(move |index| {
            let start = (len as u64)
                .checked_next_multiple_of(align)?
                .checked_mul(2 * index)?
                .checked_add(first)?;
            Span::new(start.try_into().ok()?, len)
        })
    })
}

/// Reads `SHMEM_SYMMETRIC_SIZE` as the OpenSHMEM specification has it: a number with any fraction,
/// and perhaps one of `k`, `m`, `g` and `t` in either case, after which the rest is ignored.
///
/// ```
/// use pindown_core::symmetric::parse_shmem_size;
///
/// assert_eq!(["3.1M", ".5m", "20kk", "0"].map(parse_shmem_size), [3_250_586, 1 << 19, 20 << 10, 0].map(Some));
/// assert_eq!(["-1", "m", "12 pages"].map(parse_shmem_size), [None; 3]);
/// ```
#[doc(hidden)]
pub fn parse_shmem_size(text: &str) -> Option<usize> {
    parse_size(text.split_inclusive(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']).next()?)
}
