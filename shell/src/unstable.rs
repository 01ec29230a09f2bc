//! The parts that only pindown's C library uses. They may change in any release.

use pindown_core::unstable::HitLayout;

pub use crate::transfer::Transfer;
use crate::{Context, Error, SymmetricHeap, readers};

/// What the hit that C programs inline reads: the first rail's cache, and the directory of threads.
pub fn hit_layout(context: &Context) -> (HitLayout, usize) {
    (HitLayout::of(context.caches.first()), readers::directory())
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
