//! Pools of memory that is registered already.
//!
//! ```text
//! Context ─▶ Pools ─▶ Store ─┬─ heap::Concurrent   carves blocks
//!                       ▲    └─ Chunks             maps, registers and releases memory
//!          Pool, Block, Buffer, PoolAllocator
//! ```
#![allow(unsafe_code, reason = "frees blocks by their address")]

mod allocator;
mod block;
mod chunks;
mod hints;
mod registry;
mod store;
mod turn;

pub use allocator::PoolAllocator;
pub use block::{Block, Buffer};
pub use hints::Hints;
pub(crate) use registry::Pools;

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use pindown_core::unstable::{Resized, relocate};

use crate::caches::User;
use crate::{Access, Error, Keys, PageKind, Span};
use store::Store;

/// Memory that is registered with every rail, so that pinning it is a hit under any monitor.
///
/// It registers large chunks as it grows, and one key reaches a whole chunk. A pin hits if it asks
/// for the pool's own remote rights or for none, or under [`Hints::widen_rights`] for some of them.
/// Blocks are aligned to 64 bytes at least. A free may deregister and unmap a chunk that it empties.
///
/// ```
/// use pindown::{Context, Settings};
///
/// let context = Context::open(&Settings::default())?;
/// let pool = context.pool(&"access=remote_read".parse()?)?;
/// let mut message = pool.buffer(1000)?;
/// message[..5].copy_from_slice(b"hello");
/// let rkey = message.lease()?.keys().rkey;
/// assert_eq!(context.find(&message[999]).map(|found| found.keys[0].rkey), Some(rkey));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[doc(alias = "MPI_Alloc_mem")]
pub struct Pool {
    store: Arc<Store>,
    caches: User,
    alignment: usize,
}

/// The block that holds some address, and what it got of its [`Hints`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// Where it came from.
    pub pool: Pool,
    /// Its first byte.
    pub base: *mut u8,
    /// Its usable size.
    pub size: usize,
    /// For each rail. They work until the block is freed.
    pub keys: Vec<Keys>,
    /// What they reach on the first rail. That is all of the block, unless it is larger than a region can be.
    pub region: Span,
    /// The pages that it lies in.
    pub pages: PageKind,
    /// The NUMA node that was asked for, if all of it is there.
    pub numa_node: Option<u32>,
}

/// What a [`Pool`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStatistics {
    /// Chunks that are registered.
    pub chunks: usize,
    /// Their size.
    pub chunk_bytes: usize,
    /// Blocks that are allocated, or that a running thread keeps for reuse.
    pub blocks: usize,
    /// Their usable size.
    pub block_bytes: usize,
    /// The limit on `chunk_bytes`.
    pub max_bytes: usize,
}

impl Pool {
    /// A block of at least `size` bytes, which may be 0, with whatever was in it before.
    #[inline]
    pub fn allocate(&self, size: usize) -> Result<NonNull<u8>, Error> {
        self.allocate_aligned(size, 1)
    }

    /// A block of at least `size` bytes, aligned to `align`, a power of two.
    #[inline]
    pub fn allocate_aligned(&self, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        self.store.allocate(&self.caches, size, self.at_least(align))
    }

    /// Frees a block of this pool, on any thread. Null is accepted.
    ///
    /// # Safety
    /// If `block` is allocated, it is the caller's, and neither the program nor a device uses it
    /// any more.
    #[inline(always)]
    pub unsafe fn free(&self, block: *mut u8) -> Result<(), Error> {
        self.store.free(&self.caches, block.addr())
    }

    /// Changes a block's size, in place if it can. A failure leaves the block as it was, and null
    /// allocates. The result has the alignment of the hints and `align`.
    ///
    /// # Safety
    /// As for [`free`](Self::free).
    #[doc(alias = "realloc")]
    pub unsafe fn reallocate(
        &self,
        block: *mut u8,
        size: usize,
        align: usize,
    ) -> Result<NonNull<u8>, Error> {
        let Some(block) = NonNull::new(block) else { return self.allocate_aligned(size, align) };
        let (address, align) = (block.addr().get(), self.at_least(align));
        let Resized::HasToMove { size: old } =
            self.store.resize_in_place(&self.caches, address, size, align)?
        else {
            return Ok(block);
        };
        // A block that has grown will grow again, and then need not move each time.
        let headroom = if size > old { old / 2 } else { 0 };
        let new = match self.store.allocate_slowly(&self.caches, size, align, headroom) {
            Err(_) if size <= old && address.is_multiple_of(align) => return Ok(block),
            new => new?,
        };
        // SAFETY: both blocks are the caller's, and hold that much.
        unsafe { relocate((block, block), (new, new), old.min(size), |it| self.free(it.as_ptr())) }
    }

    /// The rights that its keys carry.
    pub fn access(&self) -> Access {
        self.store.kind.access
    }

    /// The name that it was made with.
    pub fn name(&self) -> Option<&str> {
        self.store.name.as_deref()
    }

    /// What it holds. It takes time in proportion to the blocks.
    pub fn statistics(&self) -> Result<PoolStatistics, Error> {
        self.store.statistics(&self.caches)
    }

    /// An alignment that is no power of two stays none, so that the heap refuses it.
    #[inline]
    fn at_least(&self, align: usize) -> usize {
        if align.is_power_of_two() { align.max(self.alignment) } else { align }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("name", &self.name()).field("kind", &self.store.kind).finish()
    }
}
