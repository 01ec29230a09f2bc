//! Reserved addresses, parts of which get memory of a chosen kind.
#![allow(unsafe_code, reason = "maps memory at fixed addresses")]

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Mutex;

use linux_raw_sys::general::MADV_COLLAPSE;
use pindown_core::unstable::gaps;
use pindown_core::{PageSize, Span};
use procfs_core::process::MemoryMaps;

use crate::system::error::checked;
use crate::system::lock::locked;
use crate::system::memory::pointer_to;
use crate::{Pages, host};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// A kind of page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageKind {
    /// The system's own size.
    Ordinary,
    /// Transparent huge pages of this size.
    Transparent(PageSize),
    /// Huge pages of this size, from those that the administrator reserved.
    Hugetlb(PageSize),
}

impl PageKind {
    /// The size of one page.
    pub fn size(self) -> PageSize {
        match self {
            Self::Ordinary => host::page_size(),
            Self::Transparent(size) | Self::Hugetlb(size) => size,
        }
    }
}

impl std::fmt::Display for PageKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ordinary => f.write_str("ordinary pages"),
            Self::Transparent(size) => write!(f, "transparent pages of {} KiB", size.bytes() >> 10),
            Self::Hugetlb(size) => write!(f, "hugetlb pages of {} KiB", size.bytes() >> 10),
        }
    }
}

/// A range of addresses that costs no memory until parts of it are filled.
#[derive(Debug)]
pub struct Window {
    reserved: ManuallyDrop<Pages>,
    /// Parts that something else may have moved into, which are never touched again.
    lost: Mutex<Vec<Span>>,
}

impl Window {
    /// Reserves `len` bytes.
    pub fn reserve(len: usize) -> io::Result<Self> {
        let reserved = ManuallyDrop::new(Pages::reserve(len, 1)?);
        Ok(Self { reserved, lost: Mutex::default() })
    }

    /// Its addresses.
    pub fn span(&self) -> Span {
        self.reserved.span()
    }

    /// Puts zeroed pages of `kind` at `part` and faults them in, so that a shortage is an error now
    /// and not a signal later. It prefers NUMA node `node`, and returns whether every page is there.
    ///
    /// # Safety
    /// `part` is inside the window, is whole pages of `kind`, and nothing uses it.
    pub unsafe fn fill(&self, part: Span, kind: PageKind, node: Option<u32>) -> io::Result<bool> {
        if self.is_lost(part) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        // SAFETY: the caller's promise.
        unsafe { self.try_fill(part, kind, node).inspect_err(|_| self.clear(part)) }
    }

    /// # Safety
    /// As for `fill`.
    unsafe fn try_fill(&self, part: Span, kind: PageKind, node: Option<u32>) -> io::Result<bool> {
        let (start, len) = (pointer_to(part), part.len());
        // SAFETY: the caller's promise.
        unsafe {
            if let PageKind::Hugetlb(size) = kind {
                self.put_huge_pages(part, size)?;
            } else {
                checked(libc::mprotect(start, len, READ_WRITE))?;
                let is_huge = matches!(kind, PageKind::Transparent(_));
                libc::madvise(
                    start,
                    len,
                    if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE },
                );
            }
            node.inspect(|&node| prefer_node(part, node));
            match checked(libc::madvise(start, len, libc::MADV_POPULATE_WRITE)) {
                // Before Linux 5.14, locking is the way to fault pages in and hear of a failure.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    checked(libc::mlock(start, len))?;
                    libc::munlock(start, len);
                }
                result => drop(result?),
            }
            if let PageKind::Transparent(_) = kind {
                // It succeeds only if all of the range ends up in huge pages. Linux 6.1 added it.
                checked(libc::madvise(start, len, MADV_COLLAPSE as i32)).or_else(|error| {
                    if is_all_huge(part) == Some(true) { Ok(0) } else { Err(error) }
                })?;
            }
            Ok(node.is_some_and(|node| {
                is_on_node(part, kind.size(), node).unwrap_or(node == 0 && has_one_node())
            }))
        }
    }

    /// Makes `part` shared memory before it is filled with ordinary pages, which the kernel then
    /// never copies from under a key. It has to be hidden from children.
    ///
    /// # Safety
    /// As for `fill`.
    pub unsafe fn share(&self, part: Span) -> io::Result<()> {
        if self.is_lost(part) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        // SAFETY: the caller's promise.
        unsafe { self.replace(part, libc::MAP_SHARED) }
    }

    /// Keeps `part` out of forked children, which then must not drop or clear the window.
    pub fn hide_from_children(&self, part: Span) -> io::Result<()> {
        if !self.span().covers(part) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // SAFETY: it changes nothing in this process.
        checked(unsafe { libc::madvise(pointer_to(part), part.len(), libc::MADV_DONTFORK) })
            .map(drop)
    }

    /// Gives the memory at `part` back, and keeps the addresses.
    ///
    /// # Safety
    /// `part` is inside the window, and nothing uses it.
    pub unsafe fn clear(&self, part: Span) {
        if self.is_lost(part) {
            return;
        }
        // SAFETY: the caller's promise.
        let _ = unsafe { self.replace(part, libc::MAP_PRIVATE) };
    }

    /// Puts a fresh reservation of `sort` at `part`, which is lost if that fails.
    ///
    /// # Safety
    /// As for `clear`.
    unsafe fn replace(&self, part: Span, sort: i32) -> io::Result<()> {
        let flags = sort | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: the caller's promise.
        let start =
            unsafe { libc::mmap(pointer_to(part), part.len(), libc::PROT_NONE, flags, -1, 0) };
        checked(start as isize).map(drop).inspect_err(|_| locked(&self.lost).push(part))
    }

    /// Whether a failure has taken these addresses from the window. They cannot be filled again.
    pub fn is_lost(&self, part: Span) -> bool {
        locked(&self.lost).iter().any(|lost| lost.overlaps(part))
    }

    /// Puts hugetlb pages at `part`.
    ///
    /// It unmaps first, since after a failed `MAP_FIXED` nobody can tell whose the addresses are.
    ///
    /// # Safety
    /// As for `fill`.
    unsafe fn put_huge_pages(&self, part: Span, size: PageSize) -> io::Result<()> {
        let huge = libc::MAP_HUGETLB | (size.bytes().ilog2() as i32) << libc::MAP_HUGE_SHIFT;
        // A trial elsewhere, where failing does no harm.
        drop(Pages::map(part.len(), 1, huge)?);
        // SAFETY: the caller's promise.
        checked(unsafe { libc::munmap(pointer_to(part), part.len()) })?;
        Pages::map_at(part, READ_WRITE, huge).map(std::mem::forget).inspect_err(|_| {
            if Pages::reserve_at(part).map(std::mem::forget).is_err() {
                locked(&self.lost).push(part);
            }
        })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let mut lost = locked(&self.lost);
        lost.sort_by_key(|part| part.start());
        for part in gaps(self.span(), lost.iter().copied()) {
            // SAFETY: the addresses are the window's, and are not used again.
            unsafe { libc::munmap(pointer_to(part), part.len()) };
        }
    }
}

/// Whether all of the mapping that holds `part` is in transparent huge pages.
fn is_all_huge(part: Span) -> Option<bool> {
    let mappings: MemoryMaps = host::read_proc("self/smaps")?;
    let fields = &mappings.iter().find(|it| it.address.1 > part.start() as u64)?.extension.map;
    Some(fields.get("Size")? == fields.get("AnonHugePages")?)
}

/// Prefers `node` for `part`. Under a binding, a full node would wake the out-of-memory killer.
fn prefer_node(part: Span, node: u32) {
    const MPOL_PREFERRED: libc::c_ulong = 1;
    const WORD: u32 = libc::c_ulong::BITS;
    let mut mask: [libc::c_ulong; 32] = [0; _];
    let Some(word) = mask.get_mut((node / WORD) as usize) else { return };
    *word = 1 << (node % WORD);
    let bits = mask.len() * WORD as usize;
    // SAFETY: the kernel reads no more than `bits` of the mask, and moves no page.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            part.start(),
            part.len(),
            MPOL_PREFERRED,
            mask.as_ptr(),
            bits,
            0_usize,
        )
    };
}

fn has_one_node() -> bool {
    std::fs::read_to_string("/sys/devices/system/node/online")
        .ok()
        .is_none_or(|nodes| nodes.trim() == "0")
}

/// `None` if the kernel does not say.
fn is_on_node(part: Span, page: PageSize, node: u32) -> Option<bool> {
    let pages: Vec<usize> = (part.start()..part.end()).step_by(page.bytes()).collect();
    let mut nodes = vec![-1_i32; pages.len()];
    // SAFETY: with no target nodes it only fills `nodes`, which has an entry for each page.
    let result = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0_usize,
            pages.len(),
            pages.as_ptr(),
            0_usize,
            nodes.as_mut_ptr(),
            0_usize,
        )
    };
    (result == 0).then(|| nodes.iter().all(|&found| u32::try_from(found) == Ok(node)))
}
