//! Two-level segregated lists: which of them a size belongs to, and which are not empty.

use super::words::Words;

/// Lists for each power of two.
const FINE: usize = 32;
/// Enough for 2^32 granules.
const COARSE: usize = 28;

const HEADS: u32 = 1 + COARSE as u32;
pub(crate) const LIST_WORDS: usize = HEADS as usize + COARSE * FINE;

/// The heads of the free lists. In words of 32 bits: a bit for each row that is not empty, for each
/// row a bit for each such list, and the head of each list.
pub(crate) struct Lists<W>(pub(crate) W);

/// The list for blocks of `len` granules. Below 64, each length has its own.
#[inline]
pub(crate) fn list_of(len: u32) -> usize {
    let shift = (len | FINE as u32).ilog2() - FINE.ilog2();
    shift as usize * FINE + (len >> shift) as usize
}

impl<W: Words> Lists<W> {
    #[inline]
    pub(crate) fn head(&self, list: usize) -> u32 {
        self.0.word(HEADS + list as u32) as u32
    }

    #[inline]
    fn row(&self, row: usize) -> Option<u64> {
        (row < COARSE).then(|| self.0.word(1 + row as u32))
    }

    /// A head of 0 makes the list empty.
    #[inline]
    pub(crate) fn set_head(&mut self, list: usize, head: u32) {
        self.0.set_word(HEADS + list as u32, head.into());
        let mut set_bit = |index: usize, bit: usize, is_set: bool| {
            let word = self.0.word(index as u32) & !(1 << bit) | u64::from(is_set) << bit;
            self.0.set_word(index as u32, word);
            word != 0
        };
        let is_row_in_use = set_bit(1 + list / FINE, list % FINE, head != 0);
        set_bit(0, list / FINE, is_row_in_use);
    }

    /// Gives the list a new head, which is not 0, and returns the old one.
    #[inline]
    pub(crate) fn push(&mut self, list: usize, head: u32) -> u32 {
        let (old, row) = (self.head(list), 1 + (list / FINE) as u32);
        self.0.set_word(HEADS + list as u32, head.into());
        self.0.set_word(row, self.0.word(row) | 1 << (list % FINE));
        self.0.set_word(0, self.0.word(0) | 1 << (list / FINE));
        old
    }

    /// The first list from `list` on that is not empty.
    #[inline]
    pub(crate) fn first_from(&self, list: usize) -> Option<usize> {
        let mut row = list / FINE;
        let mut fine = self.row(row)? & !0 << (list % FINE);
        if fine == 0 {
            row = (self.0.word(0) & !1 << row).trailing_zeros() as usize;
            fine = self.row(row).filter(|&fine| fine != 0)?;
        }
        Some(row * FINE + fine.trailing_zeros() as usize)
    }

    pub(crate) fn iter_from(&self, list: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(self.first_from(list), |&list| self.first_from(list + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_rise_with_length_and_skip_none() {
        for len in (1..1 << 22).chain(u32::MAX - 99..u32::MAX) {
            assert!(list_of(len + 1) - list_of(len) <= 1);
        }
        assert_eq!(
            [list_of(1), list_of(63), list_of(65), list_of(u32::MAX)],
            [1, 63, 64, COARSE * FINE - 1]
        );
    }
}
