//! The functions of a loaded object that names none of them, from its table for unwinding.

use std::{ptr, slice};

use pindown_core::Span;

use crate::system::loader::for_each_after_forks;

/// The start of `.eh_frame_hdr` as every linker writes it: version 1, a 32-bit pointer, a 32-bit
/// count, and pairs of 32-bit offsets from the header, sorted by the first.
const HEADER: [u8; 4] = [1, 0x1B, 0x03, 0x3B];

/// An object that stays loaded.
#[derive(Debug)]
pub(super) struct Object {
    code: Span,
    header: usize,
    table: &'static [[i32; 2]],
}

impl Object {
    /// The one whose code holds `address`, if it has such a table.
    pub(super) fn holding(address: usize) -> Option<Self> {
        let mut found = None;
        for_each_after_forks(|object| {
            let holds = |&(span, flags): &(Span, u32)| {
                flags & libc::PF_X != 0 && (span.start()..span.end()).contains(&address)
            };
            let code = object.segments(libc::PT_LOAD).find(holds);
            found = code.zip(object.segments(libc::PT_GNU_EH_FRAME).next());
            code.is_some()
        });
        let ((code, _), (header, _)) = found?;
        // SAFETY: the segment is mapped and constant, and aligned for its words.
        let words: &[i32] = unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(header.start()), header.len() / 4)
        };
        let ([format, _, count], pairs) = words.split_first_chunk()?;
        let table = pairs.as_chunks().0.get(..*count as usize)?;
        (format.to_ne_bytes() == HEADER).then_some(Self { code, header: header.start(), table })
    }

    /// Each function, with whatever pads it up to the next.
    pub(super) fn functions(&self) -> impl Iterator<Item = Span> {
        let starts = || {
            self.table.iter().map(|&[offset, _]| self.header.wrapping_add_signed(offset as isize))
        };
        let ends = starts().skip(1).chain([self.code.end()]);
        starts()
            .zip(ends)
            .filter_map(|(start, end)| Span::between(start, end)?.intersection(self.code))
    }
}

/// Runs `work` under the loader's lock, which is the one lock that all copies of pindown share
/// before any has hooks.
pub(super) fn with_loader_locked<T>(work: impl FnOnce() -> T) -> Option<T> {
    let (mut work, mut outcome) = (Some(work), None);
    for_each_after_forks(|_| {
        outcome = work.take().map(|work| work());
        true
    });
    outcome
}
