//! Memory in pages of a chosen kind, on a chosen NUMA node.
#![allow(unsafe_code, reason = "places pages")]

use std::io;

use linux_raw_sys::general::MADV_COLLAPSE;
use pindown_core::{PageSize, Span};
use procfs_core::process::MemoryMaps;

use crate::{Pages, host, touch};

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

/// Where a [`Pages::faulted_in`] lies, and who shares it.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// A power of two.
    pub align: usize,
    /// The kind of page.
    pub pages: PageKind,
    /// The NUMA node to prefer.
    pub node: Option<u32>,
    /// Whether ordinary pages are shared memory, which the kernel never copies from under a key.
    pub is_shared: bool,
    /// Whether forked children lack the memory. They then must not drop it.
    pub is_hidden: bool,
}

impl Pages {
    /// Maps `len` zeroed bytes, which are whole pages, and faults them in. So a shortage is an error
    /// now and not a signal later. It also returns whether every page is on the node.
    pub fn faulted_in(len: usize, placement: Placement) -> io::Result<(Self, bool)> {
        let Placement { align, pages: kind, node, is_shared, is_hidden } = placement;
        let pages = match kind {
            PageKind::Hugetlb(size) => {
                let huge = (size.bytes().ilog2() as i32) << libc::MAP_HUGE_SHIFT;
                Self::map_in(len, align, size, libc::MAP_PRIVATE | libc::MAP_HUGETLB | huge)?
            }
            _ if is_shared => Self::map_in(len, align, host::page_size(), libc::MAP_SHARED)?,
            _ => Self::reserve(len, align)?.into_writable(len)?,
        };
        let (span, is_transparent) = (pages.span(), matches!(kind, PageKind::Transparent(_)));
        // Kernels without transparent huge pages refuse both.
        let _ =
            pages.advise(if is_transparent { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE });
        node.inspect(|&node| prefer_node(span, node));
        touch(span, if is_transparent { host::page_size() } else { kind.size() }, true, drop)?;
        if is_transparent {
            // It succeeds only if all of the range ends up in huge pages. Linux 6.1 added it.
            pages.advise(MADV_COLLAPSE as i32).or_else(|error| {
                if is_all_huge(span) == Some(true) { Ok(()) } else { Err(error) }
            })?;
        }
        if is_hidden {
            pages.advise(libc::MADV_DONTFORK)?;
        }
        let is_there =
            |node| is_on_node(span, kind.size(), node).unwrap_or(node == 0 && has_one_node());
        Ok((pages, node.is_some_and(is_there)))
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
    const BATCH: usize = 64;
    let mut starts = (part.start()..part.end()).step_by(page.bytes()).peekable();
    while let Some(&first) = starts.peek() {
        let pages: [usize; BATCH] = std::array::from_fn(|_| starts.next().unwrap_or(first));
        let (mut nodes, none) = ([-1_i32; BATCH], 0_usize);
        // SAFETY: with no target nodes it only fills `nodes`, which has an entry for each page.
        let result = unsafe {
            libc::syscall(libc::SYS_move_pages, none, BATCH, &pages, none, &mut nodes, none)
        };
        (result == 0).then_some(())?;
        if nodes.iter().any(|&found| u32::try_from(found) != Ok(node)) {
            return Some(false);
        }
    }
    Some(true)
}
