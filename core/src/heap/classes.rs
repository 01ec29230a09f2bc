//! Size classes: steps of 16 bytes up to 256, and then eight to each power of two.

use super::MIN_ALIGN;

pub(crate) const CLASSES: usize = 80;
pub(crate) const LARGEST: usize = size_of_class(CLASSES - 1);

#[inline]
pub(crate) const fn size_of_class(class: usize) -> usize {
    if class < 16 { (class + 1) * MIN_ALIGN } else { (class % 8 + 9) << (class / 8 + 3) }
}

/// A table, since counting leading zeros is slow on some processors.
static BY_SIZE: [u8; LARGEST / MIN_ALIGN] = {
    let (mut table, mut index, mut class) = ([0; LARGEST / MIN_ALIGN], 0, 0);
    while index < table.len() {
        class += (size_of_class(class) <= index * MIN_ALIGN) as usize;
        table[index] = class as u8;
        index += 1;
    }
    table
};

/// The smallest class that holds `size` bytes and is a multiple of `align`, a power of two.
/// There is none for 0.
#[inline]
pub(crate) fn class_for(size: usize, align: usize) -> Option<usize> {
    BY_SIZE
        .get((size.wrapping_sub(1) | align.wrapping_sub(1)) / MIN_ALIGN)
        .map(|&class| usize::from(class))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_and_alignment_gets_the_smallest_class_that_suits() {
        for align in (0..=17).map(|shift| 1 << shift) {
            for size in 1..=LARGEST + 1 {
                let suits = |&class: &usize| {
                    size_of_class(class) >= size && size_of_class(class).is_multiple_of(align)
                };
                assert_eq!(class_for(size, align), (0..CLASSES).find(suits), "{size} {align}");
            }
        }
        assert_eq!((class_for(0, 1), class_for(usize::MAX, 1), LARGEST), (None, None, 65_536));
    }

    #[test]
    fn a_class_wastes_at_most_an_eighth() {
        assert!((1..=LARGEST).all(|size| {
            class_for(size, 1).is_some_and(|class| size_of_class(class) - size < (size / 8).max(16))
        }));
    }
}
