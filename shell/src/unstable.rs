//! The parts that only pindown's C library uses. They may change in any release.

pub use crate::transfer::Transfer;
use crate::{Context, Error, SymmetricHeap, readers};

/// What the hit that C programs inline reads: the directory of threads, and the first rail's cache.
/// There is no such hit under `check_leases`.
pub fn hit_layout(context: &Context) -> Option<(usize, [usize; 9])> {
    let layout =
        (readers::DIRECTORY.as_ptr().expose_provenance(), context.caches.first().hit_layout());
    context.caches.leased.is_none().then_some(layout)
}

/// Does [`SymmetricHeap::register`] in a PE that may have failed to get a context.
///
/// The other PEs then fail with its reason, and do not wait for it.
pub fn register_or_refuse(
    heap: &mut SymmetricHeap,
    context: Result<&Context, Error>,
) -> Result<(), Error> {
    heap.register_or_refuse(context)
}

/// Does [`SymmetricHeap::translate_remote`], and spares a heap that is not registered the making of an error.
#[inline]
pub fn keys_for(
    heap: &SymmetricHeap,
    address: *const u8,
    len: usize,
    pe: usize,
) -> Option<crate::Remote<'_>> {
    heap.is_registered().then(|| heap.translate_remote(address, len, pe).ok())?
}
