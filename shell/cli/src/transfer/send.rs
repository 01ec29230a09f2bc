//! Moving one message through the device, in each way of pinning it.
#![allow(unsafe_code, reason = "has the device read and write memory")]

use std::collections::VecDeque;

use anyhow::Context as _;
use pindown::{Access, Context};
use pindown_hal::{Endpoint, Loopback};

use super::report::Mode;
use crate::device::{copy, patiently};

pub(super) struct Sender<'c> {
    pub(super) context: &'c Context,
    /// For each rail.
    loopbacks: Vec<Loopback<'c>>,
    pub(super) bytes_by_rail: Vec<u64>,
}

impl<'c> Sender<'c> {
    pub(super) fn new(context: &'c Context) -> anyhow::Result<Self> {
        let loopbacks = context.devices().map(Loopback::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { context, bytes_by_rail: vec![0; loopbacks.len()], loopbacks })
    }

    /// # Safety
    /// Both buffers have `len` bytes and are distinct, and nothing else uses them meanwhile.
    pub(super) unsafe fn send(
        &mut self,
        mode: Mode,
        [source, target]: [*mut u8; 2],
        len: usize,
    ) -> anyhow::Result<()> {
        let pin = |address: *mut u8, access| {
            patiently(|| match mode {
                Mode::Uncached => self.context.pin_uncached(address, len, access),
                _ => self.context.pin(address, len, access),
            })
        };
        if mode == Mode::Pipeline {
            // SAFETY: the caller's promise.
            return unsafe { self.send_fragments([source, target], len) };
        }
        self.bytes_by_rail[0] += len as u64;
        // SAFETY: the caller's promise.
        unsafe {
            copy(
                &mut self.loopbacks[0],
                &pin(source, Access::empty())?,
                &pin(target, Access::REMOTE_WRITE)?,
            )
        }
    }

    /// # Safety
    /// As for `send`.
    unsafe fn send_fragments(
        &mut self,
        [source, target]: [*mut u8; 2],
        len: usize,
    ) -> anyhow::Result<()> {
        let (context, mut posted) = (self.context, VecDeque::new());
        let mut pipeline = context.pipeline(source, len, Access::empty())?;
        let pin_target = |piece: pindown::Piece| {
            context.pin_fragment(
                piece.rail,
                target.wrapping_add(piece.offset),
                piece.len as usize,
                Access::REMOTE_WRITE,
            )
        };
        while !pipeline.is_done() {
            let piece = posted
                .pop_front()
                .map_or_else(|| pipeline.next_fragment(), |piece| Ok(Some(piece)))?;
            let piece = piece.context("the pipeline has stalled")?;
            // Before more of the source, which would otherwise take all of a small budget.
            let lease = patiently(|| pin_target(piece))?.lease().context("the rail has no key")?;
            while let Some(next) = pipeline.next_fragment()? {
                posted.push_back(next);
            }
            let from = Endpoint {
                address: source.wrapping_add(piece.offset),
                keys: piece.key.context("the rail has no key")?,
            };
            let to = Endpoint { address: lease.address(), keys: lease.keys() };
            // SAFETY: the caller's promise.
            unsafe { self.loopbacks[piece.rail].copy(from, to, piece.len as usize) }
                .context("cannot copy a fragment")?;
            self.bytes_by_rail[piece.rail] += u64::from(piece.len);
            pipeline.complete(piece.offset)?;
        }
        Ok(())
    }
}
