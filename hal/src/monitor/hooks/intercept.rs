//! What each memory call does to pages, told to the tracker before and after the call.
//!
//! Pages are reported before they go, since their address may be reused before the call returns.
//! This runs inside `malloc`, the loader and signal handlers. It must not allocate or set `errno`.

use std::ffi::c_long;
use std::ptr;

use linux_raw_sys::io_uring::{IORING_SETUP_SQPOLL, io_uring_params};
use pindown_core::Span;
use pindown_core::journal::Event::{self, Released, Suspected};
use pindown_core::unstable::Kind;

use super::{Hooks, chain, locking, self_test, verdict};
use crate::monitor::hidden;
use crate::monitor::holes::Holes;
use crate::monitor::tracker::{Record, hurry_for};
use crate::system::loader;
use crate::system::raw::{Call, raw};
use crate::{Tracker, host};

const ACCESSIBLE: i32 = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;

/// The calls that the entry code sends here, besides the `ioctl` that starts a watch.
pub(super) const CALLS: [c_long; 14] = [
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_madvise,
    libc::SYS_brk,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_shmat,
    libc::SYS_shmdt,
    libc::SYS_pkey_mprotect,
    libc::SYS_process_madvise,
    libc::SYS_remap_file_pages,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_setup,
    libc::SYS_mlockall,
];

/// A call that a hooked site was about to make.
struct Intercepted<'c>(&'c Call);

/// This copy's link in the chain.
///
/// # Safety
/// A hooked site was about to make `call`.
pub(super) unsafe extern "C" fn intercept(call: &Call) -> isize {
    // The kernel ignores the upper half.
    let (number, [first, second, third, fourth, fifth, _]) =
        ((call.number as i32).into(), call.arguments);
    self_test::observe(number, call);
    let (call, named) = (Intercepted(call), pages(first, second));
    match number {
        libc::SYS_mmap => call.map(first, second, third, fourth),
        libc::SYS_munmap => call.unmap(named),
        libc::SYS_madvise if drops_pages(third) => advising(third, || call.discard(named)),
        libc::SYS_madvise if third as i32 == libc::MADV_DOFORK => hidden::forgive_hole(call.make()),
        libc::SYS_mlockall if has(first, libc::MCL_CURRENT) && !has(first, libc::MCL_ONFAULT) => {
            locking::lock_all_but_tables(first).unwrap_or_else(|| call.make())
        }
        libc::SYS_brk if first != 0 => call.move_break(first),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => call.protect(named, third),
        libc::SYS_mremap => call.remap(first, second, third, fourth, fifth),
        libc::SYS_shmat => call.attach(first, second, third),
        libc::SYS_shmdt => call.detach(first),
        // Its ranges are in memory that may not be readable.
        libc::SYS_process_madvise if drops_pages(fourth) => {
            advising(fourth, || call.suspect(Suspected(Span::ALL), Span::ALL))
        }
        libc::SYS_remap_file_pages => call.discard(named),
        libc::SYS_io_uring_enter => (verdict::note_ring(), call.make()).1,
        libc::SYS_io_uring_setup => call.make_ring(second),
        libc::SYS_ioctl => call.start_foreign_watch(third),
        _ => call.make(),
    }
}

impl Intercepted<'_> {
    fn make(&self) -> isize {
        // SAFETY: the promise made to `intercept`.
        unsafe { chain::pass_on(self.0) }
    }

    fn map(&self, address: usize, len: usize, rights: usize, flags: usize) -> isize {
        let is_private = flags as i32 & libc::MAP_TYPE == libc::MAP_PRIVATE;
        let (is_anonymous, is_accessible) =
            (has(flags, libc::MAP_ANONYMOUS), has(rights, ACCESSIBLE));
        let kind = match is_anonymous && !is_private && is_accessible {
            true => Kind::Shared,
            false => Kind::of(
                is_anonymous && is_private && !has(flags, libc::MAP_HUGETLB),
                is_accessible,
            ),
        };
        if kind != Kind::Ordinary {
            loader::note_mapping();
        }
        if let Some(tracker) = Tracker::existing().filter(|_| kind == Kind::Shared) {
            // First, so that a loss which is older than this mapping is not held against it.
            if let Some(mut record) = tracker.space().lock() {
                tracker.holes.review(&mut record);
            }
        }
        let replaces = has(flags, libc::MAP_FIXED) && !has(flags, libc::MAP_FIXED_NOREPLACE);
        let named = pages(address, len).filter(|_| address != 0);
        let map = || self.map_over(named.filter(|_| replaces), len, kind);
        let is_touched =
            kind == Kind::Ordinary && has(flags, libc::MAP_POPULATE | libc::MAP_LOCKED);
        let result = match named.filter(|_| is_touched) {
            Some(span) => {
                unwatching(span.start().wrapping_sub(1), span, || unwatching(span.end(), span, map))
            }
            None => map(),
        };
        if is_private && !is_anonymous && has(rights, libc::PROT_EXEC) {
            let code = usize::try_from(result).ok().and_then(|address| pages(address, len));
            code.inspect(|&code| verdict::note_arrival(code, true));
        }
        result
    }

    fn attach(&self, id: usize, address: usize, flags: usize) -> isize {
        let len = segment_bytes(id);
        let replaced = pages(address, len).filter(|_| has(flags, libc::SHM_REMAP));
        let result = self.map_over(replaced, len, Kind::Other);
        if let Some(span) = usize::try_from(result).ok().and_then(|address| pages(address, len)) {
            change(Suspected(span), |record| record.attached(span));
        }
        result
    }

    fn map_over(&self, replaced: Option<Span>, len: usize, kind: Kind) -> isize {
        let tail = replaced.filter(|_| !is_plain(Some(kind))).and_then(huge_tail);
        let (old, result) = unmapping(replaced, || doubting(tail, || self.make()));
        match usize::try_from(result) {
            Ok(address) => mapped(pages(address, len), Some(kind)),
            Err(_) => mapped(replaced, old),
        }
        result
    }

    /// No notice follows a success: pages that were pinned meanwhile were of unknown origin.
    fn unmap(&self, span: Option<Span>) -> isize {
        let (old, result) = unmapping(span, || self.make());
        if result < 0 {
            mapped(span, old);
        }
        result
    }

    fn remap(&self, address: usize, len: usize, new_len: usize, flags: usize, to: usize) -> isize {
        let (source, target) = (pages(address, len), pages(to, new_len));
        let target = target.filter(|_| has(flags, libc::MREMAP_FIXED));
        source.inspect(|&source| hidden::reveal(source));
        let may_be_huge = !is_plain(source.and_then(origin));
        let [first, second] =
            [source, target].map(|it| it.filter(|_| may_be_huge).and_then(huge_tail));
        let call = || doubting(first, || doubting(second, || self.make()));
        let (kind, (old, result)) = unmapping(source, || unmapping(target, call));
        if result < 0 || has(flags, libc::MREMAP_DONTUNMAP) {
            mapped(source, kind);
        }
        match usize::try_from(result) {
            // With no length, it has mapped shared pages once more.
            Ok(address) if source.is_none() => mapped(pages(address, new_len), Some(Kind::Other)),
            Ok(address) => mapped(pages(address, new_len), kind),
            Err(_) => mapped(target, old),
        }
        result
    }

    fn move_break(&self, wanted: usize) -> isize {
        let between = |low: usize, high: usize| {
            let [low, high] =
                [low, high].map(|it| it.checked_next_multiple_of(host::page_size().bytes()));
            Span::between(low?, high?)
        };
        let before = host::heap_end();
        let call = || {
            let (old, after) = unmapping(between(wanted, before), || self.make());
            mapped(between(wanted, before.min(after as usize)), old);
            mapped(between(before, after as usize), Some(Kind::Ordinary));
            after
        };
        // Under `mlockall` the call touches the new pages.
        let top = before.wrapping_sub(host::page_size().bytes());
        between(before, wanted)
            .filter(|_| is_locked(top))
            .map_or_else(call, |new| unwatching(top, new, call))
    }

    fn detach(&self, address: usize) -> isize {
        let segment = |page| change(Suspected(Span::ALL), |record| record.segment_at(page));
        self.unmap(pages(address, 1).and_then(segment))
    }

    fn discard(&self, span: Option<Span>) -> isize {
        let Some(span) = span else { return self.make() };
        let was_watched = change(Released(span), |record| record.discarding(span));
        let result = self.make();
        change(Suspected(span), |record| record.discarded(span, was_watched == Some(true)));
        if verdict::may_be_patched(span) && !is_plain(origin(span)) {
            // The file's own bytes are back, as if it had been loaded again.
            verdict::note_arrival(span, true);
        }
        result
    }

    /// Reports `notice`, and afterwards suspects whatever was registered in `span` meanwhile.
    fn suspect(&self, notice: Event, span: Span) -> isize {
        report(notice);
        let result = self.make();
        report(Suspected(span));
        result
    }

    fn protect(&self, span: Option<Span>, rights: usize) -> isize {
        let Some(span) = span else { return self.make() };
        if Hooks::existing().is_some_and(|hooks| hooks.libc.is_within(span)) {
            return self.protect_libc(has(rights, libc::PROT_WRITE));
        }
        let is_accessible = has(rights, ACCESSIBLE);
        if has(rights, libc::PROT_WRITE) {
            // Beforehand, since under `mlockall` the call touches the pages.
            change(Suspected(span), |record| record.join_neighbours(span));
        }
        let result = match host::mprotect_moves_pinned_pages() {
            // That reaches down to the start of the stack.
            true if has(rights, libc::PROT_GROWSDOWN) => {
                self.suspect(Suspected(Span::ALL), Span::ALL)
            }
            true => self.suspect(Released(span), span),
            false => self.make(),
        };
        // A failure may have changed a part, so only a loss of rights counts then.
        if result == 0 || !is_accessible {
            change(Suspected(span), |record| record.protected(span, is_accessible));
        }
        if has(rights, libc::PROT_EXEC) && !is_plain(origin(span)) {
            verdict::note_arrival(span, false);
        }
        result
    }

    /// Another library is patching libc. With every region gone, the next pin reviews the hooks.
    fn protect_libc(&self, is_writable: bool) -> isize {
        if is_writable {
            chain::neighbour_begins();
        }
        let result = self.suspect(Suspected(Span::ALL), Span::ALL);
        if !is_writable || result < 0 {
            chain::neighbour_ends();
        }
        result
    }

    /// A ring that the kernel polls takes work with no further call.
    fn make_ring(&self, parameters: usize) -> isize {
        let result = self.make();
        let parameters = ptr::with_exposed_provenance::<io_uring_params>(parameters);
        // SAFETY: the kernel has just written them.
        if result >= 0 && unsafe { parameters.read_unaligned() }.flags & IORING_SETUP_SQPOLL != 0 {
            verdict::note_ring();
        }
        result
    }

    /// Only one userfaultfd can watch a mapping, and the program's comes first.
    fn start_foreign_watch(&self, request: usize) -> isize {
        let result = self.make();
        if result != -libc::EBUSY as isize {
            return result;
        }
        // SAFETY: the kernel has just read those words.
        let [start, len] =
            unsafe { ptr::with_exposed_provenance::<[u64; 2]>(request).read_unaligned() };
        // Neither `malloc` nor a signal handler makes this call, so it can wait for the record.
        let span = Span::new(start as usize, len as usize);
        span.zip(Tracker::existing()).inspect(|(span, tracker)| tracker.record().give_up(*span));
        self.make()
    }
}

/// The tracker is looked up each time, since it may be made while a call is under way.
#[inline]
fn change<T>(or_else: Event, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
    Tracker::existing()?.space().change(or_else, change).or_else(|| (hurry_for(or_else), None).1)
}

fn origin(span: Span) -> Option<Kind> {
    Tracker::existing()?.space().lock()?.origin(span)
}

/// Whether memory is known to be private and anonymous, in pages of the usual size.
fn is_plain(origin: Option<Kind>) -> bool {
    matches!(origin, Some(Kind::Ordinary | Kind::Inaccessible))
}

/// Runs a call that gives `advice`.
fn advising(advice: usize, call: impl FnOnce() -> isize) -> isize {
    if advice as i32 == libc::MADV_REMOVE { Holes::punching(call) } else { call() }
}

fn report(event: Event) {
    if let Some(tracker) = Tracker::existing() {
        match tracker.space().lock() {
            Some(record) => record.report(event),
            None => tracker.journal().record(event),
        }
    }
}

/// Runs a call that unmaps `span`. It also returns what that was, to restore if the call fails.
#[inline]
fn unmapping<T>(span: Option<Span>, call: impl FnOnce() -> T) -> (Option<Kind>, T) {
    let Some(span) = span else { return (None, call()) };
    let old = change(Released(span), |record| record.unmapping(span));
    (old.unwrap_or(Some(Kind::Other)), call())
}

/// Runs a call that maps and touches `new`, with the neighbouring page at `edge` unwatched. Pages
/// that were touched apart never merge, and this way they start as one mapping with that page.
fn unwatching(edge: usize, new: Span, call: impl FnOnce() -> isize) -> isize {
    let Some(page) = pages(edge, 1) else { return call() };
    let was_watched = change(Suspected(page), |record| record.suspend(page));
    let result = call();
    if was_watched == Some(true) {
        change(Suspected(page), |record| {
            (record.discarded(page, true), record.join_neighbours(new))
        });
    }
    result
}

fn mapped(span: Option<Span>, kind: Option<Kind>) {
    span.map(|span| change(Released(span), |record| record.mapped(span, kind)));
}

/// Runs a call that may replace `span` too.
fn doubting(span: Option<Span>, call: impl FnOnce() -> isize) -> isize {
    let doubt = || span.map(|span| change(Suspected(span), |record| record.doubt(span)));
    doubt();
    let result = call();
    doubt();
    result
}

fn is_locked(page: usize) -> bool {
    // SAFETY: on Linux, `MS_INVALIDATE` does nothing but refuse locked memory.
    let outcome = unsafe { raw(libc::SYS_msync, [page, 1, libc::MS_INVALIDATE as usize]) };
    outcome.is_err_and(|error| error.raw_os_error() == Some(libc::EBUSY))
}

fn has(flags: usize, flag: i32) -> bool {
    flags as i32 & flag != 0
}

/// The whole pages from the one at `address`, as far as there are addresses.
fn pages(address: usize, len: usize) -> Option<Span> {
    let mask = !(host::page_size().bytes() - 1);
    Span::between(address & mask, address.saturating_add(len).saturating_add(!mask) & mask)
        .filter(|_| len != 0)
}

/// The kernel rounds a length up to whole huge pages, which cannot be larger than the start is aligned.
fn huge_tail(span: Span) -> Option<Span> {
    let largest = 1_usize << span.start().trailing_zeros().min(30);
    Span::between(
        span.end(),
        span.end().checked_next_multiple_of(largest).filter(|_| largest >= 2 << 20)?,
    )
}

/// Advice that is not known to keep pinned pages in place is taken to drop them.
pub(super) fn drops_pages(advice: usize) -> bool {
    const MADV_COLLAPSE: i32 = 25;
    !matches!(
        advice as i32,
        libc::MADV_NORMAL..=libc::MADV_WILLNEED | libc::MADV_DONTFORK..=libc::MADV_POPULATE_WRITE | MADV_COLLAPSE
    )
}

/// 0 if the segment cannot be read, and so cannot be attached either.
fn segment_bytes(id: usize) -> usize {
    // SAFETY: zeros are a valid `shmid_ds`, and `IPC_STAT` only fills it.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        let arguments = [id, libc::IPC_STAT as usize, (&raw mut status).expose_provenance()];
        let _ = raw(libc::SYS_shmctl, arguments);
        status.shm_segsz
    }
}
