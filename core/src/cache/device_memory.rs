//! What a cache needs to know about the memory of a GPU or another accelerator.

use crate::{DeviceError, DmaBuf, Span};

/// Recognises one vendor's device memory, whose regions are known by their allocation.
///
/// No monitor sees such memory being freed. Instead the cache asks on each hit whether the address
/// still has the same allocation. Any thread may call it, with no lock of the cache held.
///
/// ```
/// use pindown_core::Span;
/// use pindown_core::cache::{DeviceMemory, Location};
///
/// /// An accelerator whose one window is allocated for good.
/// struct Window(Span);
///
/// impl DeviceMemory for Window {
///     fn locate(&self, address: usize) -> Location {
///         match (self.0.start()..self.0.end()).contains(&address) {
///             true => Location::Allocation { span: self.0, id: Some(1) },
///             false => Location::Host,
///         }
///     }
/// }
/// ```
pub trait DeviceMemory: Sync {
    /// Whether there may be any such memory. While it is false, misses are spared [`locate`](Self::locate).
    ///
    /// Every miss calls it, so it should only read a flag.
    fn is_active(&self) -> bool {
        true
    }

    /// What the byte at `address` is.
    fn locate(&self, address: usize) -> Location;

    /// Whether `address` still lies in the allocation `id`. Each hit calls it.
    fn is_current(&self, address: usize, id: u64) -> bool {
        matches!(self.locate(address), Location::Allocation { id: Some(now), .. } if now == id)
    }

    /// An id for the adjoining allocations under `pages`, as they are now. Without one, such a range is
    /// registered for each use. A hosted context supplies this and the next from the other methods.
    fn identify_range(&self, pages: Span) -> Option<u64> {
        let _ = pages;
        None
    }

    /// Whether all of `part` is still in the allocations that it was in when its range got `id`.
    fn is_range_current(&self, part: Span, id: u64) -> bool {
        let _ = (part, id);
        false
    }

    /// The PCI domain, bus and device of the GPU that has `address`, by which routes prefer the nearest cards.
    fn bus_id(&self, address: usize) -> Option<[u32; 3]> {
        let _ = address;
        None
    }

    /// Exports `pages` as a dma-buf, passes that to `register`, and closes it afterwards.
    ///
    /// If it does not call `register`, or that fails, the pages are registered by their address.
    /// `inside` is an address among them that lies in the allocation.
    fn export(
        &self,
        pages: Span,
        inside: usize,
        register: &mut dyn FnMut(DmaBuf) -> Result<(), DeviceError>,
    ) {
        let _ = (pages, inside, register);
    }
}

/// What [`DeviceMemory::locate`] finds at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// None of this vendor's device memory.
    Host,
    /// A device's allocation, whose pages stay in place until it is freed.
    Allocation {
        /// All of its bytes.
        span: Span,
        /// A number that no other allocation at these addresses has had or will have. Without one,
        /// the memory is registered for each use.
        id: Option<u64>,
    },
    /// Memory for which no key could be right, so that pinning it fails.
    Refused {
        /// Why, such as "its pages migrate".
        reason: &'static str,
        /// What the program can do instead.
        remedy: &'static str,
    },
}
