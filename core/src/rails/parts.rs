//! Where a buffer is cut if it is larger than a region can be.
//!
//! The cuts lie at the multiples of a power of two, so every message in the buffer is cut at the same places.

use crate::cache::Cache;
use crate::{Lock, Registrar, Span};

/// How to cut buffers for a set of rails.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// The largest region that every rail can have, in whole pages.
    pub largest: usize,
    /// The distance between cuts.
    pub size: usize,
    page: usize,
}

impl Parts {
    /// For the rails of these `caches`.
    pub fn new<R: Registrar, L: Lock>(caches: &[Cache<'_, R, L>]) -> Self {
        let page = caches.iter().map(|it| it.page_size().bytes()).max().unwrap_or(1);
        let largest = caches.iter().map(Cache::max_region_bytes).min().unwrap_or(usize::MAX);
        let largest = largest.max(page) / page * page;
        Self { largest, size: 1 << largest.ilog2(), page }
    }

    /// Whether one region can hold `buffer`.
    pub fn fits(&self, buffer: Span) -> bool {
        (buffer.end() - 1) / self.page - buffer.start() / self.page < self.largest / self.page
    }

    /// The parts of `buffer` between the cuts, whether or not it fits.
    pub fn cut(&self, buffer: Span) -> impl ExactSizeIterator<Item = Span> + use<> {
        let size = self.size;
        (buffer.start() / size..(buffer.end() - 1) / size + 1).map(move |number| {
            let (start, end) = (number * size, (number * size).saturating_add(size));
            Span::stored(start.max(buffer.start()), end.min(buffer.end()))
        })
    }
}
