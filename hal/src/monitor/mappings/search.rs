//! Finding a mapping on a kernel that cannot be asked for one, without reading the list of all.
//!
//! `mremap` refuses with `EFAULT` a range that is not within one mapping, before it looks for room.
//! Asked for more room than there can be, it changes nothing, so a binary search over such calls
//! finds both ends. A mapping of a file then has a link in `/proc` that is named after those ends.
#![allow(unsafe_code, reason = "makes system calls that are meant to fail")]

use std::{fs, io};

use pindown_core::Span;

use super::{Mapping, link_of};
use crate::host;
use crate::system::raw::{RawPages, is_readable, protect, raw};

#[derive(Clone, Copy, Debug)]
pub(super) struct Search {
    page: usize,
    /// A length that no mapping can grow to.
    too_long: usize,
}

impl Search {
    /// A search, if it gives the right answers here and disturbs nobody.
    pub(super) fn tested() -> Option<Self> {
        // Older kernels charge the growth before they refuse it. Under strict accounting that could
        // fail another process's call, and under a limit on data it is logged.
        if host::never_overcommits() || host::limit(rustix::process::Resource::Data).is_some() {
            return None;
        }
        let page = host::page_size().bytes();
        // SAFETY: it only reads.
        let first_stack = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
        let scratch = RawPages::map(0, 5 * page).ok()?;
        let middle = Span::new(scratch.span().start() + page, 3 * page)?;
        // SAFETY: the pages are ours.
        unsafe { protect(middle, libc::PROT_READ).ok()? };
        let is_right = |search: &Self| {
            let expected =
                Mapping { span: middle, is_private: true, is_accessible: true, file: None };
            let code = search.at(Self::tested as *const () as usize, true);
            search.at(middle.start() + page, true) == Some(expected)
                && code.is_some_and(|code| !code.is_private)
        };
        // Newer kernels reject the first outright. Growing by the second runs into the stack.
        let lengths = [usize::MAX / 4 + 1, first_stack & !(page - 1)];
        lengths.into_iter().map(|too_long| Self { page, too_long }).find(is_right)
    }

    /// The mapping at `address`, unless there is none or `mremap` does not take it, as with huge
    /// pages or a device's. Without `may_read`, it is accessible only if that page is in memory.
    pub(super) fn at(&self, address: usize, may_read: bool) -> Option<Mapping> {
        let page = address & !(self.page - 1);
        let next = page.checked_add(self.page)?;
        // Another thread may move an end meanwhile.
        for _ in (0..4).take_while(|_| self.is_one_mapping(page, next)) {
            let start = page - self.farthest(|it| self.is_one_mapping(page.wrapping_sub(it), next));
            let end = next + self.farthest(|it| self.is_one_mapping(page, next.wrapping_add(it)));
            let span = Span::between(start, end)?;
            let is_file = has_file(span).ok()?;
            // No link may also mean that those are no longer the ends.
            if is_file || self.are_the_ends(start, end) {
                let is_accessible = (may_read || is_resident(page)) && is_readable(page);
                return Some(Mapping { span, is_private: !is_file, is_accessible, file: None });
            }
        }
        None
    }

    fn are_the_ends(&self, start: usize, end: usize) -> bool {
        self.is_one_mapping(start, end)
            && !self.is_one_mapping(start.wrapping_sub(self.page), end)
            && !self.is_one_mapping(start, end + self.page)
    }

    /// The most bytes, in whole pages, for which `holds`.
    fn farthest(&self, holds: impl Fn(usize) -> bool) -> usize {
        let (mut good, mut bad) = (0, self.page);
        while holds(bad) {
            (good, bad) = (bad, bad.saturating_mul(16));
        }
        while bad - good > self.page {
            let middle = good + (bad - good) / self.page / 2 * self.page;
            *(if holds(middle) { &mut good } else { &mut bad }) = middle;
        }
        good
    }

    fn is_one_mapping(&self, start: usize, end: usize) -> bool {
        // With a shorter new length, the call would unmap.
        let Some(range) = Span::between(start, end).filter(|it| it.len() < self.too_long) else {
            return false;
        };
        // SAFETY: without flags the mapping cannot move, and it has no room to grow.
        match unsafe { raw(libc::SYS_mremap, [start, range.len(), self.too_long]) } {
            // `EAGAIN` is for locked memory.
            Err(error) => matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EAGAIN)),
            // The topmost mapping may have room, where addresses reach beyond the stack.
            // SAFETY: it takes back only what was just added.
            Ok(_) => unsafe { raw(libc::SYS_mremap, [start, self.too_long, range.len()]).is_ok() },
        }
    }
}

fn has_file(span: Span) -> io::Result<bool> {
    match fs::read_link(link_of(span)?) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|_| true),
    }
}

fn is_resident(page: usize) -> bool {
    let mut state = 0_u8;
    // SAFETY: for one page, it writes one byte.
    let outcome =
        unsafe { raw(libc::SYS_mincore, [page, 1, (&raw mut state).expose_provenance()]) };
    outcome.is_ok() && state & 1 == 1
}
