//! Address ranges and page sizes.

use core::fmt;

/// A range of addresses that is not empty and does not wrap.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Span {
    start: usize,
    end: usize,
}

#[expect(clippy::len_without_is_empty, reason = "a span is never empty")]
impl Span {
    /// Every address that a span can hold.
    pub const ALL: Self = Self { start: 0, end: usize::MAX };

    /// The `len` bytes at `start`, unless there are none or they wrap.
    #[inline]
    pub const fn new(start: usize, len: usize) -> Option<Self> {
        Self::between(start, start.wrapping_add(len))
    }

    /// From `start` up to but excluding `end`, if `start` is the lower.
    #[inline]
    pub const fn between(start: usize, end: usize) -> Option<Self> {
        if start < end { Some(Self { start, end }) } else { None }
    }

    /// Makes a span unchecked, from bounds that were taken from a span.
    #[inline]
    pub(crate) const fn stored(start: usize, end: usize) -> Self {
        Self { start, end }
    }

    /// The first address.
    #[inline]
    pub const fn start(self) -> usize {
        self.start
    }

    /// The address after the last.
    #[inline]
    pub const fn end(self) -> usize {
        self.end
    }

    /// The size in bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.end - self.start
    }

    /// Whether all of `other` is inside.
    #[inline]
    pub const fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether the two share an address.
    #[inline]
    pub const fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The addresses that are in both.
    #[inline]
    pub fn intersection(self, other: Self) -> Option<Self> {
        Self::between(self.start.max(other.start), self.end.min(other.end))
    }

    /// The smallest span that covers both.
    #[inline]
    pub fn hull(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    /// Rounds both ends outward to whole pages, unless that wraps.
    #[inline]
    pub const fn to_pages(self, page: PageSize) -> Option<Self> {
        let mask = page.bytes() - 1;
        Self::between(self.start & !mask, self.end.wrapping_add(mask) & !mask)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.start, self.end)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The size of a page: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageSize {
    shift: u32,
}

impl PageSize {
    /// 4 KiB.
    pub const KIB_4: Self = Self { shift: 12 };
    /// 64 KiB.
    pub const KIB_64: Self = Self { shift: 16 };
    /// 2 MiB.
    pub const MIB_2: Self = Self { shift: 21 };
    /// 1 GiB.
    pub const GIB_1: Self = Self { shift: 30 };

    /// A page of `bytes`, if that is a power of two.
    pub const fn new(bytes: usize) -> Option<Self> {
        if bytes.is_power_of_two() { Some(Self { shift: bytes.trailing_zeros() }) } else { None }
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        1 << self.shift
    }

    /// The number of the page that holds `address`.
    #[inline]
    pub(crate) const fn number(self, address: usize) -> usize {
        address >> self.shift
    }
}
