//! A set of numbers that finds a member's neighbours in constant time.

use core::hint::select_unpredictable;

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

    #[inline(always)]
    pub(crate) fn insert(&mut self, mut bit: u32) {
        for level in 0..LEVELS {
            let start = self.levels[level];
            let old = self.words.word(start + bit / W::BITS);
            self.words.set_word(start + bit / W::BITS, old | 1 << (bit % W::BITS));
            if old != 0 {
                return;
            }
            bit /= W::BITS;
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, mut bit: u32) {
        for level in 0..LEVELS {
            let start = self.levels[level];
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

    /// The members on both sides of `bit`, with `bit` itself for none below.
    #[inline(always)]
    pub(crate) fn around(&self, bit: u32) -> Option<(u32, u32)> {
        let (low, high) = (bit % W::BITS, bit / W::BITS % W::BITS);
        let (own, above) = (self.word(0, bit), self.word(1, bit / W::BITS));
        // Whether it is in the same word is a coin toss, so both cases take the same steps.
        let near = |own: u64, above: u64, nearest: fn(u64) -> u32| {
            let others = select_unpredictable(own == 0, above, 1 << high);
            (others != 0).then(|| {
                let first = (bit / W::BITS - high + nearest(others)) * W::BITS;
                first + nearest(select_unpredictable(own == 0, self.word(0, first), own))
            })
        };
        let before = near(own & !(!0 << low), above & !(!0 << high), |it| (it | 1).ilog2());
        let after = near(own & !1 << low, above & !1 << high, u64::trailing_zeros);
        Some((
            before.or_else(|| self.before(bit)).unwrap_or(bit),
            after.or_else(|| self.after(bit))?,
        ))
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
