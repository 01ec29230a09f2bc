//! The array that a bitmap or a set of lists lives in: private, or shared between processes.

use super::table::Table;

pub(crate) trait Words {
    /// In one word: 32 or 64.
    const BITS: u32;

    fn word(&self, index: u32) -> u64;

    fn set_word(&mut self, index: u32, value: u64);
}

impl Words for Table<u64> {
    const BITS: u32 = 64;

    #[inline(always)]
    fn word(&self, index: u32) -> u64 {
        self[index as usize]
    }

    #[inline(always)]
    fn set_word(&mut self, index: u32, value: u64) {
        self[index as usize] = value;
    }
}

impl<const N: usize> Words for [u32; N] {
    const BITS: u32 = 32;

    #[inline(always)]
    fn word(&self, index: u32) -> u64 {
        self[index as usize].into()
    }

    #[inline(always)]
    fn set_word(&mut self, index: u32, value: u64) {
        self[index as usize] = value as u32;
    }
}
