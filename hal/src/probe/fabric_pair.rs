//! Two endpoints of libfabric, of which one writes to the other.
#![allow(unsafe_code, reason = "calls libfabric")]

use std::io;
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use crate::registrar::fabric::discovery::failure;
use crate::registrar::fabric::endpoint::OwnEndpoint;
use crate::registrar::fabric::sys::{self, returned};
use crate::{Endpoint, Error, Fabric, error, host};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct FabricPair<'d> {
    fabric: &'d Fabric,
    /// The sender and the receiver. Where regions are bound to the domain's own endpoint, that is both.
    made: Vec<OwnEndpoint>,
    receiver: u64,
}

// SAFETY: the domain is thread-safe.
unsafe impl Send for FabricPair<'_> {}

impl<'d> FabricPair<'d> {
    pub(super) fn new(fabric: &'d Fabric) -> Result<Self, Error> {
        let own = fabric.own.as_ref();
        let own = own
            .ok_or_else(|| error!(Unavailable, "a loopback needs a domain that pindown opened"))?;
        // SAFETY: that is the domain's own info, and the pair borrows the domain.
        let open = |_| unsafe { OwnEndpoint::new(fabric.domain.as_ptr(), own.info) };
        let connect = || {
            let made = (0..if own.endpoint.is_some() { 0 } else { 2 })
                .map(open)
                .collect::<Result<_, _>>()?;
            let mut pair = Self { fabric, made, receiver: 0 };
            let [sender, receiver] = pair.ends()?;
            // Some providers answer only those that they know.
            pair.receiver = receiver.meet(sender).and_then(|_| sender.meet(receiver))?;
            Ok(pair)
        };
        connect().map_err(|cause| failure("connect two endpoints", cause))
    }

    fn ends(&self) -> io::Result<[&OwnEndpoint; 2]> {
        let own = self.fabric.own.as_ref().and_then(|it| it.endpoint.as_ref());
        let [sender, receiver] = [0, 1].map(|index| self.made.get(index).or(own));
        Ok(sender.zip(receiver).ok_or(io::ErrorKind::NotConnected)?.into())
    }

    /// Does one RDMA write and waits until it has arrived. After a failure, drop the pair.
    ///
    /// # Safety
    /// As for [`Loopback::copy`](crate::Loopback::copy), until the write succeeds or the pair is dropped.
    pub(super) unsafe fn write(
        &mut self,
        from: Endpoint,
        to: Endpoint,
        len: u32,
    ) -> io::Result<()> {
        let address = to.address.expose_provenance() as u64;
        let local = libc::iovec { iov_base: from.address.cast(), iov_len: len as usize };
        let remote = [address, len.into(), to.keys.rkey];
        let mut descriptor = ptr::with_exposed_provenance_mut(from.keys.lkey as usize);
        let message = sys::RmaMessage {
            local: &local,
            descriptor: &mut descriptor,
            local_count: 1,
            peer: self.receiver,
            remote: &remote,
            remote_count: 1,
            context: null_mut(),
            data: 0,
        };
        let ends = self.ends()?;
        let (sender, start, mut is_posted, mut round) =
            (ends[0].endpoint, Instant::now(), false, 0);
        loop {
            if !is_posted {
                let flags = sys::COMPLETION | sys::DELIVERY_COMPLETE;
                // SAFETY: the endpoint is live, and the caller answers for the memory.
                let code =
                    unsafe { ((*(*sender).rma).write_message)(sender.cast(), &message, flags) };
                is_posted = is_done(code)?;
            }
            // Polling is also what makes each endpoint progress.
            if Self::poll(ends[1])? && self.made.is_empty() || Self::poll(ends[0])? {
                return Ok(());
            }
            if start.elapsed() > TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            round += 1;
            host::pause(round / 1024);
        }
    }

    /// Whether an endpoint's queue had a completion.
    fn poll(end: &OwnEndpoint) -> io::Result<bool> {
        let (queue, mut failure) = (end.queue, sys::Failure::default());
        // SAFETY: the queue is live, and there is room for one entry of each kind.
        unsafe {
            let table = &*(*queue).table;
            match (table.read)(queue.cast(), &mut null_mut(), 1) {
                code if code != -(sys::EAVAIL as isize) => is_done(code).map(|_| code > 0),
                _ => {
                    (table.read_error)(queue.cast(), &mut failure, 0);
                    Err(io::Error::from_raw_os_error(failure.code))
                }
            }
        }
    }
}

/// Whether a call has done its work, and need not be repeated.
fn is_done(code: isize) -> io::Result<bool> {
    if code == -(libc::EAGAIN as isize) { Ok(false) } else { returned(code as i32).map(|_| true) }
}

impl Drop for FabricPair<'_> {
    fn drop(&mut self) {
        // A forked child shares the parent's objects.
        if self.fabric.process.is_inherited() {
            self.made.drain(..).for_each(std::mem::forget);
        }
    }
}
