//! Moves data through a device's keys, to prove that they work.
#![allow(unsafe_code, reason = "has the device read and write memory")]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Mutex;
use std::{fmt, io};

use io_uring::{IoUring, opcode, squeue, types};

use crate::error::checked;
use crate::lock::locked;
use crate::{Device, Keys, SetupError};

/// Lengths are 32 bits on the wire, and io_uring stages the data in a file.
const PIECE: usize = 4 << 20;

/// One end of a copy: an address inside a region, and the region's keys.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    /// Where the bytes are.
    pub address: *mut u8,
    /// The keys of a region that holds them.
    pub keys: Keys,
}

enum Path<'d> {
    #[cfg(feature = "verbs")]
    Rdma(crate::verbs::Connection<'d>),
    Ring(&'d Mutex<IoUring>, File),
    Processor,
}

/// Copies within this process by way of the device, for self-checks and measurements.
///
/// Verbs does an RDMA write between two connected queue pairs. io_uring does a fixed write to a
/// file in memory and a fixed read back. With mlock, the processor copies.
pub struct Loopback<'d> {
    path: Path<'d>,
}

impl<'d> Loopback<'d> {
    /// Connects `device` to itself. It has to be one that pindown opened.
    pub fn new(device: &'d Device) -> Result<Self, SetupError> {
        let foreign = || SetupError::unavailable("a loopback needs a device that pindown opened");
        let path = match device {
            #[cfg(feature = "verbs")]
            Device::Verbs(verbs) => Path::Rdma(crate::verbs::Connection::new(verbs)?),
            Device::IoUring(buffers) => Path::Ring(buffers.own_ring().ok_or_else(foreign)?, staging_file()?),
            Device::Mlock(_) => Path::Processor,
            Device::Custom(_) => return Err(foreign()),
        };
        Ok(Self { path })
    }

    /// Copies `len` bytes and waits for them. `to` needs the right to a remote write.
    ///
    /// # Safety
    /// Both ranges are mapped and do not overlap, and nothing else uses `to` or writes `from`
    /// during the call. The same holds for the pages that the keys pinned, if those are others.
    pub unsafe fn copy(&mut self, from: Endpoint, to: Endpoint, len: usize) -> io::Result<()> {
        for offset in (0..len).step_by(PIECE) {
            let [from, to] = [from, to].map(|end| Endpoint { address: end.address.wrapping_add(offset), ..end });
            let len = PIECE.min(len - offset) as u32;
            match &mut self.path {
                #[cfg(feature = "verbs")]
                // SAFETY: the caller's promise.
                Path::Rdma(connection) => unsafe { connection.write(from, to, len)? },
                Path::Ring(ring, file) => {
                    let file = types::Fd(file.as_raw_fd());
                    let write = opcode::WriteFixed::new(file, from.address, len, from.keys.lkey as u16);
                    let read = opcode::ReadFixed::new(file, to.address, len, to.keys.lkey as u16);
                    for operation in [write.build(), read.build()] {
                        // SAFETY: the caller's promise.
                        unsafe { complete(&mut locked(ring), &operation, len)? };
                    }
                }
                // SAFETY: the caller's promise.
                Path::Processor => unsafe { to.address.copy_from_nonoverlapping(from.address, len as usize) },
            }
        }
        Ok(())
    }
}

fn staging_file() -> Result<File, SetupError> {
    // SAFETY: the name is a C string.
    let descriptor = checked(unsafe { libc::memfd_create(c"pindown".as_ptr(), libc::MFD_CLOEXEC) })
        .map_err(|cause| SetupError::system("make a file in memory", cause, "raise ulimit -n"))?;
    // SAFETY: the descriptor is new, and nobody else's.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

/// # Safety
/// The kernel may use the operation's buffer until this returns.
unsafe fn complete(ring: &mut IoUring, operation: &squeue::Entry, len: u32) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(operation) }.map_err(io::Error::other)?;
    loop {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        match ring.completion().next().map(|completion| completion.result()) {
            None => {}
            Some(code @ ..0) => return Err(io::Error::from_raw_os_error(-code)),
            Some(moved) if moved as u32 == len => return Ok(()),
            Some(moved) => return Err(io::Error::other(format!("only {moved} of {len} bytes moved"))),
        }
    }
}

impl fmt::Debug for Loopback<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loopback").finish_non_exhaustive()
    }
}
