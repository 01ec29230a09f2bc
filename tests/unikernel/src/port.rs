//! All that a kernel has to give pindown: memory, and a way to register it.
#![allow(unsafe_code, reason = "hands out static memory")]

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use pindown_core::heap::{Heap, Strategy};
use pindown_core::{Access, Arena, DeviceError, DeviceLimits, Lock, Registrar, Span, SpinLock};

const MAPPED: usize = 1 << 30;
const KEYS: usize = 64;

static mut MEMORY: [MaybeUninit<u8>; 16 << 20] = [MaybeUninit::uninit(); _];

/// The page source. A kernel with a page allocator implements `Source` over that instead.
pub static PAGES: Arena<'static> = {
    let memory = &raw mut MEMORY;
    // SAFETY: nothing else names it.
    Arena::new(unsafe { &mut *memory })
};

/// Stands in for a card's table of regions. Each entry is the start of one, or 0.
pub struct Card([AtomicUsize; KEYS]);

impl Card {
    pub const fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; _])
    }

    pub fn regions(&self) -> usize {
        // Relaxed, here and below: the entries guard no memory.
        self.0.iter().filter(|entry| entry.load(Relaxed) != 0).count()
    }
}

impl Registrar for Card {
    type Key = u32;

    fn register(&self, pages: Span, _: Access) -> Result<u32, DeviceError> {
        if pages.start() == 0 || pages.end() > MAPPED {
            return Err(DeviceError::BadAddress);
        }
        let claim = |entry: &AtomicUsize| {
            entry.compare_exchange(0, pages.start(), Relaxed, Relaxed).is_ok()
        };
        self.0.iter().position(claim).map(|key| key as u32).ok_or(DeviceError::OutOfResources)
    }

    unsafe fn deregister(&self, key: u32, pages: Span) -> Result<(), DeviceError> {
        let freed = self.0[key as usize].compare_exchange(pages.start(), 0, Relaxed, Relaxed);
        freed.map(drop).or(Err(DeviceError::Other(1)))
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(KEYS, MAPPED)
    }
}

type PageHeap = Heap<&'static Arena<'static>, &'static Arena<'static>>;

/// A heap behind a lock, for `Box` and `Vec`.
pub struct Global(SpinLock, UnsafeCell<PageHeap>);

// SAFETY: the heap is reached only under the lock.
unsafe impl Sync for Global {}

#[global_allocator]
pub static GLOBAL: Global = Global(
    SpinLock::UNLOCKED,
    UnsafeCell::new(Heap::new(Strategy::Bucket, &PAGES, &PAGES, 1 << 20)),
);

impl Global {
    pub fn with<T>(&self, work: impl FnOnce(&mut PageHeap) -> T) -> T {
        self.0.lock();
        // SAFETY: the lock is held until the work is done.
        unsafe {
            let result = work(&mut *self.1.get());
            self.0.unlock();
            result
        }
    }
}

// SAFETY: the heap's blocks fit their layouts, and do not overlap.
unsafe impl GlobalAlloc for Global {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = self.with(|heap| {
            heap.allocate(layout.size(), layout.align()).ok().and_then(|it| heap.address(it))
        });
        block.map_or(ptr::null_mut(), |block| block.as_ptr())
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        self.with(|heap| heap.offset_of(block.addr()).map(|offset| heap.free(offset)));
    }
}
