//! Moves data through a device's keys, to prove that they work.
#![allow(unsafe_code, reason = "has the device read and write memory")]

use std::io::{PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::{fmt, io};

use io_uring::{IoUring, opcode, squeue, types};
use linux_raw_sys::io_uring::IORING_ENTER_GETEVENTS;
use pindown_core::Span;

use super::fabric_pair::FabricPair;
use crate::system::error::checked;
use crate::system::lock::locked;
use crate::system::raw::raw;
use crate::{Device, Endpoint, Error, Keys, error};

/// Lengths are 32 bits on the wire, and ports allow less than that.
const LARGEST_PIECE: usize = 4 << 20;

enum Path<'d> {
    #[cfg(feature = "verbs")]
    /// The sender and the receiver, unless a failure has ended them.
    Rdma(&'d crate::Verbs, Option<Box<[crate::QueuePair<'d>; 2]>>),
    /// The pipe too is gone after a failure, since what is left in it would spoil the next copy.
    Ring(&'d Mutex<IoUring>, Option<Pipe>),
    Fabric(&'d crate::Fabric, Option<FabricPair<'d>>),
    Processor,
}

/// Copies within this process by way of the device, for self-checks and measurements.
///
/// Verbs and libfabric do an RDMA write between two endpoints. io_uring does a fixed write to a
/// pipe and a fixed read back. With mlock, the processor copies.
pub struct Loopback<'d> {
    path: Path<'d>,
}

impl<'d> Loopback<'d> {
    /// Connects `device` to itself. It has to be one that pindown opened.
    pub fn new(device: &'d Device) -> Result<Self, Error> {
        let foreign = || error!(Unavailable, "a loopback needs a device that pindown opened");
        let path = match device {
            #[cfg(feature = "verbs")]
            Device::Verbs(verbs) => Path::Rdma(verbs, Some(connected(verbs)?)),
            Device::IoUring(buffers) => Path::Ring(
                buffers.own_ring()?.ok_or_else(foreign)?,
                Some(
                    Pipe::new()
                        .map_err(|cause| Error::system("make a pipe", cause, "raise ulimit -n"))?,
                ),
            ),
            Device::Fabric(fabric) => Path::Fabric(fabric, Some(FabricPair::new(fabric)?)),
            Device::Mlock(_) => Path::Processor,
            Device::Custom(_) => return Err(foreign()),
        };
        Ok(Self { path })
    }

    /// The far end of a copy to `address`, which lies in the `region` of `keys`.
    pub fn target(&self, address: *mut u8, keys: Keys, region: Span) -> Endpoint {
        let Path::Fabric(fabric, _) = self.path else { return Endpoint { address, keys } };
        let remote = fabric.link().remote_address(address.expose_provenance(), region);
        Endpoint { address: std::ptr::without_provenance_mut(remote as usize), keys }
    }

    /// Copies `len` bytes and waits for them. `to` needs the right to a remote write.
    ///
    /// # Safety
    /// Both ranges are mapped and do not overlap, and nothing else uses `to` or writes `from`
    /// during the call. The same holds for the pages that the keys pinned, if those are others.
    pub unsafe fn copy(&mut self, from: Endpoint, to: Endpoint, len: usize) -> io::Result<()> {
        let piece = match &mut self.path {
            Path::Ring(_, kept) => {
                let pipe = kept.take().map_or_else(Pipe::new, Ok)?;
                kept.insert(pipe).capacity
            }
            _ => LARGEST_PIECE,
        };
        for offset in (0..len).step_by(piece) {
            let [from, to] =
                [from, to].map(|end| Endpoint { address: end.address.wrapping_add(offset), ..end });
            let len = piece.min(len - offset) as u32;
            match &mut self.path {
                #[cfg(feature = "verbs")]
                Path::Rdma(verbs, kept) => {
                    let mut pairs = kept
                        .take()
                        .map_or_else(|| connected(verbs), Ok)
                        .map_err(io::Error::other)?;
                    // SAFETY: the caller's promise.
                    unsafe { pairs[0].write(from, to, len)? };
                    *kept = Some(pairs);
                }
                Path::Fabric(fabric, kept) => {
                    let pair = kept.take().map_or_else(|| FabricPair::new(fabric), Ok);
                    let mut pair = pair.map_err(io::Error::other)?;
                    // SAFETY: the caller's promise. After a failure the pair goes, and the work with it.
                    unsafe { pair.write(from, to, len)? };
                    *kept = Some(pair);
                }
                Path::Ring(ring, kept) => {
                    let pipe = kept.take().ok_or(io::ErrorKind::BrokenPipe)?;
                    // SAFETY: the caller's promise.
                    unsafe { pipe.pass(&mut locked(ring), from, to, len)? };
                    *kept = Some(pipe);
                }
                // SAFETY: the caller's promise.
                Path::Processor => unsafe {
                    to.address.copy_from_nonoverlapping(from.address, len as usize)
                },
            }
        }
        Ok(())
    }
}

#[cfg(feature = "verbs")]
fn connected(verbs: &crate::Verbs) -> Result<Box<[crate::QueuePair<'_>; 2]>, Error> {
    let [mut sender, mut receiver] = [crate::QueuePair::new(verbs)?, crate::QueuePair::new(verbs)?];
    // SAFETY: each is the other's peer, and only `copy` posts to them.
    let outcome = unsafe {
        sender.connect(receiver.address()).and_then(|()| receiver.connect(sender.address()))
    };
    outcome.map_err(|cause| {
        Error::system("connect two queue pairs", cause, "check the port with ibv_devinfo")
    })?;
    Ok(Box::new([sender, receiver]))
}

/// Unlike a file in memory, a pipe is served without a trip to a kernel worker.
struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    capacity: usize,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        // SAFETY: the descriptor is open. If it may not grow, its size serves as it is.
        let capacity = checked(unsafe {
            libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, 1 << 20);
            libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ)
        })?;
        Ok(Self { reader, writer, capacity: capacity as usize })
    }

    /// # Safety
    /// As for [`Loopback::copy`].
    unsafe fn pass(
        &self,
        ring: &mut IoUring,
        from: Endpoint,
        to: Endpoint,
        len: u32,
    ) -> io::Result<()> {
        let [input, output] = [self.writer.as_raw_fd(), self.reader.as_raw_fd()].map(types::Fd);
        let write = opcode::WriteFixed::new(input, from.address, len, from.keys.lkey as u16);
        let read = opcode::ReadFixed::new(output, to.address, len, to.keys.lkey as u16);
        // SAFETY: the caller's promise.
        unsafe {
            complete(ring, &write.build(), len).and_then(|()| complete(ring, &read.build(), len))
        }
    }
}

/// # Safety
/// The kernel may use the operation's buffer until this returns.
unsafe fn complete(ring: &mut IoUring, operation: &squeue::Entry, len: u32) -> io::Result<()> {
    // An operation that a failure left behind must never be submitted.
    if !ring.submission().is_empty() {
        return Err(io::Error::other("the io_uring has failed before; open the device again"));
    }
    // SAFETY: the caller's promise.
    unsafe { ring.submission().push(operation) }.map_err(io::Error::other)?;
    loop {
        let waiting = ring.submission().len();
        let arguments = [ring.as_raw_fd() as usize, waiting, 1, IORING_ENTER_GETEVENTS as usize];
        // SAFETY: the caller's promise. The hooks would take the call for one that may discard pages.
        match unsafe { raw(libc::SYS_io_uring_enter, arguments) } {
            // Once the kernel has the operation, there is no way out but its completion.
            Err(error)
                if error.kind() != io::ErrorKind::Interrupted && !ring.submission().is_empty() =>
            {
                return Err(error);
            }
            _ => {}
        }
        match ring.completion().next().map(|completion| completion.result()) {
            None => {}
            Some(code @ ..0) => return Err(io::Error::from_raw_os_error(-code)),
            Some(moved) if moved as u32 == len => return Ok(()),
            Some(moved) => {
                return Err(io::Error::other(format!("only {moved} of {len} bytes moved")));
            }
        }
    }
}

impl fmt::Debug for Loopback<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loopback").finish_non_exhaustive()
    }
}
