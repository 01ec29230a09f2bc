//! An exchange among the processes of one node, through a shared segment.
#![allow(unsafe_code, reason = "views shared memory as atomics")]

use core::ptr::NonNull;

use super::Exchange;
use crate::base::error::explain;
use crate::shared::{Attachment, SLOTS};
use crate::sync::{Acquire, AtomicU8, AtomicU32, Relaxed, Release};

const VERSION: u32 = 1;
const PIECE: usize = 248;
/// Asking whether a PE is alive is slow, so a waiter does it once in this many rounds.
const ROUNDS_PER_CHECK: u32 = 64;

/// One PE's part of the segment, which only that PE writes.
#[repr(C)]
struct Mailbox {
    /// One more than the PE's slot, or 0.
    holder: AtomicU32,
    /// What the PE takes the size to be.
    size: AtomicU32,
    /// How many barriers it has come to.
    barriers: AtomicU32,
    version: AtomicU32,
    /// Used in turn, since a PE may be one barrier ahead of another that is still reading.
    pieces: [[AtomicU8; PIECE]; 2],
}

/// Why a [`SegmentExchange`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExchangeError {
    /// The arguments are wrong, or differ between the PEs.
    Mismatch,
    /// This PE lays the segment out in another way.
    Version(usize),
    /// This PE has died or left.
    Gone(usize),
    /// This PE did not come in time.
    Late(usize),
}

explain!(ExchangeError {
    Self::Mismatch => ("PEs need different ranks, one size from 1 to 1024, and buffers to match"),
        "check how they are started";
    Self::Version(pe) =>
        ("PE {pe} has another version of the exchange"), "run one release of pindown in all PEs";
    Self::Gone(pe) => ("PE {pe} has died or left"), "see its output";
    Self::Late(pe) => ("PE {pe} did not arrive in time"),
        "check that it runs and makes the same calls, or raise timeout";
});

/// An [`Exchange`] through a segment that starts as zeros.
#[derive(Debug)]
pub struct SegmentExchange<A> {
    attachment: A,
    rank: usize,
    size: usize,
    barriers: u32,
    /// After a failure the PEs are out of step, so it stays.
    failure: Option<ExchangeError>,
}

impl<A: Attachment> SegmentExchange<A> {
    /// The size of the segment.
    pub const BYTES: usize = SLOTS as usize * size_of::<Mailbox>();

    /// Takes mailbox `rank`, and waits for all `size` PEs.
    pub fn join(attachment: A, rank: usize, size: usize) -> Result<Self, ExchangeError> {
        let memory = attachment.memory();
        let is_usable = memory.len() >= Self::BYTES && memory.cast::<Mailbox>().is_aligned();
        if !is_usable || rank >= size || size > SLOTS as usize {
            return Err(ExchangeError::Mismatch);
        }
        let mut exchange = Self { attachment, rank, size, barriers: 0, failure: None };
        let mailbox = &exchange.mailboxes()[rank];
        // Relaxed, here and below: the barrier orders them.
        mailbox
            .holder
            .compare_exchange(0, exchange.attachment.slot() + 1, Relaxed, Relaxed)
            .or(Err(ExchangeError::Mismatch))?;
        mailbox.size.store(size as u32, Relaxed);
        mailbox.version.store(VERSION, Relaxed);
        exchange.barrier()?;
        if let Some(rank) =
            exchange.mailboxes().iter().position(|it| it.version.load(Relaxed) != VERSION)
        {
            return Err(ExchangeError::Version(rank));
        }
        let is_agreed =
            exchange.mailboxes().iter().all(|mailbox| mailbox.size.load(Relaxed) == size as u32);
        if is_agreed { Ok(exchange) } else { Err(ExchangeError::Mismatch) }
    }

    /// What it was joined through.
    pub fn attachment(&self) -> &A {
        &self.attachment
    }

    fn mailboxes(&self) -> &[Mailbox] {
        // SAFETY: `join` checked the size and the alignment, and mailboxes are only atomics.
        unsafe {
            NonNull::slice_from_raw_parts(self.attachment.memory().cast(), self.size).as_ref()
        }
    }

    fn wait_for(&self, rank: usize, mailbox: &Mailbox) -> Result<(), ExchangeError> {
        // Acquire: pairs with `barrier`.
        let has_come = || mailbox.barriers.load(Acquire).wrapping_sub(self.barriers) <= 1;
        let mut round = 0_u32;
        while !has_come() {
            // Relaxed: a stale 0 only puts the check off.
            let slot = mailbox.holder.load(Relaxed).checked_sub(1);
            let is_time = round % ROUNDS_PER_CHECK == ROUNDS_PER_CHECK - 1;
            if is_time && slot.is_some_and(|slot| !self.attachment.is_held(slot)) && !has_come() {
                return Err(ExchangeError::Gone(rank));
            }
            if !self.attachment.wait(round) {
                return Err(ExchangeError::Late(rank));
            }
            round = round.wrapping_add(1);
        }
        Ok(())
    }
}

impl<A: Attachment> Exchange for SegmentExchange<A> {
    type Error = ExchangeError;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), ExchangeError> {
        if mine.len().checked_mul(self.size) != Some(all.len()) {
            return Err(ExchangeError::Mismatch);
        }
        for (index, piece) in mine.chunks(PIECE).enumerate() {
            let turn = self.barriers as usize % 2;
            // Relaxed, here and below: the barrier orders them.
            piece
                .iter()
                .zip(&self.mailboxes()[self.rank].pieces[turn])
                .for_each(|(&byte, place)| place.store(byte, Relaxed));
            self.barrier()?;
            for (mailbox, theirs) in self.mailboxes().iter().zip(all.chunks_mut(mine.len())) {
                theirs[index * PIECE..]
                    .iter_mut()
                    .zip(&mailbox.pieces[turn])
                    .for_each(|(byte, place)| *byte = place.load(Relaxed));
            }
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<(), ExchangeError> {
        if self.failure.is_none() {
            self.barriers = self.barriers.wrapping_add(1);
            // Release: what this PE wrote before is seen by the others afterwards.
            self.mailboxes()[self.rank].barriers.store(self.barriers, Release);
            self.failure = self
                .mailboxes()
                .iter()
                .enumerate()
                .find_map(|(rank, mailbox)| self.wait_for(rank, mailbox).err());
        }
        self.failure.map_or(Ok(()), Err)
    }
}
