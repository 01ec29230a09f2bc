//! A heap in memory that several processes map, any of which may die at any instruction.
//!
//! ```text
//! hints     per thread, private   where spare blocks may be       never trusted, never repaired
//! marks     a word per granule    spare, or allocated and whose   one store is one whole change
//! metadata  under the lock        where blocks start, free lists  every store is logged first
//! ```
//!
//! The fast path changes one mark. Whoever takes the lock from a dead process rolls its step back,
//! and frees the blocks that have no mark. A spare block belongs to no process, so none is
//! lost with a process that dies, or kept from a process that has run out.
#![allow(unsafe_code, reason = "works in shared memory")]

mod blocks;
mod descriptor;
mod error;
mod full;
mod hints;
mod layout;
mod lock;
mod marks;
mod metadata;
pub(crate) mod owners;
mod policy;
mod roots;
mod upgrade;

pub use descriptor::{Backing, SegmentDescriptor};
pub use error::Error;
pub use owners::{Block, Owner};
pub use policy::{Bound, PoolSize, SizePolicy};

use core::fmt;
use core::panic::RefUnwindSafe;
use core::ptr::NonNull;

use crate::base::error::{Violation, require};
use crate::heap::Strategy;
use crate::heap::classes::CLASSES;
use crate::readers::PerReader;
use crate::sync::{AtomicU32, AtomicUsize, Relaxed};
use crate::{PageSize, Source, Storage};
use hints::Hints;
use layout::{Header, Layout, MAGIC, VERSION};
use marks::Marks;
use metadata::HeapMetadata;
use owners::Freeing;

/// How many attachments one segment can have at a time.
pub const SLOTS: u32 = 1024;

type AllHints<'s> = PerReader<'s, [Hints; CLASSES]>;
type HintSource<'s> = &'s (dyn Source + Sync + RefUnwindSafe);

/// One process's mapping of a shared segment, and its slot there.
///
/// [`conformance::attachment`](crate::conformance::attachment) checks an implementation.
///
/// # Safety
/// `memory` is always the same initialised bytes, which stay mapped for reading and writing while
/// the value lives, wherever it is moved. Outside the blocks that a heap has handed out, they are
/// used only through atomics.
pub unsafe trait Attachment {
    /// All of the segment.
    fn memory(&self) -> NonNull<[u8]>;

    /// A power of two that the address of every attachment's memory is a multiple of.
    fn alignment(&self) -> usize;

    /// Below [`SLOTS`]. No other attachment has it until this one is dropped or its process dies.
    fn slot(&self) -> u32;

    /// Whether an attachment has `slot`. It says no only if the last one can store nothing more.
    fn is_held(&self, slot: u32) -> bool;

    /// Whether this attachment still has its slot. If not, the others take it for dead, and so its
    /// heap refuses every call that needs the lock.
    #[inline]
    fn has_slot(&self) -> bool {
        true
    }

    /// A number by which an operator knows this process, or 0.
    fn process_id(&self) -> u32 {
        0
    }

    /// Lets other processes run, or returns `false` to give up. `round` counts the calls of one wait.
    fn wait(&self, round: u32) -> bool;

    /// Whether [`before_store`](Self::before_store) does anything, as in a test of sudden death.
    /// These two methods are for pindown's own tests, and are not stable.
    #[inline]
    fn observes_stores(&self) -> bool {
        false
    }

    /// Hears of the next store, and can end the process there. It is called before each store that
    /// a heap makes to the segment.
    #[inline]
    fn before_store(&self) {}
}

/// What a shared [`Heap`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The bytes that blocks can take.
    pub capacity: usize,
    /// Blocks that are allocated.
    pub blocks: usize,
    /// Their usable size.
    pub block_bytes: usize,
    /// Bytes in free blocks that are kept ready for their size class.
    pub spare_bytes: usize,
}

/// One process's handle of a heap in a shared segment.
///
/// Offsets count from the start of the segment, so none is 0. Blocks are multiples of 64 bytes, and
/// any thread of any process may free any. Each has an [`Owner`], so that none is lost when a process
/// dies. Overwritten metadata gives errors or wrong blocks, but
/// never a block outside the data.
///
/// ```
/// use pindown_core::cache::Reader;
/// use pindown_core::shared::{self, Attachment, Error, Heap};
/// use pindown_core::{PageSize, Storage, heap::Strategy};
///
/// fn first_process(segment: impl Attachment) -> Result<u64, Error> {
///     shared::format(&segment, Strategy::Bucket, PageSize::KIB_4)?;
///     let mut bytes = [core::mem::MaybeUninit::uninit(); 128];
///     let heap = Heap::attach(segment, 0, Storage::new(&mut bytes))?;
///     heap.publish_root("inbox", heap.allocate(Reader::SHARED, 4096, 64)?)
/// }
/// ```
pub struct Heap<'s, A: Attachment> {
    /// All these views borrow from `attachment`, and are never lent for
    /// longer than `self`.
    marks: Marks<'s>,
    hints: AllHints<'s>,
    /// Where the hints come from, unless they are in the storage.
    hint_source: Option<HintSource<'s>>,
    layout: Layout,
    header: &'s Header,
    words: &'s [AtomicU32],
    token: u32,
    owner: Owner,
    /// One more than the highest reader that has hints.
    readers: AtomicUsize,
    attachment: A,
}

/// Makes the zeroed memory of `attachment` an empty heap, whose data has pages of its own.
pub fn format(
    attachment: &impl Attachment,
    strategy: Strategy,
    page_size: PageSize,
) -> Result<(), Error> {
    format_with(attachment, strategy, page_size, false)
}

/// Does [`format()`]. If the heap `frees_abandoned`, it does [`Heap::free_abandoned`] whenever it runs out of room.
pub fn format_with(
    attachment: &impl Attachment,
    strategy: Strategy,
    page_size: PageSize,
    frees_abandoned: bool,
) -> Result<(), Error> {
    let memory = attachment.memory();
    let layout = Layout::fitting(
        (strategy, frees_abandoned),
        memory.len(),
        page_size.bytes(),
        attachment.alignment(),
    )?;
    // SAFETY: the attachment's promise, and the layout is for this memory.
    let (header, (words, _)) = unsafe { (layout::header(memory)?, layout.arrays(memory)) };
    if Layout::read(header, memory.len()).err() != Some(Error::NotReady) {
        return Err(Error::Limit("that memory is in use; format only a new segment"));
    }
    let observer = attachment.observes_stores().then_some(attachment as _);
    let metadata =
        HeapMetadata { header, words, layout: &layout, observer, is_corrupt: false.into() };
    metadata.format()?;
    let fields = header.geometry.iter().chain(&header.magic).chain([&header.version]);
    let values = layout.geometry().into_iter().chain(MAGIC).chain([VERSION]);
    fields.zip(values).for_each(|(field, value)| metadata.store(field, value));
    Ok(())
}

impl<'s, A: Attachment> Heap<'s, A> {
    /// The private storage for `readers` numbered readers.
    pub const fn storage_bytes(readers: usize) -> usize {
        let table = if readers == 0 { 0 } else { AllHints::storage_bytes(readers) };
        Storage::bytes_for::<[Hints; CLASSES]>(readers).saturating_add(table)
    }

    /// Joins the heap in `attachment`, and waits for it if it is not ready yet.
    pub fn attach(attachment: A, readers: usize, mut storage: Storage<'s>) -> Result<Self, Error> {
        Self::attach_with(attachment, AllHints::full(readers, &mut storage), None)
    }

    /// The storage that [`attach_lazily`](Self::attach_lazily) needs.
    #[doc(hidden)]
    pub const fn lazy_storage_bytes(readers: usize) -> usize {
        AllHints::storage_bytes(readers)
    }

    /// Does [`attach`](Self::attach), but each reader gets its private memory from `source` when it first comes.
    #[doc(hidden)]
    pub fn attach_lazily(
        attachment: A,
        readers: usize,
        mut storage: Storage<'s>,
        source: HintSource<'s>,
    ) -> Result<Self, Error> {
        Self::attach_with(attachment, AllHints::empty(readers, &mut storage), Some(source))
    }

    fn attach_with(
        attachment: A,
        hints: Option<AllHints<'s>>,
        hint_source: Option<HintSource<'s>>,
    ) -> Result<Self, Error> {
        let memory = attachment.memory();
        // SAFETY: the attachment's promise, and the heap keeps it for as long as the header.
        let header = unsafe { layout::header(memory)? };
        let mut round = 0;
        let layout = loop {
            match Layout::read(header, memory.len()) {
                Err(Error::NotReady) if attachment.wait(round) => round = round.wrapping_add(1),
                layout => break layout?,
            }
        };
        if !memory.addr().get().is_multiple_of(layout.align) {
            return Err(Error::Limit("the shared pool is mapped at a misaligned address"));
        }
        // SAFETY: as above, and the layout is for this memory.
        let (words, marks) = unsafe { layout.arrays(memory) };
        let hints = hints.ok_or(Error::Limit("the storage is too small for the readers"))?;
        let state = header
            .slots
            .get(attachment.slot() as usize)
            .ok_or(Error::Limit("there is no such slot"))?;
        upgrade::upgrade(header, &attachment)?;
        attachment.before_store();
        let (token, follows_a_death) = lock::enter(attachment.slot(), state);
        attachment.before_store();
        marks
            .processes
            .get(attachment.slot() as usize)
            .inspect(|it| it.store(attachment.process_id(), Relaxed));
        let heap = Self {
            owner: if layout.has_owners { Owner::of_token(token) } else { Owner::POOL },
            marks,
            hints,
            hint_source,
            layout,
            header,
            words,
            token,
            readers: AtomicUsize::new(0),
            attachment,
        };
        if follows_a_death || Owner::of_token(token).has_to_sweep() {
            heap.reclaim()?;
        }
        Ok(heap)
    }

    /// What it was attached through.
    pub fn attachment(&self) -> &A {
        &self.attachment
    }

    /// What its maker chose.
    pub fn strategy(&self) -> Strategy {
        self.layout.strategy
    }

    /// The whole pages that blocks lie in. They hold no metadata.
    pub fn data(&self) -> NonNull<[u8]> {
        // SAFETY: the layout fits the memory.
        let start = unsafe { self.attachment.memory().cast::<u8>().add(self.layout.data_offset) };
        NonNull::slice_from_raw_parts(start, self.layout.bytes(self.layout.granules))
    }

    /// Where the `len` bytes at `offset` are in this process, if they are all in the data.
    #[inline(always)]
    pub fn address(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        let (data, within) = (
            self.data(),
            usize::try_from(offset.wrapping_sub(self.layout.data_offset as u64)).ok()?,
        );
        // SAFETY: it is inside the data.
        (within < data.len() && len <= data.len() - within)
            .then(|| unsafe { data.cast::<u8>().add(within) })
    }

    /// The offset of `address`, if it is in the data.
    #[inline]
    pub fn offset_of(&self, address: usize) -> Option<u64> {
        let within = address.wrapping_sub(self.data().addr().get());
        (within < self.data().len()).then(|| (within + self.layout.data_offset) as u64)
    }

    fn granule_of(&self, offset: u64) -> Option<u32> {
        let granule = offset.checked_sub(self.layout.data_offset as u64)? >> self.layout.shift;
        u32::try_from(granule).ok().filter(|&granule| granule < self.layout.granules)
    }

    /// Merges every spare block into the free memory. It happens by itself after a death, and
    /// before an allocation fails. O(blocks).
    pub fn reclaim(&self) -> Result<(), Error> {
        self.locked(|metadata| self.sweep(metadata, Freeing::None).map(drop))
    }

    /// What it holds. O(blocks).
    pub fn statistics(&self) -> Result<Statistics, Error> {
        self.locked(|metadata| {
            let mut statistics =
                Statistics { capacity: self.data().len(), ..Statistics::default() };
            for extent in metadata.extents().filter(|extent| !metadata.is_free(extent.start)) {
                let is_allocated = self.marks.get(extent.start).is_allocated();
                let bytes = if is_allocated {
                    &mut statistics.block_bytes
                } else {
                    &mut statistics.spare_bytes
                };
                *bytes += self.layout.bytes(extent.len);
                statistics.blocks += usize::from(is_allocated);
            }
            Ok(statistics)
        })
    }

    /// Checks that the metadata and the marks agree. O(capacity).
    pub fn audit(&self) -> Result<(), Violation> {
        let audit = |metadata: &HeapMetadata<'_>| {
            metadata
                .audit()
                .and_then(|()| require(self.marks_fit(metadata), "marks fit their blocks"))
        };
        self.locked(|metadata| Ok(audit(metadata)))
            .unwrap_or(require(false, "the metadata can be read"))
    }
}

/// Its blocks stay allocated, and count as abandoned.
impl<A: Attachment> Drop for Heap<'_, A> {
    fn drop(&mut self) {
        // Relaxed: every thread has finished with it. After a failure it counts as dead.
        let drained =
            self.hints.iter(self.readers.load(Relaxed)).try_for_each(|it| self.drain_hints(it));
        // SAFETY: with a source, that is where all the hints came from.
        self.hint_source.inspect(|&source| unsafe { self.hints.release(source) });
        if drained.is_ok() && self.attachment.has_slot() {
            // Before as well as after, in case of a death in between.
            self.note_departure();
            self.attachment.before_store();
            self.header
                .slots
                .get(self.attachment.slot() as usize)
                .inspect(|state| lock::leave(state));
            self.note_departure();
        }
    }
}

impl<A: Attachment> fmt::Debug for Heap<'_, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("layout", &self.layout).finish_non_exhaustive()
    }
}
