//! An exchange among the processes of one node, through a shared segment.
#![allow(unsafe_code, reason = "views shared memory as atomics")]

use core::ptr::NonNull;

use super::Exchange;
use crate::shared::{Attachment, SLOTS};
use crate::sync::{Acquire, AtomicU8, AtomicU32, Relaxed, Release};

const VERSION: u32 = 1;
const PIECE: usize = 248;
/// Asking whether a PE is alive is slow, so a waiter does it once in this many rounds.
const ROUNDS_PER_QUESTION: u32 = 64;

/// Only its PE writes it.
#[repr(C)]
struct Seat {
    /// One more than the PE's slot, or 0.
    holder: AtomicU32,
    /// What the PE takes the size to be.
    size: AtomicU32,
    /// How many meetings it has come to.
    meetings: AtomicU32,
    version: AtomicU32,
    /// Used in turn, since a PE may be one meeting ahead of another that is still reading.
    pieces: [[AtomicU8; PIECE]; 2],
}

/// Why a [`Board`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BoardError {
    /// The arguments are wrong, or differ between the PEs.
    #[error(
        "PEs need different ranks, one size from 1 to 1024, and buffers to match; check how they are started"
    )]
    Mismatch,
    /// This PE lays the board out in another way.
    #[error("PE {0} has another version of the exchange; run one release of pindown in all PEs")]
    Version(usize),
    /// This PE has died or left.
    #[error("PE {0} has died or left; see its output")]
    Gone(usize),
    /// This PE did not come in time.
    #[error(
        "PE {0} did not arrive in time; check that it runs and makes the same calls, or raise timeout"
    )]
    Late(usize),
}

/// An [`Exchange`] through a segment that starts as zeros.
#[derive(Debug)]
pub struct Board<A> {
    attachment: A,
    rank: usize,
    size: usize,
    meetings: u32,
    /// After a failure the PEs are out of step, so it stays.
    failure: Option<BoardError>,
}

impl<A: Attachment> Board<A> {
    /// The size of the segment.
    pub const BYTES: usize = SLOTS as usize * size_of::<Seat>();

    /// Takes seat `rank`, and waits for all `size` PEs.
    pub fn join(attachment: A, rank: usize, size: usize) -> Result<Self, BoardError> {
        let memory = attachment.memory();
        let is_usable = memory.len() >= Self::BYTES && memory.cast::<Seat>().is_aligned();
        if !is_usable || rank >= size || size > SLOTS as usize {
            return Err(BoardError::Mismatch);
        }
        let mut board = Self { attachment, rank, size, meetings: 0, failure: None };
        let seat = &board.seats()[rank];
        // Relaxed, here and below: the meeting orders them.
        seat.holder
            .compare_exchange(0, board.attachment.slot() + 1, Relaxed, Relaxed)
            .or(Err(BoardError::Mismatch))?;
        seat.size.store(size as u32, Relaxed);
        seat.version.store(VERSION, Relaxed);
        board.barrier()?;
        if let Some(rank) = board.seats().iter().position(|it| it.version.load(Relaxed) != VERSION)
        {
            return Err(BoardError::Version(rank));
        }
        let is_agreed = board.seats().iter().all(|seat| seat.size.load(Relaxed) == size as u32);
        if is_agreed { Ok(board) } else { Err(BoardError::Mismatch) }
    }

    /// What it was joined through.
    pub fn attachment(&self) -> &A {
        &self.attachment
    }

    fn seats(&self) -> &[Seat] {
        // SAFETY: `join` checked the size and the alignment, and seats are only atomics.
        unsafe {
            NonNull::slice_from_raw_parts(self.attachment.memory().cast(), self.size).as_ref()
        }
    }

    fn wait_for(&self, rank: usize, seat: &Seat) -> Result<(), BoardError> {
        // Acquire: pairs with `barrier`.
        let has_come = || seat.meetings.load(Acquire).wrapping_sub(self.meetings) <= 1;
        let mut round = 0_u32;
        while !has_come() {
            // Relaxed: a stale 0 only puts the question off.
            let slot = seat.holder.load(Relaxed).checked_sub(1);
            let is_time = round % ROUNDS_PER_QUESTION == ROUNDS_PER_QUESTION - 1;
            if is_time && slot.is_some_and(|slot| !self.attachment.is_held(slot)) && !has_come() {
                return Err(BoardError::Gone(rank));
            }
            if !self.attachment.wait(round) {
                return Err(BoardError::Late(rank));
            }
            round = round.wrapping_add(1);
        }
        Ok(())
    }
}

impl<A: Attachment> Exchange for Board<A> {
    type Error = BoardError;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), BoardError> {
        if mine.len().checked_mul(self.size) != Some(all.len()) {
            return Err(BoardError::Mismatch);
        }
        for (index, piece) in mine.chunks(PIECE).enumerate() {
            let turn = self.meetings as usize % 2;
            // Relaxed, here and below: the meeting orders them.
            piece
                .iter()
                .zip(&self.seats()[self.rank].pieces[turn])
                .for_each(|(&byte, place)| place.store(byte, Relaxed));
            self.barrier()?;
            for (seat, theirs) in self.seats().iter().zip(all.chunks_mut(mine.len())) {
                theirs[index * PIECE..]
                    .iter_mut()
                    .zip(&seat.pieces[turn])
                    .for_each(|(byte, place)| *byte = place.load(Relaxed));
            }
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<(), BoardError> {
        if self.failure.is_none() {
            self.meetings = self.meetings.wrapping_add(1);
            // Release: what this PE wrote before is seen by the others afterwards.
            self.seats()[self.rank].meetings.store(self.meetings, Release);
            self.failure = self
                .seats()
                .iter()
                .enumerate()
                .find_map(|(rank, seat)| self.wait_for(rank, seat).err());
        }
        self.failure.map_or(Ok(()), Err)
    }
}
