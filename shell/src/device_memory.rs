//! The kinds of device memory that one context recognises: the program's own, and then CUDA's.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, Once};

use pindown_core::cache::{DeviceMemory, Location};
use pindown_core::{DeviceError, DmaBuf, Span};
use pindown_hal::{Cuda, Hooks, error, locked, with_ample_stack};

use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};

pub(crate) struct Vendors {
    own: Vec<Arc<dyn DeviceMemory + Send>>,
    /// Hooks show when a library may have been loaded. Without them, every miss has to look.
    has_hooks: bool,
    /// `monitor=none` asks for every use to be registered afresh.
    keeps_regions: bool,
    fallbacks: Arc<Fallbacks>,
    by_address: Once,
    /// The allocations under ranges that go over several, by their starts, and the highest stamp so far.
    known: Mutex<(BTreeMap<usize, Known>, u64)>,
}

/// An allocation as it was first seen. A range's id is the highest stamp at its time, so a later allocation has
/// a higher one.
#[derive(Clone, Copy)]
struct Known {
    end: usize,
    id: u64,
    stamp: u64,
}

/// What sets the ids of vendor number `index` apart from the others'.
fn salt(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Vendors {
    pub(crate) fn new(settings: &Settings, has_hooks: bool, fallbacks: Arc<Fallbacks>) -> Self {
        // Now, so that the first miss need not look for it.
        Cuda::loaded();
        let (own, keeps_regions) =
            (settings.device_memory.0.clone(), settings.monitor != Monitor::None);
        Self {
            own,
            has_hooks,
            keeps_regions,
            fallbacks,
            by_address: Once::new(),
            known: Mutex::default(),
        }
    }

    fn all(&self) -> impl Iterator<Item = (usize, &dyn DeviceMemory)> {
        let own = self.own.iter().map(|it| &**it as &dyn DeviceMemory);
        let cuda = std::iter::once_with(|| Cuda::loaded().map(|it| it as &dyn DeviceMemory));
        own.chain(cuda.flatten()).enumerate()
    }

    fn owner(&self, address: usize) -> Option<(usize, &dyn DeviceMemory, Location)> {
        let mut answers = self.all().map(|(index, it)| (index, it, it.locate(address)));
        answers.find(|&(.., location)| location != Location::Host)
    }
}

impl DeviceMemory for Vendors {
    fn is_active(&self) -> bool {
        !self.has_hooks
            || Hooks::are_lost()
            || Cuda::may_be_loaded()
            || self.own.iter().any(|it| it.is_active())
    }

    fn locate(&self, address: usize) -> Location {
        match self.owner(address) {
            Some((index, _, Location::Allocation { span, id })) => {
                let id = id.filter(|_| self.keeps_regions).map(|id| id ^ salt(index));
                Location::Allocation { span, id }
            }
            other => other.map_or(Location::Host, |(.., location)| location),
        }
    }

    fn is_current(&self, address: usize, id: u64) -> bool {
        self.all().any(|(index, it)| it.is_current(address, id ^ salt(index)))
    }

    fn identify_range(&self, pages: Span) -> Option<u64> {
        let (mut next, mut newest) = (pages.start(), 0);
        while next < pages.end() {
            let Location::Allocation { span, id: Some(id) } = self.locate(next) else {
                return None;
            };
            let (known, stamp) = &mut *locked(&self.known);
            if known.get(&span.start()).is_none_or(|it| (it.end, it.id) != (span.end(), id)) {
                known.extract_if(span.start()..span.end(), |_, _| true).for_each(drop);
                *stamp += 1;
                known.insert(span.start(), Known { end: span.end(), id, stamp: *stamp });
            }
            (next, newest) = (span.end().max(next + 1), *stamp);
        }
        Some(newest)
    }

    fn is_range_current(&self, part: Span, range_id: u64) -> bool {
        let mut next = part.start();
        while next < part.end() {
            let known = locked(&self.known).0.range(..=next).next_back().map(|(_, &it)| it);
            match known
                .filter(|it| next < it.end && it.stamp <= range_id && self.is_current(next, it.id))
            {
                Some(it) => next = it.end,
                None => return false,
            }
        }
        true
    }

    fn bus_id(&self, address: usize) -> Option<[u32; 3]> {
        self.owner(address)?.1.bus_id(address)
    }

    fn export(
        &self,
        pages: Span,
        inside: usize,
        register: &mut dyn FnMut(DmaBuf) -> Result<(), DeviceError>,
    ) {
        let (Some((_, vendor, _)), mut answer) = (self.owner(inside), None) else { return };
        with_ample_stack(|| vendor.export(pages, inside, &mut |it| *answer.insert(register(it))));
        let reason = match answer {
            Some(Ok(()) | Err(DeviceError::OutOfResources)) => return,
            Some(Err(cause)) => error!(Unavailable, "{cause}"),
            None => error!(Unavailable, "its driver does not export it as a dma-buf"),
        };
        let report = || {
            self.fallbacks.report(reason.with_context("registering device memory by its address"))
        };
        self.by_address.call_once(report);
    }
}

impl fmt::Debug for Vendors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vendors").field("own", &self.own.len()).finish_non_exhaustive()
    }
}
