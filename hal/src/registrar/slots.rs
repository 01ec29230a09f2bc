//! Small numbers, each lent to one region at a time.

use pindown_core::DeviceError;

pub(crate) struct Slots {
    /// It never grows, so that returning a slot does not enter the allocator.
    returned: Vec<u32>,
    unused: std::ops::Range<u32>,
}

impl Slots {
    pub(crate) fn new(count: u32) -> Self {
        Self { returned: Vec::with_capacity(count as usize), unused: 0..count }
    }

    pub(crate) fn take(&mut self) -> Result<u32, DeviceError> {
        self.returned.pop().or_else(|| self.unused.next()).ok_or(DeviceError::OutOfResources)
    }

    pub(crate) fn give_back(&mut self, slot: u32) {
        self.returned.push(slot);
    }
}
