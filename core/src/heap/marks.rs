//! Two bytes for each cache line at which a block may start, found from its address with no lock.
//!
//! ```text
//! address ─ 2 MiB unit ─▶ table ─▶ leaf ─▶ leaf     a chain, which below 8 GiB has one leaf
//! ```
//!
//! A unit has a leaf only while a block starts in it. Leaves are reused and never freed, so a search
//! that races with a change reads only leaves. At worst it finds nothing, and then takes the lock.
#![allow(unsafe_code, reason = "owns raw memory")]

use core::alloc::Layout;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::sync::AtomicU16;
use crate::{OutOfMemory, Source, Storage};

/// Blocks are whole cache lines, so that a device and the processor never share one.
pub(super) const LINE: usize = 64;
const UNIT: usize = 2 << 20;
const CHAINS: usize = 1 << 12;
/// The bits of an address that number its line within its unit.
const LINE_BITS: usize = UNIT - LINE;

/// Links are stored with release and loaded with acquire, so that a leaf is zeroed before it is
/// looked at. The rest is relaxed: whoever has a block has it from after its leaf was entered.
#[repr(C)]
struct Leaf {
    /// The unit's first address. In a spare leaf it has one of `LINE_BITS`, and so matches nothing.
    unit: AtomicUsize,
    next: AtomicPtr<Leaf>,
    /// How many blocks start in it.
    blocks: AtomicUsize,
    marks: [AtomicU16; UNIT / LINE],
}

/// The calls that change it need a lock round them.
pub(super) struct Marks<'s> {
    chains: &'s [AtomicPtr<Leaf>; CHAINS],
    spares: AtomicPtr<Leaf>,
}

impl<'s> Marks<'s> {
    pub(super) const STORAGE_BYTES: usize = Storage::bytes_for::<AtomicPtr<Leaf>>(CHAINS);

    pub(super) fn new(storage: &mut Storage<'s>) -> Option<Self> {
        Some(Self { chains: storage.take(CHAINS)?.first_chunk()?, spares: AtomicPtr::default() })
    }

    #[inline]
    fn follow(&self, link: &AtomicPtr<Leaf>) -> Option<&Leaf> {
        // SAFETY: a leaf lasts until `release`, which borrows all of this.
        unsafe { link.load(Acquire).as_ref() }
    }

    /// The leaf of the line that starts at `address`, and the link that leads to it.
    #[inline]
    fn find(&self, address: usize) -> Option<(&AtomicPtr<Leaf>, &Leaf)> {
        let mut link = &self.chains[address / UNIT % CHAINS];
        loop {
            let leaf = self.follow(link)?;
            if leaf.unit.load(Relaxed) == address & !LINE_BITS {
                return Some((link, leaf));
            }
            core::hint::cold_path();
            link = &leaf.next;
        }
    }

    /// The mark of the line that starts at `address`, if a block starts in its unit.
    #[inline]
    pub(super) fn get(&self, address: usize) -> Option<&AtomicU16> {
        self.find(address).map(|(_, leaf)| &leaf.marks[address % UNIT / LINE])
    }

    /// Counts a block at `address`, which is the start of a line, and returns its mark.
    pub(super) fn enter(
        &self,
        address: usize,
        source: &dyn Source,
    ) -> Result<&AtomicU16, OutOfMemory> {
        let leaf = match self.find(address) {
            Some((_, leaf)) => leaf,
            None => {
                let leaf = match self.follow(&self.spares) {
                    Some(spare) => unlink(&self.spares, spare),
                    // SAFETY: zeros are a valid leaf, and it lasts until `release`.
                    None => unsafe { source.acquire(Layout::new::<Leaf>())?.cast().as_ref() },
                };
                link(&self.chains[address / UNIT % CHAINS], leaf, address & !(UNIT - 1))
            }
        };
        leaf.blocks.store(leaf.blocks.load(Relaxed) + 1, Relaxed);
        Ok(&leaf.marks[address % UNIT / LINE])
    }

    /// Sets the mark of the block at `address` to 0, and returns whether it was its unit's last.
    pub(super) fn leave(&self, address: usize) -> bool {
        let Some((place, leaf)) = self.find(address) else { return false };
        leaf.marks[address % UNIT / LINE].store(0, Relaxed);
        let left = leaf.blocks.load(Relaxed) - 1;
        leaf.blocks.store(left, Relaxed);
        if left == 0 {
            link(&self.spares, unlink(place, leaf), LINE);
        }
        left == 0
    }

    /// Gives every leaf back.
    ///
    /// # Safety
    /// They all came from `source`.
    pub(super) unsafe fn release(&mut self, source: &dyn Source) {
        for head in self.chains.iter().chain([&self.spares]) {
            while let Some(leaf) = NonNull::new(head.load(Acquire)) {
                // SAFETY: the caller's promise, and the leaf is then unreachable.
                unsafe {
                    unlink(head, leaf.as_ref());
                    source.release(leaf.cast(), Layout::new::<Leaf>());
                }
            }
        }
    }
}

fn link<'l>(head: &AtomicPtr<Leaf>, leaf: &'l Leaf, unit: usize) -> &'l Leaf {
    leaf.unit.store(unit, Relaxed);
    leaf.next.store(head.load(Acquire), Release);
    head.store(ptr::from_ref(leaf).cast_mut(), Release);
    leaf
}

fn unlink<'l>(place: &AtomicPtr<Leaf>, leaf: &'l Leaf) -> &'l Leaf {
    place.store(leaf.next.load(Acquire), Release);
    leaf
}

#[cfg(all(test, target_pointer_width = "64", not(loom)))]
#[expect(clippy::unwrap_used, reason = "a test")]
mod tests {
    extern crate std;

    use super::*;

    #[test]
    fn units_that_share_a_chain_keep_their_own_marks_and_leaves_are_reused() {
        let uninit = |len| std::vec![core::mem::MaybeUninit::uninit(); len];
        let (mut table, mut memory) = (uninit(Marks::STORAGE_BYTES), uninit(3 * 66_000));
        let (marks, arena) =
            (Marks::new(&mut Storage::new(&mut table)).unwrap(), crate::Arena::new(&mut memory));
        let [a, b, c, d] = [1, 2, 3, 4].map(|turn| turn * CHAINS * UNIT + 5 * LINE);
        for (address, mark) in [(a, 1), (b, 2), (c, 3), (b + LINE, 4)] {
            marks.enter(address, &arena).unwrap().store(mark, Relaxed);
        }
        assert!(marks.enter(d, &arena).is_err() && marks.get(a + 1).is_none());
        assert_eq!([b + LINE, b].map(|it| marks.leave(it)), [false, true]);
        assert!(marks.enter(d, &arena).is_ok());
        let read = [a, b, c, d].map(|it| marks.get(it).map(|mark| mark.load(Relaxed)));
        assert_eq!(read, [Some(1), None, Some(3), Some(0)]);
    }
}
