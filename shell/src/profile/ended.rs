//! The ranges whose regions have ended, which tell why a later pin of them misses.

use std::collections::BTreeMap;

use pindown_core::Span;
use pindown_core::unstable::End;

/// Beyond this many, the lowest range is forgotten, and a pin of it counts as a first use.
const MOST: usize = 1 << 18;

/// An amount of memory that regions hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub(crate) bytes: u64,
    pub(crate) regions: u64,
}

#[derive(Clone, Copy, Debug)]
struct Range {
    end: usize,
    why: End,
    /// All that had been evicted before it.
    before: Amount,
}

/// They do not overlap.
#[derive(Debug, Default)]
pub(super) struct Ended {
    by_start: BTreeMap<usize, Range>,
    /// All that has ever been evicted, and what of that has not been registered again.
    evicted: Amount,
    outstanding: Amount,
}

impl Ended {
    pub(super) fn add(&mut self, span: Span, why: End) {
        self.remove(span);
        if self.by_start.len() >= MOST
            && let Some(&lowest) = self.by_start.keys().next()
        {
            self.take(lowest);
        }
        self.put(span.start(), Range { end: span.end(), why, before: self.evicted });
        if let End::Evicted(_) = why {
            self.evicted.bytes += span.len() as u64;
            self.evicted.regions += 1;
        }
    }

    /// Why the region at `address` has ended, and how much more room would have spared it eviction.
    pub(super) fn at(&self, address: usize) -> Option<(End, Amount)> {
        let (_, range) =
            self.by_start.range(..=address).next_back().filter(|(_, it)| address < it.end)?;
        // Both are at least the distinct regions that have gone since, and in a loop they are just that.
        let bytes = self.outstanding.bytes.min(self.evicted.bytes - range.before.bytes);
        let regions = self.outstanding.regions.min(self.evicted.regions - range.before.regions);
        Some((range.why, Amount { bytes, regions }))
    }

    pub(super) fn remove(&mut self, span: Span) {
        while let Some((&start, _)) =
            self.by_start.range(..span.end()).next_back().filter(|(_, it)| it.end > span.start())
            && let Some(range) = self.take(start)
        {
            self.put(start, Range { end: span.start(), ..range });
            self.put(span.end(), range);
        }
    }

    fn put(&mut self, start: usize, range: Range) {
        if start < range.end {
            if let End::Evicted(_) = range.why {
                self.outstanding.bytes += (range.end - start) as u64;
                self.outstanding.regions += 1;
            }
            self.by_start.insert(start, range);
        }
    }

    fn take(&mut self, start: usize) -> Option<Range> {
        self.by_start.remove(&start).inspect(|range| {
            if let End::Evicted(_) = range.why {
                self.outstanding.bytes -= (range.end - start) as u64;
                self.outstanding.regions -= 1;
            }
        })
    }
}
