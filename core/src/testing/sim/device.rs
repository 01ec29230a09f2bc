//! A device that knows when a key has gone stale.
#![allow(unsafe_code, reason = "implements the unsafe method `deregister`, safely")]

use spin::mutex::SpinMutex;

use crate::base::error::explain;
use crate::{Access, DeviceError, DeviceLimits, PageSize, Registrar, Span};

/// A key of a simulated [`Device`]. No two registrations get the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    slot: usize,
    /// The device's clock at registration.
    born: u64,
}

/// Why a simulated transfer would fail or lose data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransferError {
    /// The key is not registered.
    Deregistered,
    /// The buffer is not inside the key's region.
    OutOfBounds,
    /// The key lacks a right.
    Forbidden,
    /// A page was replaced after the key pinned it. A real device would lose the data silently.
    Stale(usize),
}

explain!(TransferError {
    Self::Deregistered => ("the key was deregistered"), "";
    Self::OutOfBounds => ("the buffer is outside the key's region"), "";
    Self::Forbidden => ("the key lacks a right that the transfer needs"), "";
    Self::Stale(page) =>
        ("the key is stale: the page at {page:#x} was replaced after it was pinned"), "";
});

#[derive(Clone, Copy, Debug)]
struct Page {
    /// The clock when this page came to be at its address.
    since: u64,
    is_mapped: bool,
    is_writable: bool,
}

#[derive(Clone, Copy, Debug)]
struct Registration {
    born: u64,
    pages: Span,
    access: Access,
}

#[derive(Debug)]
struct State<const PAGES: usize, const KEYS: usize> {
    clock: u64,
    pages: [Page; PAGES],
    keys: [Option<Registration>; KEYS],
    max_bytes: usize,
    bad_deregistrations: usize,
}

impl<const PAGES: usize, const KEYS: usize> State<PAGES, KEYS> {
    fn bytes(&self) -> usize {
        self.keys.iter().flatten().fold(0, |sum, key| sum.saturating_add(key.pages.len()))
    }

    fn registration(&self, key: Key) -> Option<Registration> {
        self.keys.get(key.slot)?.filter(|registration| registration.born == key.born)
    }
}

/// A [`Registrar`] with `KEYS` keys over `PAGES` imaginary pages, which start mapped and writable.
///
/// ```
/// use pindown_core::sim::{Device, TransferError};
/// use pindown_core::{Access, PageSize, Registrar, Span};
///
/// let device = Device::<16, 4>::new(0x1000, PageSize::KIB_4);
/// let page = Span::new(0x2000, 4096).unwrap();
/// let key = device.register(page, Access::LOCAL_WRITE)?;
/// device.map(page);
/// assert_eq!(device.transfer(key, page, Access::empty()), Err(TransferError::Stale(0x2000)));
/// assert_eq!(device.regions(), 1, "a leak");
/// # Ok::<(), pindown_core::DeviceError>(())
/// ```
#[derive(Debug)]
pub struct Device<const PAGES: usize, const KEYS: usize> {
    first_page: usize,
    page_size: PageSize,
    state: SpinMutex<State<PAGES, KEYS>>,
}

impl<const PAGES: usize, const KEYS: usize> Device<PAGES, KEYS> {
    /// A device whose memory starts with the page that holds `base`.
    pub const fn new(base: usize, page_size: PageSize) -> Self {
        let state = State {
            clock: 0,
            pages: [Page { since: 0, is_mapped: true, is_writable: true }; PAGES],
            keys: [None; KEYS],
            max_bytes: usize::MAX,
            bad_deregistrations: 0,
        };
        Self { first_page: page_size.number(base), page_size, state: SpinMutex::new(state) }
    }

    /// Refuses to pin more than `bytes` in all, without saying so in its limits.
    pub fn set_max_bytes(&self, bytes: usize) {
        self.state.lock().max_bytes = bytes;
    }

    /// Puts new writable pages at `span`.
    pub fn map(&self, span: Span) {
        self.replace(span, true, true);
    }

    /// Puts new read-only pages at `span`.
    pub fn map_read_only(&self, span: Span) {
        self.replace(span, true, false);
    }

    /// Leaves a hole at `span`.
    pub fn unmap(&self, span: Span) {
        self.replace(span, false, false);
    }

    /// Says whether a transfer with `key` would reach the pages that are at `buffer` now.
    pub fn transfer(&self, key: Key, buffer: Span, access: Access) -> Result<(), TransferError> {
        let state = self.state.lock();
        let registration = state.registration(key).ok_or(TransferError::Deregistered)?;
        if !registration.pages.covers(buffer) {
            return Err(TransferError::OutOfBounds);
        }
        if !registration.access.contains(access - Access::RELAXED_ORDERING) {
            return Err(TransferError::Forbidden);
        }
        match self.indices(buffer).find(|&index| state.pages[index].since > key.born) {
            Some(index) => {
                Err(TransferError::Stale((self.first_page + index) * self.page_size.bytes()))
            }
            None => Ok(()),
        }
    }

    /// The regions that are registered. Any at the end of a test is a leak.
    pub fn regions(&self) -> usize {
        self.state.lock().keys.iter().flatten().count()
    }

    /// Their size.
    pub fn bytes(&self) -> usize {
        self.state.lock().bytes()
    }

    /// How often a key was deregistered twice, or with the wrong pages.
    pub fn bad_deregistrations(&self) -> usize {
        self.state.lock().bad_deregistrations
    }

    fn replace(&self, span: Span, is_mapped: bool, is_writable: bool) {
        let mut state = self.state.lock();
        state.clock += 1;
        let page = Page { since: state.clock, is_mapped, is_writable };
        self.indices(span).for_each(|index| state.pages[index] = page);
    }

    /// The pages of `span` that exist.
    fn indices(&self, span: Span) -> core::ops::Range<usize> {
        let index = |page: usize| page.saturating_sub(self.first_page).min(PAGES);
        index(self.page_size.number(span.start()))..index(self.page_size.number(span.end() - 1) + 1)
    }

    fn allows(&self, pages: Span, allowed: impl Fn(&Page) -> bool) -> Result<(), DeviceError> {
        let indices = self.indices(pages);
        let is_whole = indices.len().checked_mul(self.page_size.bytes()) == Some(pages.len());
        let is_allowed = is_whole && self.state.lock().pages[indices].iter().all(allowed);
        is_allowed.then_some(()).ok_or(DeviceError::BadAddress)
    }
}

impl<const PAGES: usize, const KEYS: usize> Registrar for Device<PAGES, KEYS> {
    type Key = Key;

    fn register(&self, pages: Span, access: Access) -> Result<Key, DeviceError> {
        let writes = access.with_implied().contains(Access::LOCAL_WRITE);
        self.allows(pages, |page| page.is_mapped && (page.is_writable || !writes))?;
        let mut state = self.state.lock();
        let fits = pages.len() <= state.max_bytes.saturating_sub(state.bytes());
        let slot = state.keys.iter().position(Option::is_none).filter(|_| fits);
        let slot = slot.ok_or(DeviceError::OutOfResources)?;
        state.clock += 1;
        state.keys[slot] = Some(Registration { born: state.clock, pages, access });
        Ok(Key { slot, born: state.clock })
    }

    unsafe fn deregister(&self, key: Key, pages: Span) -> Result<(), DeviceError> {
        let mut state = self.state.lock();
        if state.registration(key).is_none_or(|registration| registration.pages != pages) {
            state.bad_deregistrations += 1;
            return Err(DeviceError::BadAddress);
        }
        state.keys[key.slot] = None;
        Ok(())
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        self.allows(pages, |page| page.is_mapped)
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(KEYS, usize::MAX)
    }
}
