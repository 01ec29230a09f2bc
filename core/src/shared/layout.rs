//! Where everything lies in the segment. `docs/shared-format.md` describes it.
#![allow(unsafe_code, reason = "views shared memory as atomics")]

use core::ptr::NonNull;

use super::metadata::Logged;
use super::{Error, SLOTS};
use crate::base::wire::checksum;
use crate::heap::Strategy;
use crate::heap::bitmap::{Bitmap, Levels};
use crate::heap::classes::CLASSES;
use crate::heap::lists::LIST_WORDS;
use crate::sync::{Acquire, AtomicU8, AtomicU32, Relaxed};

/// Blocks are whole cache lines.
pub(super) const GRANULE: usize = 64;
const MAX_GRANULES: u32 = 1 << 31;
pub(super) const MAGIC: [u32; 2] = [u32::from_le_bytes(*b"pind"), u32::from_le_bytes(*b"pool")];
pub(super) const VERSION: u32 = 2;
/// It has the same layout. See `upgrade.rs`.
pub(super) const FIRST_VERSION: u32 = 1;
const STRATEGIES: [Strategy; 3] = [Strategy::Bucket, Strategy::Tlsf, Strategy::Buddy];

/// More stores than one step makes: a buddy's 31 splits take under 20 each.
pub(super) const LOG_ENTRIES: usize = 1024;
pub(super) const DEPOT_DEPTH: usize = 255;
pub(super) const ROOTS: u32 = 16;
/// One more than the granule, and then the name.
pub(super) const ROOT_WORDS: u32 = 9;

// Places among the logged words.
pub(super) const TAKEN_AT: u32 = 0;
pub(super) const ROOTS_AT: u32 = 1;
pub(super) const LISTS_AT: u32 = ROOTS_AT + ROOTS * ROOT_WORDS;
pub(super) const STARTS_AT: u32 = LISTS_AT + LIST_WORDS as u32;

#[repr(C)]
pub(super) struct Header {
    pub(super) magic: [AtomicU32; 2],
    /// Stored last. Until then it is 0.
    pub(super) version: AtomicU32,
    /// The strategy, the granules, the logarithm of the alignment, and their checksum.
    pub(super) geometry: [AtomicU32; 4],
    /// For how many more calls no spare block may be made; see `full.rs`.
    pub(super) without_spares: AtomicU32,
    _reserved: [AtomicU32; 24],
    /// 0, or the holder's token.
    pub(super) lock: AtomicU32,
    _alone_in_its_line: [AtomicU32; 31],
    /// Twice the number of attachments that each slot has had, and 1 more while one has not left.
    pub(super) slots: [AtomicU32; SLOTS as usize],
    pub(super) depots: [Depot; CLASSES],
    pub(super) log_len: AtomicU32,
    /// The index and the old value of each word that the current step has changed.
    pub(super) log: [[AtomicU32; 2]; LOG_ENTRIES],
}

// The format fixes these.
const _: () =
    assert!(core::mem::offset_of!(Header, depots) == 4352 && size_of::<Header>() == 94_468);

/// Hints at spare blocks of one class.
#[repr(C)]
pub(super) struct Depot {
    pub(super) len: AtomicU32,
    pub(super) granules: [AtomicU32; DEPOT_DEPTH],
}

/// What the header's geometry comes to. Each process keeps a copy, which no stray write reaches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) strategy: Strategy,
    pub(super) granules: u32,
    pub(super) align: usize,
    pub(super) levels: Levels,
    pub(super) free_bits_at: u32,
    pub(super) links_at: u32,
    words: usize,
    pub(super) data_offset: usize,
}

impl Layout {
    /// `None` unless all of it fits in `len` bytes.
    fn new(strategy: Strategy, granules: u32, align: usize, len: usize) -> Option<Self> {
        (1..=MAX_GRANULES).contains(&granules).then_some(())?;
        let (levels, start_words) = Bitmap::<Logged<'_, '_>>::shape(granules);
        let free_bits_at = STARTS_AT + start_words;
        let links_at = free_bits_at + granules / 32 + 1;
        let words = links_at as usize + granules as usize + 1;
        let metadata =
            words.checked_mul(4)?.checked_add(size_of::<Header>() + granules as usize)?;
        let data_offset = metadata.checked_next_multiple_of(align)?;
        let end = (granules as usize).checked_mul(GRANULE)?.checked_add(data_offset)?;
        (end <= len).then_some(Self {
            strategy,
            granules,
            align,
            levels,
            free_bits_at,
            links_at,
            words,
            data_offset,
        })
    }

    /// The layout with the most whole pages of data in `len` bytes.
    pub(super) fn fitting(
        strategy: Strategy,
        len: usize,
        page: usize,
        most_align: usize,
    ) -> Result<Self, Error> {
        if len as u64 > u64::from(MAX_GRANULES) * GRANULE as u64 {
            return Err(Error::Limit("a shared pool holds at most 128 GiB; lower its size"));
        }
        let align =
            (1 << (len / 64).max(1).ilog2()).min(2 << 20).min(most_align).max(page).max(GRANULE);
        let with =
            |units: usize| Self::new(strategy, (units * (align / GRANULE)) as u32, align, len);
        // The metadata takes under a twelfth of the data, besides the header.
        let surely = len.saturating_sub(2 * size_of::<Header>()) / 13 * 12 / align;
        let layouts = (surely.saturating_sub(1).max(1)..=len / align).map_while(with);
        layouts.last().ok_or(Error::Limit(
            "that is too small for a shared pool and its metadata; raise its size",
        ))
    }

    pub(super) fn geometry(&self) -> [u32; 4] {
        let strategy = STRATEGIES.iter().position(|&it| it == self.strategy).unwrap_or(0);
        let [a, b, c] = [strategy as u32, self.granules, self.align.ilog2()];
        [a, b, c, checksum([a, b, c].into_iter().flat_map(u32::to_le_bytes))]
    }

    pub(super) fn read(header: &Header, len: usize) -> Result<Self, Error> {
        // Acquire: pairs with the store that publishes it, so the rest can be relaxed.
        let version = header.version.load(Acquire);
        let magic = header.magic.each_ref().map(|word| word.load(Relaxed));
        let is_unfinished = (0..2).all(|index| [0, MAGIC[index]].contains(&magic[index]));
        match version {
            0 if is_unfinished => return Err(Error::NotReady),
            _ if magic != MAGIC => return Err(Error::NotAPool),
            FIRST_VERSION | VERSION => {}
            other => return Err(Error::Version(other)),
        }
        let geometry = header.geometry.each_ref().map(|word| word.load(Relaxed));
        let [strategy, granules, shift, _] = geometry;
        let align = 1_usize.checked_shl(shift).filter(|&align| align >= GRANULE);
        let layout = STRATEGIES.get(strategy as usize).zip(align);
        let layout =
            layout.and_then(|(&strategy, align)| Self::new(strategy, granules, align, len));
        layout.filter(|layout| layout.geometry() == geometry).ok_or(Error::Corrupt)
    }

    /// The logged words, and the marks.
    ///
    /// # Safety
    /// The layout was made for `memory`, which [`header`] accepted, and the same conditions hold.
    pub(super) unsafe fn arrays<'m>(
        &self,
        memory: NonNull<[u8]>,
    ) -> (&'m [AtomicU32], &'m [AtomicU8]) {
        // SAFETY: `new` checked that both end inside the memory, and they do not overlap.
        unsafe {
            let words = memory.cast::<Header>().add(1).cast::<AtomicU32>();
            let marks =
                NonNull::slice_from_raw_parts(words.add(self.words).cast(), self.granules as usize);
            (NonNull::slice_from_raw_parts(words, self.words).as_ref(), marks.as_ref())
        }
    }
}

/// The bytes in allocated and spare blocks of the heap in `memory`, without joining it.
///
/// # Safety
/// `memory` keeps the promise of an [`Attachment`](super::Attachment) during the call.
#[cfg(feature = "unstable")]
pub unsafe fn bytes_in_use(memory: NonNull<[u8]>) -> Result<u64, Error> {
    // SAFETY: the caller's promise, and the layout is for this memory.
    let (words, _) = unsafe { Layout::read(header(memory)?, memory.len())?.arrays(memory) };
    // Relaxed: only a figure.
    Ok(u64::from(words[TAKEN_AT as usize].load(Relaxed)) * GRANULE as u64)
}

/// # Safety
/// `memory` is initialised, and stays mapped during `'m`.
pub(super) unsafe fn header<'m>(memory: NonNull<[u8]>) -> Result<&'m Header, Error> {
    if memory.len() < size_of::<Header>() || !memory.addr().get().is_multiple_of(GRANULE) {
        return Err(Error::NotAPool);
    }
    // SAFETY: it is aligned and fits, and is only atomics, for which any bytes will do.
    Ok(unsafe { memory.cast().as_ref() })
}
