//! The pool that a node's processes share.
#![allow(unsafe_code, reason = "hands out and takes back handles")]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pindown::{Error, Owner, Settings, SharedPool};

use crate::boundary::{
    self, Outcome, call, call_for, call_for_sized, call_to_open, given, quick_call, quick_call_for,
    rights, text, write_list, write_text,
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

/// An allocated block of a shared pool.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SharedBlock {
    offset: u64,
    /// Its usable size.
    size: u64,
    owner: u32,
    /// Not 0 if that owner has died, or closed the pool.
    is_abandoned: u32,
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

/// The owner of the blocks that this handle allocates. The owner 0 is the pool itself, which has the roots.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_owner(
    pool: Option<&Shared>,
    out: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    quick_call_for(out, || Ok(pool_of(pool)?.owner().to_bits()))
}

/// Makes the block at `offset` belong `to` another, in one step that any process may take. ENOENT means that it
/// is no longer `from`'s.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_transfer(
    pool: Option<&Shared>,
    offset: u64,
    from: u32,
    to: u32,
) -> c_int {
    quick_call(|| {
        Ok(pool_of(pool)?.transfer(offset, Owner::from_bits(from), Owner::from_bits(to))?)
    })
}

/// Lists the first `capacity` of the allocated blocks, and gives the count of all.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_shared_blocks(
    pool: Option<&Shared>,
    blocks: *mut SharedBlock,
    capacity: usize,
    out: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    call_for(out, || {
        let all = pool_of(pool)?.blocks()?.into_iter().map(|it| SharedBlock {
            offset: it.offset,
            size: it.size as u64,
            owner: it.owner.to_bits(),
            is_abandoned: it.is_abandoned.into(),
        });
        // SAFETY: the contract.
        unsafe { write_list(blocks, capacity, all) }
    })
}

/// Frees the blocks of `owner`, who has gone, or with 0 those of every owner who has, and gives their size. No
/// process may still be using one that it has not transferred to itself.
#[unsafe(no_mangle)]
extern "C" fn pindown_shared_free_abandoned(
    pool: Option<&Shared>,
    owner: u32,
    out: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    call_for(out, || {
        Ok(pool_of(pool)?.free_abandoned((owner != 0).then(|| Owner::from_bits(owner)))?)
    })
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

/// Forgets the root called `name`. Its block stays allocated, and is the caller's.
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
