//! The pool that a node's processes share.
#![allow(unsafe_code, reason = "hands out and takes back handles")]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pindown::{Error, Settings, SharedPool};

use crate::boundary::{
    self, Outcome, call, call_for, call_for_sized, call_to_open, given, quick_call, quick_call_for,
    rights, text, write_text,
};
use crate::context::{Handle, context_of};

/// Memory that any process of a job allocates, hands to another as an offset, and that one frees.
/// Any of them may be killed at any moment.
pub(crate) struct Shared(SharedPool);

/// What a shared pool holds, for all processes together.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SharedCounters {
    capacity: u64,
    blocks: u64,
    block_bytes: u64,
    /// In free blocks that are kept ready for their size class.
    spare_bytes: u64,
    page_size: u64,
}

#[inline]
fn pool_of(pool: Option<&Shared>) -> Outcome<&SharedPool> {
    given(pool, "the shared pool").map(|pool| &pool.0)
}

/// # Safety
/// Both texts keep the contract.
unsafe fn opened(
    name: *const c_char,
    settings: *const c_char,
    open: fn(&str, &Settings) -> Result<SharedPool, Error>,
) -> Outcome<*mut Shared> {
    // SAFETY: the caller's promise.
    let (name, settings) = unsafe {
        (
            if name.is_null() { SharedPool::DEFAULT_NAME } else { text(name)? },
            boundary::settings(settings)?,
        )
    };
    Ok(Box::into_raw(Box::new(Shared(open(name, &settings)?))))
}

/// Joins the job's pool called `name`, or with NULL its default one, and makes it if no live process has it.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_open(
    settings: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut Shared>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe { opened(name, settings, SharedPool::open) })
}

/// Makes the job's pool called `name`, and returns EBUSY if a live process has it already.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_create(
    settings: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut Shared>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe { opened(name, settings, SharedPool::create) })
}

/// Joins the pool that pindown_shared_descriptor named in another process.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_attach(
    settings: *const c_char,
    descriptor: *const c_char,
    out: Option<&mut MaybeUninit<*mut Shared>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe {
        opened(descriptor, settings, |text, settings| SharedPool::attach(&text.parse()?, settings))
    })
}

/// Detaches. The last process out removes the pool. NULL is accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_close(pool: *mut Shared) -> c_int {
    // SAFETY: the contract, and it came from `opened`.
    unsafe { boundary::close(pool) }
}

/// Removes the pool's name, so that nobody else can join. Those who have go on.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_remove(pool: Option<&Shared>) -> c_int {
    call(|| Ok(pool_of(pool)?.remove()?))
}

/// The text that another process needs in order to attach. PINDOWN_DESCRIPTOR_SIZE bytes hold it.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_descriptor(
    pool: Option<&Shared>,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the contract.
    call(|| unsafe { write_text(buffer, size, pool_of(pool)?.descriptor()) })
}

/// The offset of a block of at least `size` bytes, which is never 0. An `alignment` of 0 means 64.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_allocate(
    pool: Option<&Shared>,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    quick_call_for(out, || Ok(pool_of(pool)?.allocate_aligned(size, alignment.max(1))?))
}

/// Changes a block's size, in place if it can. After a failure the block is as it was, and `*out` is 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_reallocate(
    pool: Option<&Shared>,
    offset: u64,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: the program gives the block up, as it does to `realloc`.
    call_for(out, || Ok(unsafe { pool_of(pool)?.reallocate(offset, size, alignment.max(1)) }?))
}

/// Frees a block, whichever process allocated it. 0 is accepted.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_free(pool: Option<&Shared>, offset: u64) -> c_int {
    quick_call(|| Ok(pool_of(pool)?.free(offset)?))
}

/// Where the `length` bytes at `offset` are in this process, if they are all in the pool.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_address(
    pool: Option<&Shared>,
    offset: u64,
    length: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    quick_call_for(out, || Ok(pool_of(pool)?.address(offset, length)?.as_ptr().cast()))
}

/// The offset of `address`.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_offset_of(
    pool: Option<&Shared>,
    address: *const c_void,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    quick_call_for(out, || Ok(pool_of(pool)?.offset_of(address.cast())?))
}

/// The offset of the root called `name`, or 0 if there is none.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_root(
    pool: Option<&Shared>,
    name: *const c_char,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: the contract.
    call_for(out, || Ok(pool_of(pool)?.root(unsafe { text(name) }?)?.unwrap_or(0)))
}

/// Makes the block at `offset` the root called `name`, unless there is one, and gives the offset
/// that the root has now. There are 16 roots, and a name has up to 32 bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_publish_root(
    pool: Option<&Shared>,
    name: *const c_char,
    offset: u64,
    out: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    // SAFETY: the contract.
    call_for(out, || Ok(pool_of(pool)?.publish_root(unsafe { text(name) }?, offset)?))
}

/// Forgets the root called `name`. Its block stays allocated.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_remove_root(
    pool: Option<&Shared>,
    name: *const c_char,
) -> c_int {
    // SAFETY: the contract.
    call(|| Ok(pool_of(pool)?.remove_root(unsafe { text(name) }?).map(drop)?))
}

/// Registers all of the blocks with every rail of `context`, so that pinning one with that
/// access is a hit. That lasts until the pool is closed.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_register(
    pool: Option<&Shared>,
    context: Option<&Handle>,
    access: u32,
) -> c_int {
    call(|| Ok(pool_of(pool)?.register(context_of(context)?, rights(access)?).map(drop)?))
}

/// Reports what the pool holds, which takes time in proportion to the blocks. `size` is
/// sizeof(*out).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_get_statistics(
    pool: Option<&Shared>,
    out: *mut SharedCounters,
    size: usize,
) -> c_int {
    let read = || {
        let (it, page_size) = (pool_of(pool)?.statistics()?, pool_of(pool)?.page_size().bytes());
        let [capacity, blocks, block_bytes, spare_bytes, page_size] =
            [it.capacity, it.blocks, it.block_bytes, it.spare_bytes, page_size].map(|it| it as u64);
        Ok(SharedCounters { capacity, blocks, block_bytes, spare_bytes, page_size })
    };
    // SAFETY: the contract.
    unsafe { call_for_sized(out, size, read) }
}
