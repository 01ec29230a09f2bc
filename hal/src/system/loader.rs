//! The objects that the dynamic loader has loaded.
#![allow(unsafe_code, reason = "walks the loader's list")]

use std::ffi::{CStr, c_int, c_void};
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pindown_core::Span;

use super::fork::{LoaderVisit, MAX_PAUSES};
use crate::host;

/// Relaxed: whoever pins memory has learnt of it after it was mapped.
static MAPPINGS_MADE: AtomicUsize = AtomicUsize::new(1);

/// Counts a mapping of a file, or a reservation, that the hooks have seen being made. This is safe inside `malloc`.
pub(crate) fn note_mapping() {
    MAPPINGS_MADE.fetch_add(1, Relaxed);
}

/// A count that hooks move at each such mapping, which a GPU's library makes before it has memory to lend.
#[inline]
pub(crate) fn mappings_made() -> usize {
    MAPPINGS_MADE.load(Relaxed)
}

/// One loaded object.
pub(crate) struct Object<'o> {
    /// What is added to the addresses in its segments.
    base: usize,
    segments: &'o [libc::Elf64_Phdr],
    name: &'o CStr,
    /// How many objects the process has loaded so far.
    loads: u64,
}

impl Object<'_> {
    /// Where each of its segments of `kind` lies, with its flags.
    pub(crate) fn segments(&self, kind: u32) -> impl Iterator<Item = (Span, u32)> {
        self.segments.iter().filter(move |it| it.p_type == kind).filter_map(|it| {
            let start = self.base.wrapping_add(it.p_vaddr as usize);
            Some((Span::new(start, it.p_memsz as usize)?, it.p_flags))
        })
    }
}

/// Shows `visit` each object until it returns `true`.
///
/// While a thread forks it gives `None`, since the child would inherit the lock that this holds.
pub(crate) fn for_each<F: FnMut(Object<'_>) -> bool>(mut visit: F) -> Option<()> {
    unsafe extern "C" fn step<F: FnMut(Object<'_>) -> bool>(
        object: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes one object, and `visit` is the closure from below.
        unsafe {
            let segments = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            let (base, loads) = ((*object).dlpi_addr as usize, (*object).dlpi_adds);
            let name = (*object).dlpi_name.as_ref().map_or(c"", |name| CStr::from_ptr(name));
            (*visit.cast::<F>())(Object { base, segments, name, loads }).into()
        }
    }
    let _visit = LoaderVisit::unless_forking()?;
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step::<F>), (&raw mut visit).cast()) };
    Some(())
}

/// Runs `work` under the loader's lock once no thread forks, if a loaded object holds `address`. No library
/// is unloaded meanwhile, and it is the one lock that all copies of pindown share before any has hooks.
#[cfg(has_hooks)]
pub(crate) fn with_loader_locked<T>(
    address: usize,
    work: impl FnOnce(&Object<'_>) -> T,
) -> Option<T> {
    let (mut work, mut outcome) = (Some(work), None);
    let mut visit = |object: Object<'_>| {
        let holds =
            object.segments(libc::PT_LOAD).any(|(it, _)| (it.start()..it.end()).contains(&address));
        outcome = work.take_if(|_| holds).map(|work| work(&object));
        holds
    };
    let rounds = (0..u32::MAX).chain(std::iter::repeat(u32::MAX));
    rounds.take_while(|_| for_each(&mut visit).is_none()).for_each(host::pause);
    outcome
}

/// Waits for the calls of `dlopen` and `dlclose` that are under way, with their constructors.
#[cfg(has_hooks)]
pub(crate) fn await_loads() {
    // SAFETY: it takes their lock, and fills only the struct, for which zeros are valid.
    unsafe { libc::dladdr(std::ptr::null(), &mut std::mem::zeroed()) };
}

/// How many objects have been loaded so far. `None` while a thread forks.
pub(crate) fn loads() -> Option<u64> {
    let mut loads = None;
    for_each(|object| loads.replace(object.loads).is_none())?;
    loads
}

/// Whether the path of some loaded object holds `part`. `None` while a thread forks.
pub(crate) fn has_loaded(part: &[u8]) -> Option<bool> {
    let mut is_found = false;
    for_each(|object| {
        is_found = object.name.to_bytes().windows(part.len()).any(|it| it == part);
        is_found
    })?;
    Some(is_found)
}

/// The pages of the program's own global and static variables, without those of its libraries.
pub fn program_data() -> Option<Span> {
    let (page, mut data) = (host::page_size(), None::<Span>);
    let mut visit = |program: Object<'_>| {
        // The loader has made the whole pages of this part read-only.
        let sealed =
            program.segments(libc::PT_GNU_RELRO).map(|(it, _)| it.end() & !(page.bytes() - 1));
        let first = sealed.max().unwrap_or(0);
        let writable = program.segments(libc::PT_LOAD).filter(|(_, flags)| flags & libc::PF_W != 0);
        let parts = writable
            .filter_map(|(it, _)| Span::between(it.start().max(first), it.end())?.to_pages(page));
        data =
            parts.reduce(|all, next| if next.start() <= all.end() { all.hull(next) } else { all });
        true
    };
    (0..MAX_PAUSES).take_while(|_| for_each(&mut visit).is_none()).for_each(host::pause);
    data
}

/// Where the program or the library starts whose code or data `pages` are, if there is one.
/// If a fork takes over a second, there seems to be none.
pub fn loaded_object_at(pages: Span) -> Option<usize> {
    let mut start = None;
    let mut visit = |object: Object<'_>| {
        let segments =
            || object.segments(libc::PT_LOAD).filter_map(|(it, _)| it.to_pages(host::page_size()));
        start =
            segments().next().filter(|_| segments().any(|it| it.covers(pages))).map(Span::start);
        start.is_some()
    };
    (0..MAX_PAUSES).take_while(|_| for_each(&mut visit).is_none()).for_each(host::pause);
    start
}
