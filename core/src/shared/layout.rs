//! Where everything lies in the segment. `docs/shared-format.md` describes it.
#![allow(unsafe_code, reason = "views shared memory as atomics")]

use core::ptr::NonNull;

use super::marks::Marks;
use super::metadata::Logged;
use super::{Error, SLOTS};
use crate::base::wire::checksum;
use crate::heap::Strategy;
use crate::heap::bitmap::{Bitmap, Levels};
use crate::heap::classes::CLASSES;
use crate::heap::lists::LIST_WORDS;
use crate::sync::{Acquire, AtomicU32, Relaxed};

/// Blocks are whole cache lines, and whole granules. Those are larger only in a pool of over 128 GiB.
const LINE: usize = 64;
const LARGEST_GRANULE: usize = 4096;
const MAX_GRANULES: u32 = 1 << 31;
pub(super) const MAGIC: [u32; 2] = [u32::from_le_bytes(*b"pind"), u32::from_le_bytes(*b"pool")];
pub(super) const VERSION: u32 = 2;
/// Its layout is the one that has no owners. See `upgrade.rs`.
pub(super) const FIRST_VERSION: u32 = 1;
const STRATEGIES: [Strategy; 3] = [Strategy::Bucket, Strategy::Tlsf, Strategy::Buddy];

/// More stores than one step makes: a buddy's 31 splits take under 20 each.
pub(super) const LOG_ENTRIES: usize = 1024;
pub(super) const DEPOT_DEPTH: usize = 255;
pub(super) const ROOTS: u32 = 16;
/// One more than the granule, and then the name.
pub(super) const ROOT_WORDS: u32 = 9;

// The third word of the geometry has the alignment's logarithm in its first byte, that of a granule's lines in
// its second, and then these.
const HAS_OWNERS: u32 = 1 << 16;
const FREES_ABANDONED: u32 = 1 << 17;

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
    /// The strategy, the granules, the shape, and their checksum.
    pub(super) geometry: [AtomicU32; 4],
    /// For how many more calls no spare block may be made; see `full.rs`.
    pub(super) without_spares: AtomicU32,
    /// The granules that owners who have gone held at the last sweep, and 1 if another has gone since.
    pub(super) abandoned: AtomicU32,
    pub(super) is_sweep_due: AtomicU32,
    _reserved: [AtomicU32; 22],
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
    /// The logarithm of a granule's size.
    pub(super) shift: u32,
    pub(super) align: usize,
    pub(super) has_owners: bool,
    pub(super) frees_abandoned: bool,
    pub(super) levels: Levels,
    pub(super) free_bits_at: u32,
    pub(super) links_at: u32,
    words: usize,
    pub(super) data_offset: usize,
}

impl Layout {
    /// `None` unless all of it fits in `len` bytes.
    fn new(strategy: Strategy, granules: u32, shape: u32, len: usize) -> Option<Self> {
        let [align_shift, lines_shift, ..] = shape.to_le_bytes().map(u32::from);
        let (align, shift) = (1_usize.checked_shl(align_shift)?, lines_shift + LINE.ilog2());
        let granule = 1_usize.checked_shl(shift).filter(|&it| it <= align.min(LARGEST_GRANULE))?;
        (1..=MAX_GRANULES).contains(&granules).then_some(())?;
        let (levels, start_words) = Bitmap::<Logged<'_, '_>>::shape(granules);
        let free_bits_at = STARTS_AT + start_words;
        let links_at = free_bits_at + granules / 32 + 1;
        let (words, has_owners) =
            (links_at as usize + granules as usize + 1, shape & HAS_OWNERS != 0);
        let marks = if has_owners {
            (granules as usize + SLOTS as usize).checked_mul(4)?
        } else {
            granules as usize
        };
        let metadata =
            words.checked_mul(4)?.checked_add(size_of::<Header>())?.checked_add(marks)?;
        let data_offset = metadata.checked_next_multiple_of(align)?;
        let end = (granules as usize).checked_mul(granule)?.checked_add(data_offset)?;
        let frees_abandoned = shape & FREES_ABANDONED != 0;
        (end <= len).then_some(Self {
            strategy,
            granules,
            shift,
            align,
            has_owners,
            frees_abandoned,
            levels,
            free_bits_at,
            links_at,
            words,
            data_offset,
        })
    }

    /// The layout with the most whole pages of data in `len` bytes.
    pub(super) fn fitting(
        (strategy, frees_abandoned): (Strategy, bool),
        len: usize,
        page: usize,
        most_align: usize,
    ) -> Result<Self, Error> {
        let granule = len.div_ceil(MAX_GRANULES as usize).next_power_of_two().max(LINE);
        if granule > LARGEST_GRANULE {
            return Err(Error::Limit("a shared pool holds at most 8 TiB; lower its size"));
        }
        let align =
            (1 << (len / 64).max(1).ilog2()).min(2 << 20).min(most_align).max(page).max(granule);
        let shape = shape(align, granule.ilog2(), true, frees_abandoned);
        let with =
            |units: usize| Self::new(strategy, (units * (align / granule)) as u32, shape, len);
        let bits = (0..=(len / align).max(1).ilog2()).rev().map(|bit| 1 << bit);
        with(bits.fold(0, |units, bit| units + with(units + bit).map_or(0, |_| bit))).ok_or(
            Error::Limit("that is too small for a shared pool and its metadata; raise its size"),
        )
    }

    #[inline]
    pub(super) fn granule(&self) -> usize {
        1 << self.shift
    }

    /// The size of that many granules.
    #[inline]
    pub(super) fn bytes(&self, granules: u32) -> usize {
        (granules as usize) << self.shift
    }

    #[inline]
    pub(super) fn offset_at(&self, granule: u32) -> u64 {
        self.data_offset as u64 + (u64::from(granule) << self.shift)
    }

    pub(super) fn geometry(&self) -> [u32; 4] {
        let strategy = STRATEGIES.iter().position(|&it| it == self.strategy).unwrap_or(0);
        let shape = shape(self.align, self.shift, self.has_owners, self.frees_abandoned);
        let [a, b, c] = [strategy as u32, self.granules, shape];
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
        let [strategy, granules, shape, _] = geometry;
        let layout =
            STRATEGIES.get(strategy as usize).and_then(|&it| Self::new(it, granules, shape, len));
        layout.filter(|layout| layout.geometry() == geometry).ok_or(Error::Corrupt)
    }

    /// The logged words, and the marks.
    ///
    /// # Safety
    /// The layout was made for `memory`, which [`header`] accepted, and the same conditions hold.
    pub(super) unsafe fn arrays<'m>(&self, memory: NonNull<[u8]>) -> (&'m [AtomicU32], Marks<'m>) {
        let (wide, narrow) = (self.granules as usize + SLOTS as usize, self.granules as usize);
        // SAFETY: `new` checked that both end inside the memory, and they do not overlap.
        unsafe {
            let words = memory.cast::<Header>().add(1).cast::<AtomicU32>();
            let rest = words.add(self.words);
            let marks = match self.has_owners {
                true => Marks::with_owners(NonNull::slice_from_raw_parts(rest, wide).as_ref()),
                false => Marks::without_owners(
                    NonNull::slice_from_raw_parts(rest.cast(), narrow).as_ref(),
                ),
            };
            (NonNull::slice_from_raw_parts(words, self.words).as_ref(), marks)
        }
    }
}

fn shape(align: usize, shift: u32, has_owners: bool, frees_abandoned: bool) -> u32 {
    let flags = u32::from(has_owners) * HAS_OWNERS + u32::from(frees_abandoned) * FREES_ABANDONED;
    align.ilog2() | (shift - LINE.ilog2()) << 8 | flags
}

/// # Safety
/// `memory` is initialised, and stays mapped during `'m`.
pub(super) unsafe fn header<'m>(memory: NonNull<[u8]>) -> Result<&'m Header, Error> {
    if memory.len() < size_of::<Header>() || !memory.addr().get().is_multiple_of(LINE) {
        return Err(Error::NotAPool);
    }
    // SAFETY: it is aligned and fits, and is only atomics, for which any bytes will do.
    Ok(unsafe { memory.cast().as_ref() })
}
