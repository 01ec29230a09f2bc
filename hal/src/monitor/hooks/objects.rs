//! The functions of a loaded object that names none of them, from its table for unwinding.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use pindown_core::Span;

use crate::system::fork::HeldForks;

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
        for_each(&HeldForks::new(), |base, segments| {
            let place = |it: &libc::Elf64_Phdr| {
                Span::new(base.wrapping_add(it.p_vaddr as usize), it.p_memsz as usize)
            };
            let of_type = |wanted| segments.iter().filter(move |it| it.p_type == wanted);
            let mut code =
                of_type(libc::PT_LOAD).filter(|it| it.p_flags & libc::PF_X != 0).filter_map(place);
            let code = code.find(|code| (code.start()..code.end()).contains(&address));
            found = code.zip(of_type(libc::PT_GNU_EH_FRAME).find_map(place));
            code.is_some()
        });
        let (code, header) = found?;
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
pub(super) fn with_loader_locked<T>(forks: &HeldForks, work: impl FnOnce() -> T) -> Option<T> {
    let (mut work, mut outcome) = (Some(work), None);
    for_each(forks, |_, _| {
        outcome = work.take().map(|work| work());
        true
    });
    outcome
}

/// Shows `visit` each object's base and segments until it returns `true`. A child would inherit the
/// lock that this holds, so forks have to wait, and `visit` must not allocate.
fn for_each<F: FnMut(usize, &[libc::Elf64_Phdr]) -> bool>(_: &HeldForks, mut visit: F) {
    unsafe extern "C" fn step<F: FnMut(usize, &[libc::Elf64_Phdr]) -> bool>(
        object: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes one object, and `visit` is the closure from below.
        unsafe {
            let segments = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            (*visit.cast::<F>())((*object).dlpi_addr as usize, segments).into()
        }
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step::<F>), (&raw mut visit).cast()) };
}
