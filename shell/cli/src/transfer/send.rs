//! Moving one message through the device, in each way of pinning it.
#![allow(unsafe_code, reason = "has the device read and write memory")]

use std::collections::VecDeque;
use std::fmt::Display;

use pindown::{Access, Context, Error, ErrorKind};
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

    /// A pipeline ends when it has no room and nothing in flight, so this starts another from there.
    ///
    /// # Safety
    /// As for `send`.
    unsafe fn send_fragments(&mut self, buffers: [*mut u8; 2], len: usize) -> anyhow::Result<()> {
        let mut sent = 0;
        while sent < len {
            let before = sent;
            let rest = buffers.map(|buffer| buffer.wrapping_add(before));
            // SAFETY: the caller's promise.
            patiently(|| match unsafe { self.run_pipeline(rest, len - before, &mut sent) } {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && sent != before => Ok(()),
                outcome => outcome,
            })?;
        }
        Ok(())
    }

    /// Fragments complete in order, and each adds to `sent`.
    ///
    /// # Safety
    /// As for `send`.
    unsafe fn run_pipeline(
        &mut self,
        [source, target]: [*mut u8; 2],
        len: usize,
        sent: &mut usize,
    ) -> Result<(), Error> {
        let failed = |reason: &dyn Display| {
            Error::new(
                ErrorKind::System(libc::EIO),
                format_args!("cannot copy a fragment: {reason}"),
            )
        };
        let (context, mut posted) = (self.context, VecDeque::new());
        let mut pipeline = context.pipeline(source, len, Access::empty())?;
        while let Some(piece) =
            posted.pop_front().map_or_else(|| pipeline.next_fragment(), |it| Ok(Some(it)))?
        {
            let ([from, to], len) =
                ([source, target].map(|it| it.wrapping_add(piece.offset)), piece.len as usize);
            // Before more of the source, which would otherwise take all of a small budget.
            let lease = context.pin_fragment(piece.rail, to, len, Access::REMOTE_WRITE)?.lease();
            let (key, lease) =
                piece.key.zip(lease).ok_or_else(|| failed(&"its rail has no key"))?;
            while let Some(next) = pipeline.next_fragment()? {
                posted.push_back(next);
            }
            let (from, to) = (
                Endpoint { address: from, keys: key },
                self.loopbacks[piece.rail].target(to, lease.keys(), lease.region()),
            );
            // SAFETY: the caller's promise.
            unsafe { self.loopbacks[piece.rail].copy(from, to, len) }.map_err(|it| failed(&it))?;
            self.bytes_by_rail[piece.rail] += len as u64;
            pipeline.complete(piece.offset)?;
            *sent += len;
        }
        Ok(())
    }
}
