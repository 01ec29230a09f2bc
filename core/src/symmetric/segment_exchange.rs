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
///
/// `W` is given the rank that is missing, and how often it has been called in this barrier. It waits a little, or
/// returns `false` to give up.
#[derive(Debug)]
pub struct SegmentExchange<A, W> {
    attachment: A,
    wait: W,
    rank: usize,
    size: usize,
    barriers: u32,
    /// After a failure the PEs are out of step, so it stays.
    failure: Option<ExchangeError>,
}

/// The size of the segment of a [`SegmentExchange`].
pub const EXCHANGE_BYTES: usize = SLOTS as usize * size_of::<Mailbox>();

impl<A: Attachment, W: Fn(usize, u32) -> bool> SegmentExchange<A, W> {
    /// Takes mailbox `rank`, and waits for all `size` PEs.
    pub fn join(attachment: A, rank: usize, size: usize, wait: W) -> Result<Self, ExchangeError> {
        let memory = attachment.memory();
        let is_usable = memory.len() >= EXCHANGE_BYTES && memory.cast::<Mailbox>().is_aligned();
        if !is_usable || rank >= size || size > SLOTS as usize {
            return Err(ExchangeError::Mismatch);
        }
        let mut exchange = Self { attachment, wait, rank, size, barriers: 0, failure: None };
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

    fn has_come(&self, mailbox: &Mailbox) -> bool {
        // Acquire: pairs with `barrier`.
        mailbox.barriers.load(Acquire).wrapping_sub(self.barriers) <= 1
    }

    /// Whether PE `rank` will never come to this barrier.
    fn is_gone(&self, rank: usize) -> bool {
        let mailbox = &self.mailboxes()[rank];
        // Relaxed: a stale 0 only puts the check off.
        let slot = mailbox.holder.load(Relaxed).checked_sub(1).filter(|_| !self.has_come(mailbox));
        slot.is_some_and(|slot| !self.attachment.is_held(slot)) && !self.has_come(mailbox)
    }

    fn wait_for(
        &self,
        rank: usize,
        mailbox: &Mailbox,
        round: &mut u32,
    ) -> Result<(), ExchangeError> {
        while !self.has_come(mailbox) {
            let is_time = *round % ROUNDS_PER_CHECK == ROUNDS_PER_CHECK - 1;
            // A later PE may be dead while this one is only late.
            if let Some(gone) =
                (rank..self.size).take_while(|_| is_time).find(|&it| self.is_gone(it))
            {
                return Err(ExchangeError::Gone(gone));
            }
            if !(self.wait)(rank, *round) {
                return Err(ExchangeError::Late(rank));
            }
            *round = round.checked_add(1).unwrap_or(1 << 16);
        }
        Ok(())
    }
}

impl<A: Attachment, W: Fn(usize, u32) -> bool> Exchange for SegmentExchange<A, W> {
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
            let mut round = 0;
            self.failure = self
                .mailboxes()
                .iter()
                .enumerate()
                .find_map(|(rank, mailbox)| self.wait_for(rank, mailbox, &mut round).err());
        }
        self.failure.map_or(Ok(()), Err)
    }
}
