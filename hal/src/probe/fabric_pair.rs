//! Two endpoints of libfabric, of which one writes to the other.
#![allow(unsafe_code, reason = "calls libfabric")]

use std::io;
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use crate::registrar::fabric::discovery::failure;
use crate::registrar::fabric::sys::{self, returned};
use crate::{Endpoint, Error, Fabric, error, host};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Any of its objects is null while it is being made.
pub(super) struct FabricPair<'d> {
    fabric: &'d Fabric,
    /// The sender and the receiver, and a completion queue for each.
    endpoints: [*mut sys::Endpoint; 2],
    queues: [*mut sys::Object<sys::QueueTable>; 2],
    addresses: *mut sys::Object<sys::AddressVectorTable>,
    receiver: u64,
}

// SAFETY: the domain is thread-safe.
unsafe impl Send for FabricPair<'_> {}

impl<'d> FabricPair<'d> {
    pub(super) fn new(fabric: &'d Fabric) -> Result<Self, Error> {
        let own = fabric.own.as_ref();
        let own = own
            .ok_or_else(|| error!(Unavailable, "a loopback needs a domain that pindown opened"))?;
        let (endpoints, queues) = ([null_mut(); 2], [null_mut(); 2]);
        let mut pair = Self { fabric, endpoints, queues, addresses: null_mut(), receiver: 0 };
        // SAFETY: that is the domain's own info.
        unsafe { pair.connect(own.info) }
            .map_err(|cause| failure("connect two endpoints", cause))?;
        Ok(pair)
    }

    /// # Safety
    /// The domain was opened with `info`.
    unsafe fn connect(&mut self, info: *mut sys::Info) -> io::Result<()> {
        let domain = self.fabric.domain.as_ptr();
        // SAFETY: each call gets live objects, and room for what it makes.
        unsafe {
            let (table, domain) = (&*(*domain).table, domain.cast());
            returned((table.av_open)(domain, &mut [0; _], &mut self.addresses, null_mut()))?;
            // The sender's address is inserted too, since some providers answer only those they know.
            for (endpoint, queue) in self.endpoints.iter_mut().zip(&mut self.queues) {
                let mut wanted =
                    sys::QueueAttributes { format: sys::CQ_FORMAT_CONTEXT, ..Default::default() };
                returned((table.cq_open)(domain, &mut wanted, queue, null_mut()))?;
                returned((table.endpoint)(domain, info, endpoint, null_mut()))?;
                sys::enable(
                    endpoint.cast(),
                    &[(self.addresses.cast(), 0), (queue.cast(), sys::SEND | sys::RECV)],
                )?;
                let (mut name, mut len) = ([0_u64; 32], 256);
                returned(((*(**endpoint).connections).get_name)(
                    endpoint.cast(),
                    name.as_mut_ptr().cast(),
                    &mut len,
                ))?;
                let (addresses, insert) =
                    (self.addresses.cast(), (*(*self.addresses).table).insert);
                if returned(insert(
                    addresses,
                    name.as_ptr().cast(),
                    1,
                    &mut self.receiver,
                    0,
                    null_mut(),
                ))? != 1
                {
                    return Err(io::ErrorKind::AddrNotAvailable.into());
                }
            }
        }
        Ok(())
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
        let (sender, start, mut is_posted, mut round) =
            (self.endpoints[0], Instant::now(), false, 0);
        loop {
            if !is_posted {
                let flags = sys::COMPLETION | sys::DELIVERY_COMPLETE;
                // SAFETY: the endpoint is live, and the caller answers for the memory.
                let code =
                    unsafe { ((*(*sender).rma).write_message)(sender.cast(), &message, flags) };
                is_posted = is_done(code)?;
            }
            // Polling is also what makes each endpoint progress.
            self.poll(1)?;
            if self.poll(0)? {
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
    fn poll(&self, index: usize) -> io::Result<bool> {
        let (queue, mut failure) = (self.queues[index], sys::Failure::default());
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
        if !self.fabric.process.is_inherited() {
            let objects = self.endpoints.map(<*mut _>::cast::<sys::Fid>).into_iter();
            for object in
                objects.chain(self.queues.map(<*mut _>::cast)).chain([self.addresses.cast()])
            {
                // SAFETY: they are ours, and each goes before those that it is bound to.
                let _ = unsafe { sys::close(object) };
            }
        }
    }
}
