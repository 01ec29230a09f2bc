//! An endpoint in a domain that pindown opened.

use std::io;
use std::ptr::null_mut;

use super::sys::{self, returned};

/// An enabled endpoint, with its completion queue and its peers. Any of them is null while it is being made.
#[derive(Debug)]
pub(crate) struct OwnEndpoint {
    pub(crate) endpoint: *mut sys::Endpoint,
    pub(crate) queue: *mut sys::Object<sys::QueueTable>,
    addresses: *mut sys::Object<sys::AddressVectorTable>,
}

impl OwnEndpoint {
    /// # Safety
    /// `domain` was opened with `info`, and outlives the result.
    pub(crate) unsafe fn new(domain: *mut sys::Domain, info: *mut sys::Info) -> io::Result<Self> {
        let mut this = Self { endpoint: null_mut(), queue: null_mut(), addresses: null_mut() };
        let mut wanted =
            sys::QueueAttributes { format: sys::CQ_FORMAT_CONTEXT, ..Default::default() };
        // SAFETY: each call gets live objects, and room for what it makes.
        unsafe {
            let (table, domain) = (&*(*domain).table, domain.cast());
            returned((table.av_open)(domain, &mut [0; _], &mut this.addresses, null_mut()))?;
            returned((table.cq_open)(domain, &mut wanted, &mut this.queue, null_mut()))?;
            returned((table.endpoint)(domain, info, &mut this.endpoint, null_mut()))?;
            let others = [(this.addresses.cast(), 0), (this.queue.cast(), sys::SEND | sys::RECV)];
            sys::enable(this.endpoint.cast(), &others)?;
        }
        Ok(this)
    }

    /// The number by which it reaches `peer` from now on.
    pub(crate) fn meet(&self, peer: &Self) -> io::Result<u64> {
        let (mut name, mut len, mut number) = ([0_u64; 32], 256, 0);
        // SAFETY: the objects are live, and each call has room for its answer.
        let inserted = unsafe {
            let get_name = (*(*peer.endpoint).connections).get_name;
            returned(get_name(peer.endpoint.cast(), name.as_mut_ptr().cast(), &mut len))?;
            let insert = (*(*self.addresses).table).insert;
            returned(insert(
                self.addresses.cast(),
                name.as_ptr().cast(),
                1,
                &mut number,
                0,
                null_mut(),
            ))?
        };
        if inserted == 1 { Ok(number) } else { Err(io::ErrorKind::AddrNotAvailable.into()) }
    }
}

impl Drop for OwnEndpoint {
    fn drop(&mut self) {
        for object in [self.endpoint.cast::<sys::Fid>(), self.queue.cast(), self.addresses.cast()] {
            // SAFETY: they are ours, and each goes before those that it is bound to.
            let _ = unsafe { sys::close(object) };
        }
    }
}
