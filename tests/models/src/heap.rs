//! Every allocator against one shadow model, which fills and checks the blocks.
#![allow(unsafe_code, reason = "writes into blocks, and hands out raw memory")]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use pindown_core::heap::{Error, Heap, Offset, Strategy};
use pindown_core::{OutOfMemory, Source};

use crate::{Audits, Script};

/// Every strategy, once.
pub const STRATEGIES: [Strategy; 3] = [Strategy::Bucket, Strategy::Tlsf, Strategy::Buddy];

/// A source with a limit, which checks that everything comes back as it was lent.
#[derive(Debug, Default)]
pub struct Counted {
    /// The most that it lends at one time.
    pub limit: Cell<usize>,
    lent: RefCell<BTreeMap<NonNull<u8>, Layout>>,
    bytes: Cell<usize>,
}

impl Counted {
    /// One that lends up to `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), ..Self::default() }
    }

    /// What is lent now.
    pub fn bytes(&self) -> usize {
        self.bytes.get()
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
        self.bytes.set(self.bytes() + layout.size());
        Ok(piece)
    }

    unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
        assert_eq!(self.lent.borrow_mut().remove(&piece), Some(layout));
        self.bytes.set(self.bytes() - layout.size());
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(piece.as_ptr(), layout) };
    }
}

#[derive(Clone, Copy)]
struct Shadow {
    size: usize,
    byte: u8,
}

type CountedHeap<'s> = Heap<&'s Counted, &'s Counted>;

/// Something that may change a heap.
#[derive(Clone, Copy, Debug)]
enum Call {
    Allocate { size: usize, align: usize },
    Reallocate { offset: Offset, size: usize, align: usize },
    Free(Offset),
    Trim,
    LimitMetadata(usize),
}

/// The block that a call gave, if it is one that gives a block.
type Outcome = Result<Option<Offset>, Error>;

impl Call {
    fn make(self, heap: &mut CountedHeap<'_>, metadata: &Counted) -> Outcome {
        match self {
            Self::Allocate { size, align } => return heap.allocate(size, align).map(Some),
            Self::Reallocate { offset, size, align } => {
                return heap.reallocate(offset, size, align).map(Some);
            }
            Self::Free(offset) => heap.free(offset)?,
            Self::Trim => _ = heap.trim(),
            Self::LimitMetadata(bytes) => metadata.limit.set(bytes),
        }
        Ok(None)
    }
}

struct Model<'s> {
    heap: CountedHeap<'s>,
    metadata: &'s Counted,
    live: BTreeMap<Offset, Shadow>,
    /// Every call so far, in order.
    trace: Vec<(Call, Outcome)>,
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
    fn call(&mut self, call: Call) -> Outcome {
        let outcome = call.make(&mut self.heap, self.metadata);
        self.trace.push((call, outcome));
        outcome
    }

    fn bytes(&mut self, offset: Offset, len: usize) -> &mut [u8] {
        // SAFETY: the heap says that the block is there, and the model is its only user.
        unsafe { std::slice::from_raw_parts_mut(self.heap.address(offset).unwrap().as_ptr(), len) }
    }

    fn check(&mut self, offset: Offset, len: usize, byte: u8) {
        // Comparing the block with itself is one `memcmp`. A fuzzer would trace each turn of a loop.
        let bytes = self.bytes(offset, len);
        assert!(len == 0 || bytes[0] == byte && bytes[1..] == bytes[..len - 1]);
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

        let byte = (2 * self.trace.len() + 1) as u8;
        self.bytes(offset, size).fill(byte);
        self.live.insert(offset, Shadow { size, byte });
    }

    fn pick(&self, choice: usize) -> (Offset, Shadow) {
        let (&offset, &shadow) = self.live.iter().nth(choice % self.live.len()).unwrap();
        (offset, shadow)
    }

    fn free(&mut self, offset: Offset) {
        let shadow = self.live.remove(&offset).unwrap();
        self.check(offset, shadow.size, shadow.byte);
        assert_eq!(self.call(Call::Free(offset)), Ok(None));
        // A peer may write free blocks too.
        self.bytes(offset, shadow.size).fill(0xFE);
        assert_eq!(self.heap.free(offset), Err(Error::NotAllocated));
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let (size, align, choice) = (script.size(), script.alignment(), script.below(256));
        let refused =
            |error| assert_eq!(matches!(error, Error::Alignment { .. }), !align.is_power_of_two());
        let has_blocks = !self.live.is_empty();
        match script.below(16) {
            0..4 if has_blocks => self.free(self.pick(choice).0),
            4..7 if has_blocks => {
                let (offset, shadow) = self.pick(choice);
                match self.call(Call::Reallocate { offset, size, align }).map(Option::unwrap) {
                    Ok(new) => {
                        self.live.remove(&offset);
                        self.check(new, shadow.size.min(size), shadow.byte);
                        self.adopt(new, size, align);
                    }
                    Err(error) => {
                        refused(error);
                        self.check(offset, shadow.size, shadow.byte);
                    }
                }
            }
            7 if has_blocks => {
                let (offset, shadow) = self.pick(choice);
                let inside = Offset::new(offset.get() + 1 + (size % (shadow.size - 1)) as u64);
                assert!(matches!(self.heap.free(inside), Err(Error::Interior { .. })));
                assert!(self.heap.reallocate(inside, 1, 1).is_err());
                assert_eq!(
                    self.heap.free(Offset::new(offset.get() | 1 << 62)),
                    Err(Error::Foreign)
                );
            }
            8 => _ = self.call(Call::Trim),
            9 => _ = self.call(Call::LimitMetadata(script.one_of(&[0, !0, !0, !0]))),
            _ => {
                for _ in 0..script.one_of(&[1, 1, 1, 1, 1, 3, 70]) {
                    match self.call(Call::Allocate { size, align }) {
                        Ok(offset) => self.adopt(offset.unwrap(), size, align),
                        Err(error) => return refused(error),
                    }
                }
            }
        }
    }

    /// Checks all of the heap's metadata, for consistency and against the shadow.
    fn audit(&self) {
        assert_eq!(self.heap.audit(), Ok(()));
        let expected = self.live.iter().map(|(&offset, shadow)| (offset, shadow.size));
        assert!(self.heap.blocks().map(|block| (block.offset, block.size)).eq(expected));
        let statistics = self.heap.statistics();
        assert_eq!(
            (statistics.segment_bytes, statistics.blocks),
            (self.heap.source().bytes(), self.live.len())
        );
    }
}

fn replay(strategy: Strategy, bytes: &[u8], audits: Audits) {
    let mut script = Script(bytes);
    let limit = script.one_of(&[20_000, 300_000, 2 << 20]);
    let growth = script.one_of(&[1, 12_288, 100_000, 1 << 20]);
    let (source, metadata) = (Counted::new(limit), Counted::new(usize::MAX));
    let heap = Heap::new(strategy, &source, &metadata, growth);
    let mut model = Model { heap, metadata: &metadata, live: BTreeMap::new(), trace: Vec::new() };
    while !script.is_over() {
        model.step(&mut script);
        if audits.is_due(&script) {
            model.audit();
        }
    }

    // The same calls have to give the same offsets in other memory.
    let (other_source, other_metadata) = (Counted::new(limit), Counted::new(usize::MAX));
    let mut other = Heap::new(strategy, &other_source, &other_metadata, growth);
    for &(call, outcome) in &model.trace {
        assert_eq!(call.make(&mut other, &other_metadata), outcome, "{call:?}");
    }

    while let Some(&offset) = model.live.keys().next() {
        model.free(offset);
    }
    let held = source.bytes();
    assert_eq!((model.heap.trim(), source.bytes()), (held, 0));
    drop(model);
    assert_eq!(metadata.bytes(), 0);
}

/// Replays `bytes`, and audits the whole heap after every step.
pub fn check(strategy: Strategy, bytes: &[u8]) {
    replay(strategy, bytes, Audits::AfterEveryStep);
}

/// Replays `bytes` with one audit at the end, which suits a fuzzer.
pub fn check_briskly(strategy: Strategy, bytes: &[u8]) {
    replay(strategy, bytes, Audits::AtTheEnd);
}
