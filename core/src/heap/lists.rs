//! Two-level segregated lists: which of them a size belongs to, and which are not empty.

/// Lists for each power of two.
const FINE: usize = 32;
/// Enough for 2^32 granules.
const COARSE: usize = 28;

pub(super) struct Lists {
    /// Bit `c` says whether `fine[c]` has any bit set.
    coarse: u32,
    fine: [u32; COARSE],
    heads: [u32; COARSE * FINE],
}

/// The list for blocks of `len` granules. Below 64, each length has its own.
#[inline]
pub(super) fn list_of(len: u32) -> usize {
    let shift = (len | FINE as u32).ilog2() - FINE.ilog2();
    shift as usize * FINE + (len >> shift) as usize
}

impl Lists {
    pub(super) const EMPTY: Self = Self { coarse: 0, fine: [0; COARSE], heads: [0; COARSE * FINE] };

    #[inline]
    pub(super) fn head(&self, list: usize) -> u32 {
        self.heads[list]
    }

    /// A head of 0 makes the list empty.
    #[inline]
    pub(super) fn set_head(&mut self, list: usize, head: u32) {
        let with_bit =
            |word: u32, bit: usize, is_set: bool| word & !(1 << bit) | u32::from(is_set) << bit;
        let row = list / FINE;
        self.heads[list] = head;
        self.fine[row] = with_bit(self.fine[row], list % FINE, head != 0);
        self.coarse = with_bit(self.coarse, row, self.fine[row] != 0);
    }

    /// The first list from `list` on that is not empty.
    #[inline]
    pub(super) fn first_from(&self, list: usize) -> Option<usize> {
        let mut row = list / FINE;
        let mut fine = self.fine.get(row)? & !0 << (list % FINE);
        if fine == 0 {
            row = (self.coarse & !1 << row).trailing_zeros() as usize;
            fine = *self.fine.get(row)?;
        }
        Some(row * FINE + fine.trailing_zeros() as usize)
    }

    pub(super) fn iter_from(&self, list: usize) -> impl Iterator<Item = usize> {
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
