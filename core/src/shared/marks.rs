//! A word for each granule, which says what the block that starts there is, and whose.
//!
//! Loads acquire and stores release. So one owner's use of a block comes before the next one's, and whoever sees an
//! owner here sees that it has attached.

use super::{Owner, SLOTS};
use crate::sync::{AcqRel, Acquire, AtomicU8, AtomicU32, Relaxed, Release};

/// The state of a block in the low byte, and its owner above that. From 1 to `CLASSES`, the state is: allocated, of
/// the class below that number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mark(u32);

const UNCLASSED: u8 = 127;
/// Added to a class's state: the block belongs to whoever changes the mark first.
const SPARE: u8 = 128;

impl Mark {
    /// No block, a free one, or one that the holder of the lock is working on.
    pub(super) const NONE: Self = Self(0);

    #[inline(always)]
    pub(super) fn allocated(class: Option<usize>, owner: Owner) -> Self {
        Self(class.map_or(UNCLASSED.into(), |class| class as u32 + 1)).given_to(owner)
    }

    #[inline(always)]
    pub(super) fn spare(class: usize) -> Self {
        Self(u32::from(SPARE) + class as u32 + 1)
    }

    #[inline(always)]
    pub(super) fn given_to(self, owner: Owner) -> Self {
        Self(self.0 & 0xFF | owner.to_bits() << 8)
    }

    pub(super) fn owner(self) -> Owner {
        Owner::from_bits(self.0 >> 8)
    }

    pub(super) fn is_allocated(self) -> bool {
        (1..SPARE).contains(&(self.0 as u8))
    }

    pub(super) fn is_unclassed(self) -> bool {
        self.0 as u8 == UNCLASSED
    }

    /// Its class if it is allocated and has one, and otherwise a higher number.
    #[inline(always)]
    pub(super) fn class(self) -> usize {
        usize::from(self.0 as u8).wrapping_sub(1)
    }

    /// The mark that it would have if it were not spare.
    pub(super) fn taken(self) -> Self {
        Self(self.0 & !u32::from(SPARE))
    }
}

/// A segment has either `wide` marks, or the `narrow` ones of version 1, whose blocks are all the pool's.
pub(super) struct Marks<'s> {
    wide: &'s [AtomicU32],
    narrow: &'s [AtomicU8],
    /// The process id of each slot's last holder. Relaxed: it is only shown.
    pub(super) processes: &'s [AtomicU32],
}

impl<'s> Marks<'s> {
    pub(super) fn with_owners(words: &'s [AtomicU32]) -> Self {
        let (wide, processes) = words.split_at(words.len().saturating_sub(SLOTS as usize));
        Self { wide, narrow: &[], processes }
    }

    pub(super) fn without_owners(narrow: &'s [AtomicU8]) -> Self {
        Self { wide: &[], narrow, processes: &[] }
    }

    #[inline(always)]
    pub(super) fn get(&self, granule: u32) -> Mark {
        let narrow = || (core::hint::cold_path(), self.narrow.get(granule as usize)).1;
        let wide = self.wide.get(granule as usize).map(|it| it.load(Acquire));
        Mark(wide.or_else(|| narrow().map(|it| it.load(Acquire).into())).unwrap_or(0))
    }

    #[inline(always)]
    pub(super) fn set(&self, granule: u32, Mark(mark): Mark) {
        match self.wide.get(granule as usize) {
            Some(it) => it.store(mark, Release),
            None => {
                _ = self.narrow.get(granule as usize).inspect(|it| it.store(mark as u8, Release))
            }
        }
    }

    #[inline(always)]
    pub(super) fn change(&self, granule: u32, Mark(old): Mark, Mark(new): Mark) -> bool {
        let narrow =
            |it: &AtomicU8| it.compare_exchange(old as u8, new as u8, AcqRel, Relaxed).is_ok();
        match self.wide.get(granule as usize) {
            Some(it) => it.compare_exchange(old, new, AcqRel, Relaxed).is_ok(),
            None => self.narrow.get(granule as usize).is_some_and(narrow),
        }
    }
}
