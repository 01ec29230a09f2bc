//! Naive models that the property tests and the fuzzers check the core against.
//!
//! Each takes any bytes, reads them as a list of operations, and panics on a difference.

#![deny(unsafe_code)]

pub mod address_space;
pub mod cache;
pub mod descriptors;
pub mod device_memory;
pub mod heap;
#[cfg(target_pointer_width = "64")]
pub mod parsers;
#[cfg(target_pointer_width = "64")]
pub mod pool;
#[cfg(target_pointer_width = "64")]
pub mod proc_files;
pub mod rails;
pub mod rig;
pub mod shared;
pub mod tree;

/// When a model checks all of a heap's metadata, which costs far more than a step does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Audits {
    AfterEveryStep,
    /// A script can end after any step, so a fuzzer can still have any state audited.
    AtTheEnd,
}

impl Audits {
    fn is_due(self, script: &Script<'_>) -> bool {
        self == Self::AfterEveryStep || script.is_over()
    }
}

/// Bytes, read as choices. It gives zeros once they run out.
struct Script<'b>(&'b [u8]);

impl Script<'_> {
    fn is_over(&self) -> bool {
        self.0.is_empty()
    }

    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// `bound` is at most 256.
    fn below(&mut self, bound: usize) -> usize {
        usize::from(self.byte()) % bound
    }

    fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
