//! Private memory, straight from the kernel.
#![allow(unsafe_code, reason = "maps and unmaps memory")]

use std::alloc::Layout;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};

use pindown_core::{DeviceError, OutOfMemory, PageSize, Source, Span};

use crate::system::error::checked;
use crate::system::raw::raw;
use crate::{host, in_parallel};

/// A [`Source`] of anonymous pages, which are not resident until they are touched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Anonymous;

// SAFETY: each piece is a fresh anonymous mapping, which the kernel zeroes.
unsafe impl Source for Anonymous {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let pages = Pages::map(layout.size(), layout.align(), libc::MAP_NORESERVE);
        let pages = pages.or(Err(OutOfMemory { bytes: layout.size() }))?;
        // A huge page would make 2 MiB resident for each touch. Kernels without them refuse this.
        let _ = pages.advise(libc::MADV_NOHUGEPAGE);
        Ok(std::mem::ManuallyDrop::new(pages).start)
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        drop(Pages { start: piece, len: layout.size() });
    }
}

/// A mapping that is unmapped on drop.
#[derive(Debug)]
pub struct Pages {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its mapping, and hands out only a raw pointer to it.
unsafe impl Send for Pages {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pages {}

impl Pages {
    /// At least `len` zeroed bytes in ordinary pages, from [`Anonymous`].
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        let layout = Layout::from_size_align(len, 1).or(Err(OutOfMemory { bytes: len }))?;
        Ok(Self { start: Anonymous.acquire(layout)?, len })
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// All of it.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// Addresses with no memory, aligned to `align`, a power of two.
    ///
    /// The program's `mlockall(MCL_FUTURE)` does not lock them, or count them against its limit.
    pub fn reserve(len: usize, align: usize) -> io::Result<Self> {
        Self::aligned(len, align.max(1), host::page_size(), |total| {
            let reserve = |len| {
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
                // SAFETY: a new mapping, at an address of the kernel's choice.
                let pages = unsafe { Self::raw(ptr::null_mut(), len, libc::PROT_NONE, flags, -1) }?;
                // SAFETY: it changes no contents. A sanitizer's `munlock` would only print a warning.
                let _ = unsafe { raw(libc::SYS_munlock, [pages.span().start(), len]) };
                io::Result::Ok(pages)
            };
            reserve(total).or_else(|error| match error.raw_os_error() {
                // That is the limit on locking, which a mapping that has been unlocked may grow past.
                Some(libc::EAGAIN) => reserve(host::page_size().bytes())?.grown(total),
                _ => Err(error),
            })
        })
    }

    fn grown(mut self, len: usize) -> io::Result<Self> {
        // SAFETY: the mapping is ours, and nothing points into it.
        let start = unsafe {
            libc::mremap(self.start.as_ptr().cast(), self.len, len, libc::MREMAP_MAYMOVE)
        };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        (self.start, self.len) = (start.ok_or_else(io::Error::last_os_error)?, len);
        Ok(self)
    }

    /// Reserves the addresses of `span`, which is whole pages. It fails if anything is mapped
    /// there.
    pub fn reserve_at(span: Span) -> io::Result<Self> {
        Self::map_at(span, libc::PROT_NONE, libc::MAP_NORESERVE)
    }

    pub(crate) fn map_at(span: Span, protection: i32, flags: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: nothing is replaced. Kernels that lack the flag take the address as a wish.
        let pages = unsafe { Self::raw(pointer_to(span), span.len(), protection, flags, -1) }?;
        if pages.span() == span {
            Ok(pages)
        } else {
            Err(io::Error::from_raw_os_error(libc::EEXIST))
        }
    }

    /// # Safety
    /// As for `mmap`.
    unsafe fn raw(
        address: *mut c_void,
        len: usize,
        protection: i32,
        flags: i32,
        file: i32,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let start = unsafe { libc::mmap(address, len, protection, flags, file, 0) };
        let start = NonNull::new(start.cast::<u8>()).filter(|_| start != libc::MAP_FAILED);
        Ok(Self { start: start.ok_or_else(io::Error::last_os_error)?, len })
    }

    /// A mapping of no use but to keep `file`'s description open, in this process and no child.
    pub(crate) fn keeping_open(file: &File, page: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let pages =
            unsafe { Self::raw(ptr::null_mut(), page, libc::PROT_NONE, flags, file.as_raw_fd()) }?;
        pages.advise(libc::MADV_DONTFORK).map(|()| pages)
    }

    /// Puts a shared mapping of `file` in the place of a reservation.
    pub(crate) fn replace_with(&self, file: &File) -> io::Result<()> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces only this mapping, which stays the owner of the addresses.
        unsafe {
            Self::raw(self.start.as_ptr().cast(), self.len, protection, flags, file.as_raw_fd())
        }
        .map(std::mem::forget)
    }

    /// Turns the first `len` bytes of a reservation, which are whole pages, into zeroed memory.
    pub fn into_writable(self, len: usize) -> io::Result<Self> {
        let is_whole = len != 0 && len.is_multiple_of(host::page_size().bytes());
        let pages =
            is_whole.then(|| self.shortened(len)).flatten().ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the mapping is ours, and only gains rights.
        checked(unsafe {
            libc::mprotect(pages.start.as_ptr().cast(), len, libc::PROT_READ | libc::PROT_WRITE)
        })?;
        Ok(pages)
    }

    /// Its first `len` bytes, which are whole pages.
    pub(crate) fn shortened(mut self, len: usize) -> Option<Self> {
        let rest = self.len.checked_sub(len)?;
        // SAFETY: it is inside the mapping, or at its end.
        drop(Self { start: unsafe { self.start.add(len) }, len: rest });
        self.len = len;
        Some(self)
    }

    /// Its addresses.
    pub fn span(&self) -> Span {
        Span::new(self.start.as_ptr().expose_provenance(), self.len).unwrap_or(Span::ALL)
    }

    pub(crate) fn map(len: usize, align: usize, flags: i32) -> io::Result<Self> {
        Self::map_in(len, align, host::page_size(), libc::MAP_PRIVATE | flags)
    }

    /// Maps anonymous memory whose pages have the size `page`, as `flags` have to say.
    pub(crate) fn map_in(len: usize, align: usize, page: PageSize, flags: i32) -> io::Result<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        Self::aligned(len, align, page, |total| unsafe {
            Self::raw(ptr::null_mut(), total, protection, flags, -1)
        })
    }

    /// Has `map` make more than is needed if `align` calls for it, and trims both ends.
    fn aligned(
        len: usize,
        align: usize,
        page: PageSize,
        map: impl FnOnce(usize) -> io::Result<Self>,
    ) -> io::Result<Self> {
        if len == 0 || !align.is_power_of_two() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let too_large = || io::Error::from_raw_os_error(libc::ENOMEM);
        let len = len.checked_next_multiple_of(page.bytes()).ok_or_else(too_large)?;
        let slack = align.saturating_sub(page.bytes());
        let total = len.checked_add(slack).ok_or_else(too_large)?;
        let base = std::mem::ManuallyDrop::new(map(total)?).start;
        let before = base.addr().get().wrapping_neg() % align;
        // SAFETY: `before` is at most `slack`, so both pointers are in the mapping or at its end.
        let (start, end) = unsafe { (base.add(before), base.add(before + len)) };
        drop([Self { start: base, len: before }, Self { start: end, len: slack - before }]);
        Ok(Self { start, len })
    }

    /// Says whether forked children get `part` of it, which is whole pages.
    pub fn set_inherited(&self, part: Span, is_inherited: bool) {
        let advice = if is_inherited { libc::MADV_DOFORK } else { libc::MADV_DONTFORK };
        // SAFETY: the mapping is ours, and keeps its contents. If it cannot be split, it stays as it was.
        part.intersection(self.span())
            .map(|it| unsafe { libc::madvise(pointer_to(it), it.len(), advice) });
    }

    /// Calls `madvise`, with `advice` that keeps the contents.
    pub(crate) fn advise(&self, advice: i32) -> io::Result<()> {
        // SAFETY: the mapping is ours.
        checked(unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, advice) }).map(drop)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len != 0 {
            // SAFETY: the mapping is ours, and is not used again.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// The start of `span`, for a system call.
pub(crate) fn pointer_to(span: Span) -> *mut c_void {
    ptr::with_exposed_provenance_mut(span.start())
}

/// Has the kernel provide every page of `span`, whose size is `page`, for writing. So a shortage is
/// an error now, and not `SIGBUS` later. The contents stay as they are.
pub(crate) fn fault_in(span: Span, page: PageSize) -> io::Result<()> {
    // SAFETY: it changes no contents.
    match checked(unsafe { libc::madvise(pointer_to(span), span.len(), libc::MADV_POPULATE_WRITE) })
    {
        // Before Linux 5.14, naming a word as a shared futex does it for one page. That refuses a device's registers.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
            (span.start()..span.end()).step_by(page.bytes()).try_for_each(|word| {
                // SAFETY: as above, and whoever waits on a futex expects to be woken for nothing.
                unsafe { raw(libc::SYS_futex, [word, libc::FUTEX_WAKE as usize, 0]) }.map(drop)
            })
        }
        result => result.map(drop),
    }
}

/// Has the kernel provide the pages of `span`, whose size is `page`, on as many threads as pay. It tells
/// `progress` of each stretch. More than the host has is left alone, for whoever does not pin it.
pub fn touch(
    span: Span,
    page: PageSize,
    writes: bool,
    progress: impl Fn(usize) + Sync,
) -> io::Result<()> {
    let stretch = page.bytes().max(32 << 20);
    let count = if span.len() > host::physical_bytes() { 0 } else { span.len().div_ceil(stretch) };
    let threads = if count < 4 { 1 } else { host::processors().min(32) };
    in_parallel(threads, count, |index| {
        let part =
            Span::new(span.start() + index * stretch, stretch).and_then(|it| it.intersection(span));
        let Some(part) = part else { return Ok(()) };
        let read = || {
            // SAFETY: it changes no contents.
            checked(unsafe {
                libc::madvise(pointer_to(part), part.len(), libc::MADV_POPULATE_READ)
            })
        };
        if writes { fault_in(part, page) } else { read().map(drop) }.map(|()| progress(part.len()))
    })
}

/// Fails if `pages` has a hole.
pub(crate) fn require_mapped(pages: Span) -> Result<(), DeviceError> {
    // SAFETY: on Linux, `MS_ASYNC` does nothing but check the range.
    match unsafe { raw(libc::SYS_msync, [pages.start(), pages.len(), libc::MS_ASYNC as usize]) } {
        Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => Err(DeviceError::BadAddress),
        _ => Ok(()),
    }
}
