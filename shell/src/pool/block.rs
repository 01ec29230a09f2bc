//! Blocks that free themselves.
#![allow(unsafe_code, reason = "owns a block of a pool")]

use pindown_hal::error;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::Pool;
use crate::{Access, CacheError, Error, Lease, OwnedLease, Request};

/// A block of any [`Pool`], which is freed on drop. Peers may be writing it, so it lends no slice.
///
/// Its [`lease`](Self::lease) borrows it, and [`into_lease`](Self::into_lease) owns it. A lease that
/// is made with [`Lease::into_owned`] does neither.
///
/// ```compile_fail,E0505
/// # let pool = pindown::Context::open(&Default::default()).unwrap().pool(&Default::default()).unwrap();
/// let block = pool.block(64).unwrap();
/// let lease = block.lease().unwrap();
/// drop(block);
/// lease.keys();
/// ```
#[derive(Debug)]
pub struct Block {
    start: NonNull<u8>,
    len: usize,
    pool: Pool,
}

// SAFETY: it owns its memory, which any thread may free, and lends only a raw pointer.
unsafe impl Send for Block {}
// SAFETY: as for `Send`.
unsafe impl Sync for Block {}

/// Bytes in a [`Pool`] that no peer can write. It is a slice, and is freed on drop.
///
/// That holds for the pool's own keys. Pinning its pages with more rights makes a key that reaches
/// every buffer on them, and whoever uses that key answers for it.
#[derive(Debug)]
pub struct Buffer(Block);

impl Pool {
    /// A block of `len` bytes, with whatever was in it before.
    pub fn block(&self, len: usize) -> Result<Block, Error> {
        Ok(Block { start: self.allocate(len)?, len, pool: self.clone() })
    }

    /// `len` zeros. It fails if the pool allows remote writes or atomics.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.require_no_remote_writer()?;
        let block = self.block(len)?;
        // SAFETY: the block is ours, and that long.
        unsafe { block.start.write_bytes(0, len) };
        Ok(Buffer(block))
    }

    pub(super) fn require_no_remote_writer(&self) -> Result<(), Error> {
        if self.access().intersects(Access::REMOTE_WRITE | Access::ATOMIC) {
            return Err(error!(
                InvalidInput,
                "a peer with any key of this pool could write into Rust values in it",
                "use a Block, or a pool without remote_write and atomic"
            ));
        }
        Ok(())
    }
}

impl Block {
    /// Its first byte.
    pub fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length that was asked for.
    #[expect(clippy::len_without_is_empty, reason = "it is no collection")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its keys on the first rail, with the pool's rights. An empty block has none.
    pub fn lease(&self) -> Result<Lease<'_>, CacheError> {
        self.pool.caches.pin(Request::new(self.start.addr().get(), self.len, self.pool.access()))
    }

    /// Turns the block into a lease that frees the block when it and its slices are dropped.
    pub fn into_lease(self) -> Result<OwnedLease, CacheError> {
        let block = Arc::new(self);
        block.lease()?.owning(Some(block.clone()))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is ours, and is not used again.
        if let Err(error) = unsafe { self.pool.free(self.address()) }
            && !self.pool.caches.process.is_inherited()
        {
            let message = format_args!("a block was dropped, and stays allocated: {error}");
            self.pool.caches.fallbacks.warn_once("block", message);
        }
    }
}

impl Buffer {
    /// The buffer's keys on the first rail, with the pool's rights. An empty buffer has none.
    pub fn lease(&self) -> Result<Lease<'_>, CacheError> {
        self.0.lease()
    }

    /// Turns the buffer into a lease that frees it when it and its slices are dropped.
    pub fn into_lease(self) -> Result<OwnedLease, CacheError> {
        self.0.into_lease()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is ours and initialised, and the pool's keys let no peer write it.
        unsafe { std::slice::from_raw_parts(self.0.address(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.0.address(), self.0.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// It copies nothing.
impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}
