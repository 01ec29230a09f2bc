//! A set of numbers that finds a member's neighbours in constant time.

use super::table::Table;
use crate::{OutOfMemory, Source};

/// Enough for 2^32 bits.
const LEVELS: usize = 6;

/// Each bit of a level says whether a word of the level below has any bit set.
pub(super) struct Bitmap {
    pub(super) words: Table<u64>,
    /// Where each level starts in `words`.
    levels: [u32; LEVELS],
}

impl Bitmap {
    pub(super) const EMPTY: Self = Self { words: Table::EMPTY, levels: [0; LEVELS] };

    /// Makes room for the numbers up to `last`, and adds 0 and `last`. Those two stay, so that
    /// every search ends.
    pub(super) fn init(&mut self, source: &dyn Source, last: u32) -> Result<(), OutOfMemory> {
        let (mut total, mut highest) = (0, last);
        for start in &mut self.levels {
            highest /= 64;
            (*start, total) = (total, total + highest + 1);
        }
        self.words.reserve(source, total as usize, 0)?;
        self.insert(0);
        self.insert(last);
        Ok(())
    }

    #[inline]
    fn word(&self, level: usize, bit: u32) -> u64 {
        self.words[(self.levels[level] + bit / 64) as usize]
    }

    #[inline]
    pub(super) fn contains(&self, bit: u32) -> bool {
        self.word(0, bit) >> (bit % 64) & 1 == 1
    }

    #[inline]
    pub(super) fn insert(&mut self, mut bit: u32) {
        for start in self.levels {
            let word = &mut self.words[(start + bit / 64) as usize];
            if core::mem::replace(word, *word | 1 << (bit % 64)) != 0 {
                return;
            }
            bit /= 64;
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, mut bit: u32) {
        for start in self.levels {
            let word = &mut self.words[(start + bit / 64) as usize];
            *word &= !(1 << (bit % 64));
            if *word != 0 {
                return;
            }
            bit /= 64;
        }
    }

    /// The lowest member above `bit`, which is below the last.
    #[inline]
    pub(super) fn after(&self, bit: u32) -> u32 {
        self.search(bit, |place| !1 << place, u64::trailing_zeros)
    }

    /// The highest member below `bit`, which is above 0.
    #[inline]
    pub(super) fn before(&self, bit: u32) -> u32 {
        self.search(bit, |place| !(!0 << place), |word| 63 - word.leading_zeros())
    }

    /// Climbs until a word has a bit on the wanted side, and descends along the nearest bits.
    #[inline(always)]
    fn search(&self, mut bit: u32, side: impl Fn(u32) -> u64, nearest: impl Fn(u64) -> u32) -> u32 {
        let mut level = 0;
        while self.word(level, bit) & side(bit % 64) == 0 {
            (level, bit) = (level + 1, bit / 64);
        }
        bit = bit & !63 | nearest(self.word(level, bit) & side(bit % 64));
        for level in (0..level).rev() {
            bit = bit * 64 + nearest(self.word(level, bit * 64));
        }
        bit
    }
}
