//! The shared heap: against a shadow, stopped after each store, and over arbitrary bytes.
#![allow(unsafe_code, reason = "stands in for shared memory")]

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pindown_core::heap::{self, Strategy};
use pindown_core::shared::{self, Attachment, Error, Heap, Owner};
use pindown_core::{PageSize, Source, Storage};

use crate::heap::{Counted, STRATEGIES};
use crate::rig::reader;
use crate::{Audits, Script};

const BYTES: usize = 256 << 10;
/// All of the metadata lies below this.
const METADATA: usize = 124 << 10;
const ROOT: &str = "a root with a long name";
const LAYOUT: Layout = match Layout::from_size_align(BYTES, 4096) {
    Ok(layout) => layout,
    Err(_) => panic!(),
};

/// A segment, and the processes that have it.
#[derive(Debug)]
pub struct Node {
    source: Counted,
    start: NonNull<u8>,
    held: Cell<u32>,
    first_slot: Cell<u32>,
    /// While it is there, it sees the metadata before each store.
    film: RefCell<Option<Film>>,
}

/// The moments at which a process dies in the middle of a call.
#[derive(Clone, Copy, Debug)]
enum Moments {
    /// Before each store in turn.
    Every,
    /// Before one store, which this number picks. A number below the count of stores picks that one.
    Chosen(usize),
}

impl Script<'_> {
    fn every_moment(&mut self) -> Moments {
        Moments::Every
    }

    fn chosen_moment(&mut self) -> Moments {
        Moments::Chosen(self.below(256) | self.below(256) << 8)
    }
}

/// Copies of the metadata as a death would leave it.
#[derive(Debug)]
struct Film {
    moments: Moments,
    stores: usize,
    frames: Vec<Vec<u8>>,
}

impl Film {
    fn new(moments: Moments) -> Self {
        Self { moments, stores: 0, frames: Vec::new() }
    }

    fn expose(&mut self, metadata: &[u8]) {
        match self.moments {
            Moments::Every => self.frames.push(metadata.to_vec()),
            // The count of stores is not known yet. So the choice is the last store whose number
            // is some low bits of `number`, which takes a few copies and not one for each store.
            Moments::Chosen(number) => {
                if self.stores == number % (self.stores + 1).next_power_of_two() {
                    self.frames = vec![metadata.to_vec()];
                }
            }
        }
        self.stores += 1;
    }
}

/// One process's attachment of a [`Node`].
#[derive(Debug)]
pub struct Process<'n>(&'n Node, u32);

// SAFETY: the node's memory outlives the borrow, and is otherwise used only between a heap's calls.
unsafe impl Attachment for Process<'_> {
    fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.0.start, BYTES)
    }

    fn alignment(&self) -> usize {
        LAYOUT.align()
    }

    fn slot(&self) -> u32 {
        self.1
    }

    fn is_held(&self, slot: u32) -> bool {
        self.0.held.get().checked_shr(slot).is_some_and(|bits| bits & 1 == 1)
    }

    fn wait(&self, round: u32) -> bool {
        round < 40
    }

    fn observes_stores(&self) -> bool {
        true
    }

    fn before_store(&self) {
        if let Some(film) = &mut *self.0.film.borrow_mut() {
            self.0.with_metadata(|metadata| film.expose(metadata));
        }
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        self.0.held.set(self.0.held.get() & !(1 << self.1));
    }
}

impl Node {
    /// A segment that starts with `bytes`.
    pub fn new(bytes: &[u8]) -> Self {
        let source = Counted::new(BYTES);
        let node = Self {
            start: source.acquire(LAYOUT).unwrap(),
            source,
            held: 0.into(),
            first_slot: 0.into(),
            film: None.into(),
        };
        node.write(0, bytes);
        node
    }

    /// An empty heap.
    pub fn formatted(strategy: Strategy) -> Self {
        let node = Self::new(&[]);
        shared::format(&node.process(), strategy, PageSize::KIB_4).unwrap();
        node
    }

    /// Overwrites part of it.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: it stays inside the memory, and no heap is in the middle of a call.
        unsafe {
            self.start
                .add(offset)
                .as_ptr()
                .copy_from(bytes.as_ptr(), bytes.len().min(BYTES - offset))
        };
    }

    /// A copy of the metadata.
    pub fn metadata(&self) -> Vec<u8> {
        self.with_metadata(<[u8]>::to_vec)
    }

    fn with_metadata<T>(&self, read: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: it is inside the memory, which nothing writes while `read` runs.
        read(unsafe { std::slice::from_raw_parts(self.start.as_ptr(), METADATA) })
    }

    /// Attaches in the lowest slot that is free.
    pub fn process(&self) -> Process<'_> {
        let slot = (self.held.get() | ((1 << self.first_slot.get()) - 1)).trailing_ones();
        self.held.set(self.held.get() | 1 << slot);
        Process(self, slot)
    }

    /// Runs `work` with a heap that has one reader.
    pub fn join<T>(&self, work: impl FnOnce(&Heap<'_, Process<'_>>) -> T) -> Result<T, Error> {
        let mut bytes = [MaybeUninit::uninit(); Heap::<Process<'_>>::storage_bytes(1)];
        Heap::attach(self.process(), 1, Storage::new(&mut bytes)).map(|heap| work(&heap))
    }

    /// The metadata before each store that `work` makes, and after the last.
    pub fn film(&self, work: impl FnOnce()) -> Vec<Vec<u8>> {
        self.film_at(Moments::Every, work)
    }

    fn film_at(&self, moments: Moments, work: impl FnOnce()) -> Vec<Vec<u8>> {
        self.film.replace(Some(Film::new(moments)));
        work();
        let mut film = self.film.take().unwrap();
        self.with_metadata(|metadata| film.expose(metadata));
        film.frames
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // SAFETY: it came from there, and every borrow of the node has ended.
        unsafe { self.source.release(self.start, LAYOUT) };
    }
}

/// The size of each allocated block.
type Live = BTreeMap<u64, usize>;

fn adopt(heap: &Heap<'_, Process<'_>>, live: &mut Live, offset: u64, size: usize, align: usize) {
    let usable = heap.usable_size(offset).unwrap();
    let address = heap.address(offset, usable).unwrap().addr().get();
    assert!(
        usable >= size && address.is_multiple_of(align) && heap.offset_of(address) == Some(offset)
    );
    let before = live.range(..offset + usable as u64).next_back();
    assert!(before.is_none_or(|(&start, &size)| start + size as u64 <= offset));
    live.insert(offset, usable);
}

/// Makes one call that changes the heap. Returns the block that it may have freed or resized.
fn step(heap: &Heap<'_, Process<'_>>, live: &mut Live, script: &mut Script<'_>) -> Option<u64> {
    let (size, align) = (script.size() >> script.one_of(&[0, 3, 6, 9]), script.alignment());
    let picked = live.keys().nth(script.below(live.len().clamp(1, 256))).copied();
    let refused = |error| assert!(matches!(error, Error::Heap(_) | Error::Alignment(_)), "{error}");
    match (script.below(16), picked) {
        (0..5, Some(offset)) => {
            assert!(matches!(
                heap.free(reader(0), offset + 8),
                Err(Error::Heap(heap::Error::Interior { .. }))
            ));
            heap.free(reader(0), offset).unwrap();
            assert_eq!(heap.free(reader(0), offset), Err(heap::Error::NotAllocated.into()));
            live.remove(&offset);
        }
        (5..7, Some(offset)) => {
            let first_byte = |offset| heap.address(offset, 1).unwrap();
            // SAFETY: the block is the model's own, here and below.
            unsafe { first_byte(offset).write(size as u8) };
            // SAFETY: there is one thread.
            unsafe { heap.reallocate(reader(0), offset, size, align) }.map_or_else(
                refused,
                |new| {
                    live.remove(&offset);
                    adopt(heap, live, new, size, align);
                    // SAFETY: as above.
                    assert!(size == 0 || unsafe { first_byte(new).read() } == size as u8);
                },
            );
        }
        (7, Some(offset)) => {
            let old = heap.remove_root(ROOT).unwrap();
            assert_eq!(heap.publish_root(ROOT, offset), Ok(offset), "{old:?}");
            return None;
        }
        (9, Some(offset)) => {
            let (from, to) =
                (heap.owner_of(offset).unwrap(), script.one_of(&[Owner::POOL, heap.owner()]));
            heap.transfer(offset, from, to).unwrap();
            assert_eq!(heap.owner_of(offset), Ok(to));
            assert!(from == to || heap.transfer(offset, from, to) == Err(Error::OtherOwner));
            // Both processes are alive.
            assert_eq!(heap.free_abandoned(None), Ok(0));
            return None;
        }
        (8, _) => return heap.drain(reader(0)).map(|()| None).unwrap(),
        _ => {
            heap.allocate(reader(0), size, align)
                .map_or_else(refused, |offset| adopt(heap, live, offset, size, align));
            return None;
        }
    }
    picked
}

/// Checks what a survivor finds in `metadata`. Returns the metadata at the `moments` of its repair.
fn survive(
    metadata: &[u8],
    certain: &Live,
    in_doubt: usize,
    slot: u32,
    moments: Option<Moments>,
) -> Vec<Vec<u8>> {
    let (node, mut live) = (Node::new(metadata), certain.clone());
    node.first_slot.set(slot);
    let check = |heap: &Heap<'_, Process<'_>>| {
        heap.reclaim().unwrap();
        let film = node.film.take();
        assert_eq!(heap.audit(), Ok(()));
        assert!(certain.iter().all(|(&offset, &size)| heap.usable_size(offset) == Ok(size)));
        let statistics = heap.statistics().unwrap();
        assert!(statistics.blocks <= certain.len() + in_doubt && statistics.spare_bytes == 0);
        for size in [64, 192, 5000] {
            let _ = heap
                .allocate(reader(0), size, 1)
                .map(|offset| adopt(heap, &mut live, offset, size, 1));
        }
        free_the_abandoned(&node, heap, &live, in_doubt, moments);
        film.map(|film| film.frames).unwrap_or_default()
    };
    node.film.replace(moments.map(Film::new));
    node.join(check).unwrap()
}

/// Checks that nothing is left of the dead, also if the survivor dies at the `moments` of freeing their blocks.
fn free_the_abandoned(
    node: &Node,
    heap: &Heap<'_, Process<'_>>,
    live: &Live,
    in_doubt: usize,
    moments: Option<Moments>,
) {
    let list = |heap: &Heap<'_, Process<'_>>| {
        let mut blocks = Vec::new();
        heap.for_each_block(|it| blocks.push(it)).unwrap();
        blocks
    };
    let mut kept = list(heap);
    kept.retain(|it| it.owner == Owner::POOL || it.owner == heap.owner());
    // A block that was being allocated is not among them.
    let is_known = |offset| live.contains_key(&offset) || heap.root(ROOT) == Ok(Some(offset));
    assert!(kept.iter().filter(|it| !is_known(it.offset)).count() < in_doubt);
    node.film.replace(moments.map(Film::new));
    heap.free_abandoned(None).unwrap();
    let frames = node.film.take().map(|it| it.frames).unwrap_or_default();
    assert_eq!((list(heap), heap.audit()), (kept.clone(), Ok(())));
    kept.retain(|it| it.owner == Owner::POOL);
    for metadata in frames {
        let finish = |heap: &Heap<'_, Process<'_>>| {
            (heap.free_abandoned(None).unwrap(), heap.audit().unwrap(), list(heap)).2
        };
        assert_eq!(Node::new(&metadata).join(finish), Ok(kept.clone()));
    }
}

/// Replays `bytes` in two processes. Some calls are cut off at each of their stores in turn, and
/// so is the repair after one of those. Returns how many deaths that was.
pub fn check_with(strategy: Strategy, bytes: &[u8], dies_once_in: usize) -> usize {
    replay(strategy, bytes, dies_once_in, Script::every_moment, Audits::AfterEveryStep)
}

fn replay<'b>(
    strategy: Strategy,
    bytes: &'b [u8],
    dies_once_in: usize,
    moments: fn(&mut Script<'b>) -> Moments,
    audits: Audits,
) -> usize {
    let (mut script, node, mut live, mut deaths) =
        (Script(bytes), Node::formatted(strategy), Live::new(), 0);
    let mut run = |first: &Heap<'_, Process<'_>>, second: &Heap<'_, Process<'_>>| {
        while !script.is_over() {
            let heap = if script.flag() { first } else { second };
            if script.below(dies_once_in) == dies_once_in - 1 {
                let (mut certain, mut touched) = (live.clone(), None);
                let film = node
                    .film_at(moments(&mut script), || touched = step(heap, &mut live, &mut script));
                let in_doubt =
                    1 + usize::from(touched.and_then(|it| certain.remove(&it)).is_some());
                let (dies_again, first_slot) =
                    (script.below(256) * film.len() / 256, script.below(3));
                for (index, metadata) in film.iter().enumerate() {
                    let slot = ((first_slot + index) % 3) as u32;
                    let in_repair = (index == dies_again).then(|| moments(&mut script));
                    let repair = survive(metadata, &certain, in_doubt, slot, in_repair);
                    repair
                        .iter()
                        .for_each(|metadata| _ = survive(metadata, &certain, in_doubt, 3, None));
                    deaths += 1 + repair.len();
                }
            } else {
                step(heap, &mut live, &mut script);
            }
            if audits.is_due(&script) {
                assert_eq!(heap.audit(), Ok(()));
                let statistics = heap.statistics().unwrap();
                assert_eq!(
                    (statistics.blocks, statistics.block_bytes),
                    (live.len(), live.values().sum())
                );
            }
        }
        live.keys().for_each(|&offset| second.free(reader(0), offset).unwrap());
        let capacity = first.data().len();
        let largest = if strategy == Strategy::Buddy { 1 << capacity.ilog2() } else { capacity };
        first.allocate(reader(0), largest, 1).unwrap();
    };
    node.join(|first| node.join(|second| run(first, second)).unwrap()).unwrap();
    deaths
}

fn replay_any_strategy<'b>(
    bytes: &'b [u8],
    moments: fn(&mut Script<'b>) -> Moments,
    audits: Audits,
) {
    let (first, rest) = bytes.split_first().unwrap_or((&0, &[]));
    replay(STRATEGIES[usize::from(*first) % 3], rest, 128, moments, audits);
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    replay_any_strategy(bytes, Script::every_moment, Audits::AfterEveryStep);
}

/// Replays `bytes`, and cuts each fatal call off at only one store, which they choose.
///
/// A fuzzer favours inputs with many deaths, and would otherwise try two a second.
pub fn check_chosen_deaths(bytes: &[u8]) {
    replay_any_strategy(bytes, Script::chosen_moment, Audits::AtTheEnd);
}

/// Attaches to `bytes` as they are, and to a heap in use that they overwrite in places. Every call
/// has to return, and every block has to lie in the data.
pub fn check_overwritten(bytes: &[u8]) {
    let mut script = Script(bytes);
    let poke = |heap: &Heap<'_, Process<'_>>, script: &mut Script<'_>, known: &mut Vec<u64>| {
        let (size, align) = (script.size() >> script.one_of(&[0, 6, 9]), script.alignment());
        let offset =
            known.get(script.below(256) % (known.len() + 1)).copied().unwrap_or(size as u64);
        let new = match script.below(10) {
            0..3 => heap.free(reader(0), offset).ok().and(None),
            // SAFETY: there is one thread.
            3 => unsafe { heap.reallocate(reader(0), offset, size, align) }.ok(),
            4 => heap.publish_root("root", offset).and(heap.statistics()).ok().and(None),
            5 => heap.audit().ok().and(heap.reclaim().ok()).and(None),
            6 => {
                let _ = heap
                    .owner_of(offset)
                    .map(|it| heap.transfer(offset, it, Owner::from_bits(size as u32)));
                heap.for_each_block(drop).and(heap.free_abandoned(None)).ok().and(None)
            }
            _ => heap.allocate(reader(0), size, align).ok(),
        };
        known.extend(new.inspect(|&offset| assert!(heap.address(offset, size).is_some())));
    };
    let _ = Node::new(bytes).join(|heap| poke(heap, &mut Script(bytes), &mut Vec::new()));

    let (node, mut known) = (Node::formatted(script.one_of(&STRATEGIES)), Vec::new());
    let use_and_damage = |heap: &Heap<'_, Process<'_>>| {
        while !script.is_over() {
            poke(heap, &mut script, &mut known);
            if script.below(4) == 0 {
                // Words that are in use, or next to one, matter most.
                let metadata = node.metadata();
                let lines = metadata.chunks(256).enumerate().filter(|(_, line)| *line != [0; 256]);
                let used: Vec<_> = lines
                    .flat_map(|(line, _)| 64 * line..64 * (line + 1))
                    .filter(|word| metadata[4 * word..][..4] != [0; 4])
                    .collect();
                let word = used[(script.below(256) << 8 | script.below(256)) % used.len()]
                    + script.below(2);
                let value = [
                    script.byte(),
                    script.byte(),
                    script.one_of(&[0, 0, 1, 255]),
                    script.one_of(&[0, 0, 128, 255]),
                ];
                node.write(4 * word, &value[..script.one_of(&[1, 4, 4])]);
            }
        }
    };
    node.join(use_and_damage).unwrap();
    let _ = node.join(|heap| heap.allocate(reader(0), 1, 1));
}
