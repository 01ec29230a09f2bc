//! Every allocator against one shadow model, which fills and checks the blocks.
#![allow(unsafe_code, reason = "writes into blocks, and hands out raw memory")]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use pindown_core::heap::{Error, Heap, Offset, Strategy};
use pindown_core::{OutOfMemory, Source};

use crate::Script;

/// Every strategy, once.
pub const STRATEGIES: [Strategy; 3] = [Strategy::Bucket, Strategy::Tlsf, Strategy::Buddy];

/// A source with a limit, which checks that everything comes back as it was lent.
#[derive(Debug, Default)]
pub struct Counted {
    /// The most that it lends at one time.
    pub limit: Cell<usize>,
    lent: RefCell<BTreeMap<NonNull<u8>, Layout>>,
}

impl Counted {
    /// One that lends up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), lent: RefCell::default() }
    }

    /// What is lent now.
    pub fn bytes(&self) -> usize {
        self.lent.borrow().values().map(Layout::size).sum()
    }
}

// SAFETY: pieces come zeroed from the global allocator.
unsafe impl Source for Counted {
    fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        let room = self.limit.get().saturating_sub(self.bytes());
        if layout.size() == 0 || layout.size().max(layout.align()) > room {
            return Err(OutOfMemory { bytes: layout.size() });
        }
        // SAFETY: the size is not 0.
        let piece = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).unwrap();
        self.lent.borrow_mut().insert(piece, layout);
        Ok(piece)
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        assert_eq!(self.lent.borrow_mut().remove(&piece), Some(layout));
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(piece.as_ptr(), layout) };
    }
}

#[derive(Clone, Copy)]
struct Shadow {
    size: usize,
    byte: u8,
}

struct Model<'s> {
    heap: Heap<&'s Counted, &'s Counted>,
    live: BTreeMap<Offset, Shadow>,
    /// Every offset that was handed out, in order.
    trace: Vec<Offset>,
}

impl Script<'_> {
    pub(crate) fn size(&mut self) -> usize {
        match self.below(40) {
            0 => self.one_of(&[0, usize::MAX, usize::MAX - 15, isize::MAX as usize, 1 << 30]),
            octave => (256 + self.below(256)) << (octave % 18) >> 8,
        }
    }

    pub(crate) fn alignment(&mut self) -> usize {
        match self.below(8) {
            0 => 1 << self.below(17),
            1 => self.one_of(&[0, 3, 48, 1 << (usize::BITS - 1), 1, 8, 64, 64]),
            _ => 16,
        }
    }
}

impl Model<'_> {
    fn bytes(&mut self, offset: Offset, len: usize) -> &mut [u8] {
        // SAFETY: the heap says that the block is there, and the model is its only user.
        unsafe { std::slice::from_raw_parts_mut(self.heap.address(offset).unwrap().as_ptr(), len) }
    }

    fn check(&mut self, offset: Offset, len: usize, byte: u8) {
        assert!(self.bytes(offset, len).iter().fold(0, |diff, found| diff | found ^ byte) == 0);
    }

    fn adopt(&mut self, offset: Offset, asked: usize, align: usize) {
        let (size, address) =
            (self.heap.usable_size(offset).unwrap(), self.heap.address(offset).unwrap());
        assert!(size >= asked && address.addr().get().is_multiple_of(align.max(16)));
        assert_eq!(self.heap.offset_of(address.addr().get()), Some(offset));
        let end = Offset::new(offset.get() + size as u64);
        let before = self.live.range(..end).next_back();
        assert!(before.is_none_or(|(start, it)| start.get() + it.size as u64 <= offset.get()));
        let last = self.heap.block_at(Offset::new(end.get() - 1)).unwrap();
        assert_eq!((last.offset, last.size), (offset, size));

        let byte = self.trace.len() as u8 | 1;
        self.bytes(offset, size).fill(byte);
        self.live.insert(offset, Shadow { size, byte });
        self.trace.push(offset);
    }

    fn pick(&self, script: &mut Script<'_>) -> Option<(Offset, Shadow)> {
        let index = script.below(self.live.len().clamp(1, 256));
        self.live.iter().nth(index).map(|(&offset, &shadow)| (offset, shadow))
    }

    fn free(&mut self, offset: Offset) {
        let shadow = self.live.remove(&offset).unwrap();
        self.check(offset, shadow.size, shadow.byte);
        assert_eq!(self.heap.free(offset), Ok(()));
        // A peer may write free blocks too.
        self.bytes(offset, shadow.size).fill(0xFE);
        assert_eq!(self.heap.free(offset), Err(Error::NotAllocated));
    }

    fn step(&mut self, script: &mut Script<'_>, metadata: &Counted) {
        let (size, align, picked) = (script.size(), script.alignment(), self.pick(script));
        let refused =
            |error| assert_eq!(matches!(error, Error::Alignment { .. }), !align.is_power_of_two());
        match (script.below(16), picked) {
            (0..4, Some((offset, _))) => self.free(offset),
            (4..7, Some((offset, shadow))) => match self.heap.reallocate(offset, size, align) {
                Ok(new) => {
                    self.live.remove(&offset);
                    self.check(new, shadow.size.min(size), shadow.byte);
                    self.adopt(new, size, align);
                }
                Err(error) => {
                    refused(error);
                    self.check(offset, shadow.size, shadow.byte);
                }
            },
            (7, Some((offset, shadow))) => {
                let inside = Offset::new(offset.get() + 1 + (size % (shadow.size - 1)) as u64);
                assert!(matches!(self.heap.free(inside), Err(Error::Interior { .. })));
                assert!(self.heap.reallocate(inside, 1, 1).is_err());
                assert_eq!(
                    self.heap.free(Offset::new(offset.get() | 1 << 62)),
                    Err(Error::Foreign)
                );
            }
            (8, _) => drop(self.heap.trim()),
            (9, _) => metadata.limit.set(if script.below(4) == 0 { 0 } else { usize::MAX }),
            _ => {
                for _ in 0..script.one_of(&[1, 1, 1, 1, 1, 3, 70]) {
                    self.heap
                        .allocate(size, align)
                        .map_or_else(refused, |offset| self.adopt(offset, size, align));
                }
            }
        }
    }
}

fn replay(strategy: Strategy, bytes: &[u8]) -> Vec<Offset> {
    let mut script = Script(bytes);
    let (source, metadata) =
        (Counted::new(script.one_of(&[20_000, 300_000, 2 << 20])), Counted::new(usize::MAX));
    let heap =
        Heap::new(strategy, &source, &metadata, script.one_of(&[1, 12_288, 100_000, 1 << 20]));
    let mut model = Model { heap, live: BTreeMap::new(), trace: Vec::new() };
    while !script.is_over() {
        model.step(&mut script, &metadata);
        assert_eq!(model.heap.audit(), Ok(()));
        let expected = model.live.iter().map(|(&offset, shadow)| (offset, shadow.size));
        assert!(model.heap.blocks().map(|block| (block.offset, block.size)).eq(expected));
        let statistics = model.heap.statistics();
        assert_eq!(
            (statistics.segment_bytes, statistics.blocks),
            (source.bytes(), model.live.len())
        );
    }

    while let Some(&offset) = model.live.keys().next() {
        model.free(offset);
    }
    let held = source.bytes();
    assert_eq!((model.heap.trim(), source.bytes()), (held, 0));
    drop(model.heap);
    assert_eq!(metadata.bytes(), 0);
    model.trace
}

/// Replays `bytes` twice, which has to give the same offsets.
pub fn check(strategy: Strategy, bytes: &[u8]) {
    assert_eq!(replay(strategy, bytes), replay(strategy, bytes));
}
