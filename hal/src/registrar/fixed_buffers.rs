//! The fixed buffers of an io_uring, as a registrar.
#![allow(unsafe_code, reason = "makes the io_uring_register system call")]

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, OnceLock};
use std::{fmt, io, mem, ptr};

use io_uring::{IoUring, Parameters};
use linux_raw_sys::io_uring::{self as kernel, io_uring_register_op as Operation};
use pindown_core::{Access, DeviceError, DeviceLimits, Registrar, Span};

use super::slots::Slots;
use crate::monitor::mappings::OWN_RINGS;
use crate::system::descriptor::KeptFile;
use crate::system::error::{checked, device_error};
use crate::system::lock::locked;
use crate::system::memory::{pointer_to, require_mapped};
use crate::{Error, Keys, Process, host};

/// The most that the kernel allows.
const SLOTS: u32 = 1 << 14;

struct Ring(KeptFile);

/// A ring that pindown made, and its queues, which are mapped only once a loopback needs them.
struct Own {
    parameters: Parameters,
    queues: OnceLock<Mutex<IoUring>>,
}

/// Pins pages as the fixed buffers of an io_uring. The key is the buffer's index.
///
/// It needs Linux 5.19. The kernel always pins for writing, so read-only memory is refused.
pub struct FixedBuffers {
    ring: Ring,
    own: Option<Box<Own>>,
    slots: Mutex<Slots>,
    max_region_bytes: usize,
    process: &'static Process,
}

impl FixedBuffers {
    /// Makes a ring of its own, which pins for real but which the program cannot submit to.
    pub fn open() -> Result<Self, Error> {
        // Its queues stay unmapped, so that the survey does not take it for a ring of the program's.
        // SAFETY: zeros ask for the defaults, and the call fills in the rest. The descriptor is new.
        let made = unsafe {
            let mut parameters: Parameters = mem::zeroed();
            checked(libc::syscall(libc::SYS_io_uring_setup, 4, &raw mut parameters))
                .map(|number| (OwnedFd::from_raw_fd(number as RawFd), parameters))
        };
        let (ring, parameters) = made.map_err(|cause| {
            let remedy = "allow it in the container's profile and in kernel.io_uring_disabled, \
                          and check the memlock limit (ulimit -l)";
            Error::system("set up an io_uring", cause, remedy)
        })?;
        Self::with_table(ring.as_fd(), Some(Own { parameters, queues: OnceLock::new() }.into()))
    }

    /// Manages the buffers of the program's own `ring`, which has none yet, until it is dropped.
    /// With `IORING_SETUP_SINGLE_ISSUER`, only the ring's thread can pin and release.
    pub fn adopt(ring: BorrowedFd<'_>) -> Result<Self, Error> {
        Self::with_table(ring, None)
    }

    fn with_table(ring: BorrowedFd<'_>, own: Option<Box<Own>>) -> Result<Self, Error> {
        let ring = Ring(ring.try_clone_to_owned().and_then(KeptFile::new).map_err(not_duplicated)?);
        let process = Process::current()?;
        let flags = kernel::IORING_RSRC_REGISTER_SPARSE;
        let table = kernel::io_uring_rsrc_register { nr: SLOTS, flags, resv2: 0, data: 0, tags: 0 };
        // SAFETY: this is the argument that the operation takes, and it holds no pointer.
        unsafe { ring.register(Operation::IORING_REGISTER_BUFFERS2, Some(&table)) }.map_err(
            |cause| {
                let remedy = "it needs Linux 5.19, and a ring that has no buffers yet";
                Error::system("give the io_uring a table of buffers", cause, remedy)
            },
        )?;
        let max_region_bytes = ring.largest_buffer();
        Ok(Self { ring, own, slots: Mutex::new(Slots::new(SLOTS)), max_region_bytes, process })
    }

    /// The ring to submit to, if pindown made it.
    pub(crate) fn own_ring(&self) -> Result<Option<&Mutex<IoUring>>, Error> {
        let Some(own) = &self.own else { return Ok(None) };
        if own.queues.get().is_none() {
            locked(&OWN_RINGS).extend(self.ring.0.identity().inode().map(|(_, inode)| inode));
            let copy =
                self.ring.0.get().and_then(|file| file.try_clone()).map_err(not_duplicated)?;
            // SAFETY: the descriptor is new, and those are its ring's parameters. Only the mapping
            // that is stored is ever used.
            let queues = unsafe { IoUring::from_fd(copy.into_raw_fd(), own.parameters.clone()) };
            let _ = own.queues.set(queues.map_err(not_duplicated)?.into());
        }
        Ok(own.queues.get())
    }
}

fn not_duplicated(cause: io::Error) -> Error {
    Error::system("duplicate the io_uring's descriptor", cause, "raise ulimit -n")
}

impl Ring {
    /// # Safety
    /// `argument` is what `operation` takes, and its pointers are valid.
    unsafe fn register<T>(&self, operation: Operation, argument: Option<&T>) -> io::Result<()> {
        let descriptor = self.0.identity().checked()?;
        let (pointer, size) =
            argument.map_or((ptr::null(), 0), |it| (ptr::from_ref(it), size_of::<T>()));
        // SAFETY: the caller's promise.
        checked(unsafe {
            libc::syscall(libc::SYS_io_uring_register, descriptor, operation as u32, pointer, size)
        })
        .map(drop)
    }

    fn set(&self, slot: u32, start: *mut libc::c_void, len: usize) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: start, iov_len: len };
        let data = (&raw const buffer).expose_provenance() as u64;
        let update =
            kernel::io_uring_rsrc_update2 { offset: slot, resv: 0, data, tags: 0, nr: 1, resv2: 0 };
        // SAFETY: the update names one `iovec`, which is alive. Pinning does not touch the pages.
        unsafe { self.register(Operation::IORING_REGISTER_BUFFERS_UPDATE, Some(&update)) }
    }

    /// The kernel checks a buffer's size before it checks whether the buffer wraps, so the error
    /// for one that wraps tells if the size is allowed.
    fn largest_buffer(&self) -> usize {
        let last_page = ptr::without_provenance_mut(host::page_size().bytes().wrapping_neg());
        let is_allowed = |&len: &usize| {
            self.set(0, last_page, len)
                .is_err_and(|error| error.raw_os_error() == Some(libc::EOVERFLOW))
        };
        (31..usize::BITS).map(|shift| 1 << shift).take_while(is_allowed).last().unwrap_or(1 << 30)
    }
}

impl Registrar for FixedBuffers {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        self.process.require_own_device()?;
        let slot = locked(&self.slots).take()?;
        self.ring.set(slot, pointer_to(pages), pages.len()).map_err(|cause| {
            locked(&self.slots).give_back(slot);
            match cause.raw_os_error() {
                // Older kernels say so of file-backed pages.
                Some(libc::EOPNOTSUPP) => DeviceError::BadAddress,
                _ => device_error(cause),
            }
        })?;
        Ok(Keys::numbered(slot.into()))
    }

    unsafe fn deregister(&self, keys: Keys, _: Span) -> Result<(), DeviceError> {
        self.process.require_own_device()?;
        let slot = keys.lkey as u32;
        self.ring.set(slot, ptr::null_mut(), 0).map_err(device_error)?;
        locked(&self.slots).give_back(slot);
        Ok(())
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        require_mapped(pages)
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(SLOTS as usize, self.max_region_bytes)
    }

    /// The program's ring may have a single issuer.
    fn is_thread_bound(&self) -> bool {
        self.own.is_none()
    }
}

impl Drop for FixedBuffers {
    fn drop(&mut self) {
        // A forked child shares the ring with its parent.
        if self.own.is_none() && !self.process.is_inherited() {
            // SAFETY: the operation takes no argument. If it fails, the table goes with the ring.
            let _ = unsafe { self.ring.register::<()>(Operation::IORING_UNREGISTER_BUFFERS, None) };
        }
    }
}

impl fmt::Debug for FixedBuffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FixedBuffers").finish_non_exhaustive()
    }
}
