//! Pools of registered memory.
#![allow(unsafe_code, reason = "frees blocks by their address")]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pindown::Allocation;

use crate::boundary::{
    Outcome, call, call_for, call_for_sized, failure, given, quick_call, quick_call_for, text,
};
use crate::context::{Handle, context_of};
use crate::devices::Keys;
use crate::reserve;

/// A pool of registered memory. It lasts until its context is closed.
pub(crate) struct PoolHandle(pindown::Pool);

/// The block that holds some address, and what it got of its hints.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Found {
    base: *mut c_void,
    /// Its usable size.
    size: usize,
    page_size: usize,
    /// The node that was asked for if all of it is there, or else -1.
    numa_node: i32,
    /// The rights of its pool.
    access: u32,
    /// How many rails have a key.
    rails: usize,
    keys: [Keys; 32],
    /// What they reach on the first rail. That is all of the block, unless it is larger than a region can be.
    region_start: *mut c_void,
    region_length: usize,
}

/// The pool for `hints`, which are "key=value,key=value" or NULL, with the keys pool, access, max_bytes, reserve,
/// alignment, page_size, transparent, numa_node, require and widen_rights. It is made on first use.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_get_pool(
    context: Option<&Handle>,
    hints: *const c_char,
    out: Option<&mut MaybeUninit<*mut PoolHandle>>,
) -> c_int {
    call_for(out, || {
        // SAFETY: the contract.
        let (handle, hints) = (given(context, "the context")?, unsafe { text(hints) }?);
        reserve::require_a_little()?;
        let pool = PoolHandle(handle.context.pool(&hints.parse()?)?);
        Ok(ptr::from_ref(&**handle.pools()?.entry(hints.into()).or_insert_with(|| pool.into()))
            .cast_mut())
    })
}

/// A block of at least `size` bytes, which may be 0. An `alignment` of 0 means the pool's.
#[unsafe(no_mangle)]
extern "C" fn pindown_pool_allocate(
    pool: Option<&PoolHandle>,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    quick_call_for(out, || {
        Ok(given(pool, "the pool")?.0.allocate_aligned(size, alignment.max(1))?.as_ptr().cast())
    })
}

/// Changes the size of a block of `pool`, in place if it can. NULL allocates. After a failure the
/// block is as it was, and `*out` is NULL.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_pool_reallocate(
    pool: Option<&PoolHandle>,
    block: *mut c_void,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    call_for(out, || {
        // SAFETY: the program gives the block up, as it does to `realloc`.
        Ok(unsafe { given(pool, "the pool")?.0.reallocate(block.cast(), size, alignment.max(1)) }?
            .as_ptr()
            .cast())
    })
}

/// pindown_get_pool and pindown_pool_allocate in one, as MPI_Alloc_mem needs.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_allocate(
    context: Option<&Handle>,
    size: usize,
    hints: *const c_char,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    call_for(out, || {
        reserve::require_a_little()?;
        // SAFETY: the contract.
        Ok(context_of(context)?.allocate(size, &unsafe { text(hints) }?.parse()?)?.as_ptr().cast())
    })
}

/// Frees a block of any of the context's pools, on any thread. NULL is accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_free(context: Option<&Handle>, block: *mut c_void) -> c_int {
    // SAFETY: the program gives the block up, as it does to `free`.
    quick_call(|| Ok(unsafe { context_of(context)?.free(block.cast()) }?))
}

/// Describes the allocated block that holds `address`, or returns ENOENT. `size` is sizeof(*out).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_find(
    context: Option<&Handle>,
    address: *const c_void,
    out: *mut Found,
    size: usize,
) -> c_int {
    let find = || -> Outcome<Found> {
        let found = context_of(context)?.find(address.cast());
        let hears_of_region = size >= size_of::<Found>();
        let Allocation { pool, base, size, mut keys, region, pages, numa_node, .. } = found
            .ok_or_else(|| {
                failure(libc::ENOENT, "no allocated block holds that address; pin it instead")
            })?;
        if !hears_of_region && (base.addr() < region.start() || base.addr() + size > region.end()) {
            keys.clear();
        }
        Ok(Found {
            base: base.cast(),
            size,
            page_size: pages.size().bytes(),
            numa_node: numa_node.map_or(-1, |node| node as i32),
            access: pool.access().bits(),
            region_start: ptr::with_exposed_provenance_mut(region.start()),
            region_length: region.len(),
            rails: keys.len(),
            keys: std::array::from_fn(|rail| keys.get(rail).map_or(Keys::NONE, |&it| it.into())),
        })
    };
    // SAFETY: the contract.
    unsafe { call_for_sized(out, size, find) }
}

/// Deregisters and unmaps every chunk that holds no block.
#[unsafe(no_mangle)]
extern "C" fn pindown_trim(context: Option<&Handle>) -> c_int {
    call(|| Ok(context_of(context)?.trim().map(drop)?))
}
