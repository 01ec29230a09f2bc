//! What each memory call does to pages.
//!
//! This runs inside `malloc` and signal handlers. It must not allocate, lock or call libc.

use pindown_core::Span;
use pindown_core::journal::Event;

use super::self_test;
use crate::hooks::{INSTALLED, declare_lost, record};
use crate::system_call::Call;

/// The smallest page. A larger one holds any address that this rounds, which errs toward notice.
const PAGE: usize = 4096;
const ACCESSIBLE: i32 = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;

/// Makes the call, with a notice before it, since the address may be reused before it returns,
/// and one after, for whatever was registered in between.
///
/// # Safety
/// libc was about to make `call`.
pub(super) unsafe extern "C" fn intercept(call: &Call) -> isize {
    self_test::observe(call);
    let (released, suspected) = at_risk(call);
    let certain = || released.into_iter().flatten();
    certain().map(Event::Released).chain(suspected.map(Event::Suspected)).for_each(record);
    // SAFETY: the caller's promise.
    let result = unsafe { call.make() };
    // Only suspected: by now the address may hold another thread's persistent region.
    certain().chain(suspected).map(Event::Suspected).for_each(record);
    // New pages also show up an earlier release that went round libc.
    if result > 0
        && let Some(event) = mapped_by(call, result as usize)
    {
        record(event);
    }
    result
}

/// The ranges that `call` releases, and one that it may release.
fn at_risk(call: &Call) -> ([Option<Span>; 2], Option<Span>) {
    let [address, len, third, fourth, fifth, _] = call.arguments;
    let named = clipped(address, len);
    let only = |span| ([span, None], None);
    match call.number {
        libc::SYS_munmap | libc::SYS_remap_file_pages => only(named),
        libc::SYS_mmap if has(fourth, libc::MAP_FIXED) => {
            let may_be_huge = has(fourth, libc::MAP_HUGETLB) || !has(fourth, libc::MAP_ANONYMOUS);
            ([named, None], huge_tail(named).filter(|_| may_be_huge))
        }
        libc::SYS_mremap if has(fourth, libc::MREMAP_FIXED) => {
            let target = clipped(fifth, third);
            let tails = [named, target].map(huge_tail);
            ([named, target], if let [Some(_), Some(_)] = tails { Some(Span::ALL) } else { None })
        }
        libc::SYS_mremap => ([named, None], huge_tail(named)),
        libc::SYS_madvise if drops_pages(third) => only(named),
        libc::SYS_process_madvise if drops_pages(fourth) => ([None; 2], Some(Span::ALL)),
        libc::SYS_brk if address != 0 => {
            // SAFETY: with 0 it only reports the break.
            let current =
                unsafe { Call { number: libc::SYS_brk, arguments: [0; 6] }.make() } as usize;
            let [low, high] = [address.min(current), address.max(current)]
                .map(|end| end.checked_next_multiple_of(PAGE));
            only(low.zip(high).and_then(|(low, high)| Span::between(low, high)))
        }
        // Only the kernel knows how far the segment reaches.
        libc::SYS_shmdt => ([clipped(address, 1), None], clipped(address, usize::MAX)),
        libc::SYS_shmat if has(third, libc::SHM_REMAP) => {
            let target = clipped(len & !(PAGE - 1), segment_bytes(address));
            ([target, None], huge_tail(target))
        }
        // The pages stay, but an `Event::Mapped` for them no longer holds.
        libc::SYS_mprotect if !has(third, ACCESSIBLE) => ([None; 2], named),
        libc::SYS_mprotect if has(third, libc::PROT_WRITE) => {
            let pages = clipped(address, len.checked_next_multiple_of(PAGE).unwrap_or(len));
            if let (Some(Ok(hooks)), Some(pages)) = (INSTALLED.get(), pages)
                && hooks.code.iter().any(|code| code.overlaps(pages))
            {
                declare_lost();
            }
            only(None)
        }
        _ => only(None),
    }
}

fn mapped_by(call: &Call, address: usize) -> Option<Event> {
    let [first, len, third, flags, ..] = call.arguments;
    let kind = flags as i32 & (libc::MAP_TYPE | libc::MAP_ANONYMOUS);
    let is_ordinary = kind == libc::MAP_PRIVATE | libc::MAP_ANONYMOUS && has(third, ACCESSIBLE);
    match call.number {
        libc::SYS_mmap if is_ordinary => clipped(address, len).map(Event::Mapped),
        libc::SYS_mmap => clipped(address, len).map(Event::Released),
        libc::SYS_mremap => clipped(address, third).map(Event::Released),
        libc::SYS_shmat => clipped(address, segment_bytes(first)).map(Event::Released),
        _ => None,
    }
}

fn has(flags: usize, flag: i32) -> bool {
    flags as i32 & flag != 0
}

fn clipped(address: usize, len: usize) -> Option<Span> {
    Span::between(address, address.saturating_add(len))
}

/// The kernel rounds a length up to whole huge pages, which cannot be larger than the start is aligned.
fn huge_tail(span: Option<Span>) -> Option<Span> {
    let span = span?;
    let largest = 1_usize << span.start().trailing_zeros().min(30);
    Span::between(
        span.end(),
        span.end().checked_next_multiple_of(largest).filter(|_| largest >= 2 << 20)?,
    )
}

/// Advice that is not known to keep pinned pages in place is taken to drop them.
fn drops_pages(advice: usize) -> bool {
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
        let arguments =
            [id, libc::IPC_STAT as usize, (&raw mut status).expose_provenance(), 0, 0, 0];
        Call { number: libc::SYS_shmctl, arguments }.make();
        status.shm_segsz
    }
}
