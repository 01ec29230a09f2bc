//! Cases in which libc releases memory without the program asking for it by name.
#![allow(unsafe_code, reason = "uses libc's allocator directly")]

use std::hint::black_box;
use std::thread;

use anyhow::{Result, anyhow, ensure};

use super::calls::{Scratch, Unsupported, Way, by_number, checked, require_same_address};
use super::probe::{PAGES, Probe, bytes};

/// Above glibc's highest threshold for a mapping of its own.
const LARGE: usize = 64 << 20;

fn page_after(address: usize) -> usize {
    address.next_multiple_of(bytes(1))
}

fn allocate(len: usize) -> Result<usize> {
    // SAFETY: it takes no pointer. The black box keeps the compiler from eliding the block.
    let block = black_box(unsafe { libc::malloc(len) }).expose_provenance();
    ensure!(block != 0, Unsupported("malloc failed".into()));
    Ok(block)
}

/// # Safety
/// `release` frees the second half of the block, and returns what is left to free.
unsafe fn large_block(
    probe: &mut Probe<'_>,
    release: impl FnOnce(usize) -> *mut libc::c_void,
) -> Result<()> {
    let block = allocate(LARGE)?;
    let address = page_after(block + LARGE / 4 * 3);
    // SAFETY: the pages are inside the block, and later inside the scratch mapping.
    unsafe {
        probe.before(address)?;
        let rest = release(block);
        let result =
            Scratch::refill(Way::Syscall, address, PAGES).and_then(|_scratch| probe.after(address));
        libc::free(rest);
        result
    }
}

pub(super) fn free_large(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the block is not used again.
    unsafe { large_block(probe, |block| (libc::free(block as _), std::ptr::null_mut()).1) }
}

pub(super) fn shrink_large(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: only the result is used again.
    unsafe { large_block(probe, |block| black_box(libc::realloc(block as _, LARGE / 2))) }
}

pub(super) fn trim(probe: &mut Probe<'_>) -> Result<()> {
    let len = bytes(PAGES + 4);
    let block = allocate(len)?;
    let address = page_after(block + bytes(1));
    // SAFETY: the pages are used only while a block holds them.
    unsafe {
        let fence = allocate(len)?;
        probe.before(address)?;
        libc::free(block as _);
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
        let again = allocate(len)?;
        let is_inside = (again..=again + len - bytes(PAGES)).contains(&address);
        let result = require_same_address(block, if is_inside { block } else { again })
            .and_then(|()| probe.after(address));
        libc::free(again as _);
        libc::free(fence as _);
        result
    }
}

pub(super) fn shrink_break(probe: &mut Probe<'_>) -> Result<()> {
    let len = bytes(PAGES + 1);
    // SAFETY: no other thread allocates, and the break is lowered only if it is still where this
    // case put it, so only the case's own pages go.
    unsafe {
        let low = checked("sbrk", libc::sbrk(len as _) as isize)?;
        probe.before(page_after(low))?;
        require_same_address(low + len, libc::sbrk(0).addr())?;
        for end in [low, low + len] {
            let reached = match probe.way {
                Way::Libc if libc::brk(end as _) == 0 => end,
                Way::Libc => 0,
                way => by_number(way, libc::SYS_brk, [end]) as usize,
            };
            require_same_address(end, reached)?;
        }
        probe.after(page_after(low))
    }
}

/// glibc discards most of an ended thread's stack, and gives the stack to the next thread.
pub(super) fn reuse_stack(probe: &mut Probe<'_>) -> Result<()> {
    let mut first = None;
    for _ in 0..2 {
        let on_stack = || {
            let mut array = [0_u8; 1 << 20];
            let address = page_after(black_box(&mut array).as_mut_ptr().expose_provenance());
            // SAFETY: the pages are inside the array.
            unsafe {
                match first.replace(address) {
                    None => probe.before(address),
                    Some(first) => {
                        require_same_address(first, address).and_then(|()| probe.after(address))
                    }
                }
            }
        };
        thread::scope(|scope| {
            let thread =
                thread::Builder::new().stack_size(4 << 20).spawn_scoped(scope, on_stack)?;
            thread.join().map_err(|_| anyhow!("the thread panicked"))?
        })?;
    }
    Ok(())
}
