//! A set of numbers that finds a member's neighbours in constant time.

use bytemuck::Zeroable;

use super::words::Words;

/// Enough for 2^32 bits in words of 32.
const LEVELS: usize = 7;

/// Where each level starts among the words.
pub(crate) type Levels = [u32; LEVELS];

/// Each bit of a level says whether a word of the level below has any bit set. The first number
/// and the last are always members, so that every search finds one.
#[derive(Zeroable)]
pub(crate) struct Bitmap<W> {
    pub(crate) words: W,
    pub(crate) levels: Levels,
}

impl<W: Words> Bitmap<W> {
    /// The levels for the numbers up to `last`, and how many words they take.
    pub(crate) fn shape(last: u32) -> (Levels, u32) {
        let (mut levels, mut total, mut highest) = ([0; LEVELS], 0, last);
        for start in &mut levels {
            highest /= W::BITS;
            (*start, total) = (total, total + highest + 1);
        }
        (levels, total)
    }

    #[inline]
    fn word(&self, level: usize, bit: u32) -> u64 {
        self.words.word(self.levels[level] + bit / W::BITS)
    }

    #[inline]
    pub(crate) fn contains(&self, bit: u32) -> bool {
        self.word(0, bit) >> (bit % W::BITS) & 1 == 1
    }

    #[inline]
    pub(crate) fn insert(&mut self, mut bit: u32) {
        for start in self.levels {
            let old = self.words.word(start + bit / W::BITS);
            self.words.set_word(start + bit / W::BITS, old | 1 << (bit % W::BITS));
            if old != 0 {
                return;
            }
            bit /= W::BITS;
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, mut bit: u32) {
        for start in self.levels {
            let new = self.words.word(start + bit / W::BITS) & !(1 << (bit % W::BITS));
            self.words.set_word(start + bit / W::BITS, new);
            if new != 0 {
                return;
            }
            bit /= W::BITS;
        }
    }

    /// The lowest member above `bit`.
    #[inline]
    pub(crate) fn after(&self, bit: u32) -> Option<u32> {
        self.search(bit, |place| !1 << place, |word| (word != 0).then(|| word.trailing_zeros()))
    }

    /// The highest member below `bit`.
    #[inline]
    pub(crate) fn before(&self, bit: u32) -> Option<u32> {
        self.search(bit, |place| !(!0 << place), u64::checked_ilog2)
    }

    /// Climbs until a word has a bit on the wanted side, and descends along the nearest bits.
    #[inline(always)]
    fn search(
        &self,
        mut bit: u32,
        side: impl Fn(u32) -> u64,
        nearest: impl Fn(u64) -> Option<u32>,
    ) -> Option<u32> {
        for top in 0..LEVELS {
            if let Some(place) = nearest(self.word(top, bit) & side(bit % W::BITS)) {
                return (0..top).rev().try_fold(bit - bit % W::BITS + place, |bit, level| {
                    let first = bit.checked_mul(W::BITS)?;
                    Some(first + nearest(self.word(level, first))?)
                });
            }
            bit /= W::BITS;
        }
        None
    }
}
