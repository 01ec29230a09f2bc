//! `mlock` as a registrar of last resort.
#![allow(unsafe_code, reason = "calls mlock and munlock")]

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Mutex;

use pindown_core::tree::{IntervalTree, Node};
use pindown_core::unstable::gaps;
use pindown_core::{Access, DeviceError, DeviceLimits, Registrar, Span};

use super::slots::Slots;
use crate::system::error::{checked, device_error};
use crate::system::lock::locked;
use crate::system::memory::{pointer_to, require_mapped};
use crate::system::process::PerProcess;
use crate::{Error, Keys, Mappings};

/// Each region can add two mappings, and the default `vm.max_map_count` is 65,530.
const REGIONS: u32 = 1 << 13;

/// The kernel keeps one lock bit for a page however often it is locked, so the whole process has
/// to agree on when to clear it.
struct Locked {
    tree: IntervalTree<Vec<Node>>,
    slots: Slots,
}

/// Keeps pages in memory, and has no keys worth the name.
///
/// A page is unlocked when the last region over it goes, even if the program had locked it too.
pub struct Mlock {
    regions: &'static Mutex<Locked>,
    mappings: Mappings,
}

impl Mlock {
    /// All of a process's `Mlock`s share room for 8,192 regions.
    pub fn open() -> Result<Self, Error> {
        static REGISTERED: PerProcess<Mutex<Locked>> = PerProcess::new();
        let regions = REGISTERED.get_or_make(|_| {
            let tree = IntervalTree::new(vec![Node::VACANT; REGIONS as usize]);
            Ok(Mutex::new(Locked { tree, slots: Slots::new(REGIONS) }))
        })?;
        Ok(Self { regions, mappings: Mappings::open()? })
    }

    /// Unlocks the parts of `pages` that no region covers.
    fn unlock_uncovered(&self, regions: &Locked, pages: Span) {
        let covered = regions.tree.overlapping(pages).map(|(_, span)| span);
        for gap in gaps(pages, covered).filter(|&gap| !unlock(gap)) {
            // `munlock` stops at a hole. What is mapped beyond it is still locked.
            let _ = self.mappings.visit(gap, |mapping| {
                mapping.span.intersection(gap).map(unlock);
                ControlFlow::<()>::Continue(())
            });
        }
    }
}

fn unlock(pages: Span) -> bool {
    // SAFETY: it changes no contents.
    unsafe { libc::munlock(pointer_to(pages), pages.len()) == 0 }
}

impl Registrar for Mlock {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        let slot = {
            let mut regions = locked(self.regions);
            let slot = regions.slots.take()?;
            regions.tree.insert(slot, pages).or(Err(DeviceError::OutOfResources))?;
            slot
        };
        let keys = Keys::numbered(slot.into());
        // SAFETY: it changes no contents.
        if let Err(cause) = checked(unsafe { libc::mlock(pointer_to(pages), pages.len()) }) {
            // SAFETY: the region was entered above. A failure may have locked a part of it.
            unsafe { self.deregister(keys, pages)? };
            // `ENOMEM` stands for a bad range as well as for the limit.
            self.check(pages)?;
            return Err(device_error(cause));
        }
        Ok(keys)
    }

    unsafe fn deregister(&self, keys: Keys, pages: Span) -> Result<(), DeviceError> {
        let mut regions = locked(self.regions);
        regions.tree.remove(keys.lkey as u32).ok_or(DeviceError::BadAddress)?;
        regions.slots.give_back(keys.lkey as u32);
        self.unlock_uncovered(&regions, pages);
        Ok(())
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        require_mapped(pages)?;
        let inaccessible = self.mappings.visit(pages, |mapping| match mapping.is_accessible {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(DeviceError::BadAddress),
        });
        inaccessible.ok().flatten().map_or(Ok(()), Err)
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(REGIONS as usize, usize::MAX)
    }
}

impl fmt::Debug for Mlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mlock").finish_non_exhaustive()
    }
}
