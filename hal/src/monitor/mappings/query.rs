//! Asking the kernel for one mapping, which Linux 6.11 added.
#![allow(unsafe_code, reason = "makes the PROCMAP_QUERY ioctl")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{procmap_query, procmap_query_flags as Flags};
use pindown_core::Span;

use super::{FileView, HUGE_ANONYMOUS, Mapping};
use crate::system::raw::raw;

/// The mapping at `address`, or else the next.
pub(super) fn query(file: &File, address: usize) -> io::Result<Option<Mapping>> {
    const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<procmap_query>(b'f' as u32, 17);
    const ACCESSIBLE: u64 = Flags::PROCMAP_QUERY_VMA_READABLE as u64
        | Flags::PROCMAP_QUERY_VMA_WRITABLE as u64
        | Flags::PROCMAP_QUERY_VMA_EXECUTABLE as u64;

    let ask = |name: &mut [u8]| {
        let mut query = procmap_query {
            size: size_of::<procmap_query>() as u64,
            query_flags: Flags::PROCMAP_QUERY_COVERING_OR_NEXT_VMA as u64,
            query_addr: address as u64,
            vma_name_size: name.len() as u32,
            vma_name_addr: if name.is_empty() {
                0
            } else {
                name.as_mut_ptr().expose_provenance() as u64
            },
            // SAFETY: it has only integers.
            ..unsafe { std::mem::zeroed() }
        };
        let words = (&raw mut query).expose_provenance();
        let arguments = [file.as_raw_fd() as usize, PROCMAP_QUERY as usize, words];
        // SAFETY: the kernel writes only to `query` and to `name`, whose size it is told.
        unsafe { raw(libc::SYS_ioctl, arguments) }.map(|_| query)
    };
    let found = match ask(&mut []) {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(None),
        found => found?,
    };
    let is_anonymous = || {
        let mut name = [0; HUGE_ANONYMOUS.len() + 1];
        found.inode == 0 && (found.dev_major, found.dev_minor) == (0, 0)
            || found.vma_page_size >= 1 << 16
                && ask(&mut name).is_ok()
                && name.starts_with(HUGE_ANONYMOUS)
    };
    let has = |flag: Flags| found.vma_flags & flag as u64 != 0;
    let is_shared = has(Flags::PROCMAP_QUERY_VMA_SHARED);
    let is_private = !is_shared && is_anonymous();
    let file = (!is_private).then(|| FileView {
        device: libc::makedev(found.dev_major, found.dev_minor),
        inode: found.inode,
        shift: found.vma_offset.wrapping_sub(found.vma_start),
        is_shared,
        is_writable: has(Flags::PROCMAP_QUERY_VMA_WRITABLE),
        is_executable: has(Flags::PROCMAP_QUERY_VMA_EXECUTABLE),
    });
    let (span, is_accessible) = (
        Span::between(found.vma_start as usize, found.vma_end as usize),
        found.vma_flags & ACCESSIBLE != 0,
    );
    Ok(span.map(|span| Mapping { span, is_private, is_accessible, file }))
}
