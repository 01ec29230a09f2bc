//! Each allocator that the workloads run on.

use std::alloc::Layout;
use std::ptr::NonNull;

use pindown::{Context, Device, Hints, Monitor, Pool, Settings, SharedPool, SymmetricHeap};
use pindown_core::heap::{Heap, Offset, Strategy};
use pindown_core::{OutOfMemory, Source};
use pindown_hal::{Anonymous, Pages};

use crate::cache::Counting;

pub(crate) trait Allocator {
    /// Whether `free` looks at the size.
    const NEEDS_SIZE: bool = false;

    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>>;

    /// # Safety
    /// `block` came from `allocate` with that size, and is not used again.
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout);

    /// Where this worker has the heap, if workers have it in different places.
    fn base(&self) -> usize {
        0
    }
}

/// Memory that is faulted in, and never released.
fn faulted(bytes: usize) -> NonNull<u8> {
    let start = Box::leak(Box::new(Pages::new(bytes).unwrap())).start();
    // SAFETY: the pages are ours, and that long.
    (0..bytes).step_by(4096).for_each(|offset| unsafe { start.add(offset).write_volatile(0) });
    start
}

struct Given(NonNull<u8>);

// SAFETY: its heap asks once, for the zeroed memory that was made for it.
unsafe impl Source for Given {
    fn acquire(&self, _: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        Ok(self.0)
    }

    unsafe fn release(&self, _: NonNull<u8>, _: Layout) {}
}

/// A heap of the core. It has one segment, so an offset is a distance from its start.
pub(crate) struct Core(Heap<Given, Anonymous>);

impl Core {
    pub(crate) fn opener(peer: &str, bytes: usize) -> impl FnOnce() -> Self {
        let (strategy, memory) =
            (Strategy::from_name(&peer["pindown-".len()..]).unwrap(), faulted(bytes));
        move || {
            let mut heap = Heap::new(strategy, Given(memory), Anonymous, 0);
            heap.grow(bytes, 1).unwrap();
            Self(heap)
        }
    }
}

impl Allocator for Core {
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        let offset = self.0.allocate(size, 16).ok()?;
        // SAFETY: the block is inside the segment.
        Some(unsafe { self.0.source().0.add(offset.get() as usize) })
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        let distance = block.addr().get() - self.0.source().0.addr().get();
        self.0.free(Offset::new(distance as u64)).unwrap();
    }
}

pub(crate) struct Registered(Pool);

impl Registered {
    pub(crate) fn opener(bytes: usize) -> impl Fn() -> Self + Sync {
        let mut settings = Settings::default();
        (settings.monitor, settings.max_bytes) = (Monitor::None, Some(bytes));
        let context = Context::with_device(Device::custom(Counting), &settings).unwrap();
        move || Self(context.pool(&Hints::default()).unwrap())
    }
}

impl Allocator for Registered {
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        self.0.allocate_aligned(size, 16).ok()
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(block.as_ptr()) }.unwrap();
    }
}

/// The pool, and the address that offsets count from.
pub(crate) struct Shared(SharedPool, usize);

impl Shared {
    pub(crate) fn opener(bytes: usize) -> impl Fn() -> Self + Sync {
        let mut settings = Settings::default();
        (settings.job, settings.shared_size) =
            (Some(format!("rows-{}", std::process::id())), Some(bytes));
        let maker = SharedPool::create("heap", &settings).unwrap();
        let capacity = maker.statistics().unwrap().capacity;
        let first =
            maker.allocate(capacity).and_then(|first| maker.free(first).map(|()| first)).unwrap();
        move || {
            let pool = SharedPool::attach(maker.descriptor(), &settings).unwrap();
            let data = pool.address(first, capacity).unwrap();
            // SAFETY: it is inside the pool, and nothing reads the contents of a block.
            (0..capacity)
                .step_by(4096)
                .for_each(|offset| unsafe { data.add(offset).write_volatile(0) });
            Self(pool, data.addr().get() - first as usize)
        }
    }
}

impl Allocator for Shared {
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        self.0.address(self.0.allocate_aligned(size, 16).ok()?, size).ok()
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        self.0.free(self.0.offset_of(block.as_ptr()).unwrap()).unwrap();
    }

    fn base(&self) -> usize {
        self.1
    }
}

impl Allocator for SymmetricHeap {
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        SymmetricHeap::allocate(self, size).ok()
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, _: Layout) {
        SymmetricHeap::free(self, block.as_ptr()).unwrap();
    }
}

pub(crate) struct Talc(talc::base::Talc<talc::source::Manual, talc::DefaultBinning>);

impl Talc {
    pub(crate) fn opener(bytes: usize) -> impl FnOnce() -> Self {
        let memory = faulted(bytes);
        move || {
            let mut heap = talc::base::Talc::new(talc::source::Manual);
            // SAFETY: the memory is its alone, for good.
            unsafe { heap.claim(memory.as_ptr(), bytes) }.unwrap();
            Self(heap)
        }
    }
}

impl Allocator for Talc {
    const NEEDS_SIZE: bool = true;

    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: no workload asks for 0 bytes, or for too many for a layout.
        unsafe { self.0.allocate(Layout::from_size_align_unchecked(size, 16)) }
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.deallocate(block.as_ptr(), layout) };
    }
}

pub(crate) struct Rlsf(rlsf::Tlsf<'static, u32, u32, 28, 32>);

impl Rlsf {
    pub(crate) fn opener(bytes: usize) -> impl FnOnce() -> Self {
        let memory = NonNull::slice_from_raw_parts(faulted(bytes), bytes);
        move || {
            let mut heap = rlsf::Tlsf::new();
            // SAFETY: the memory is its alone, for good.
            unsafe { heap.insert_free_block_ptr(memory) }.unwrap();
            Self(heap)
        }
    }
}

impl Allocator for Rlsf {
    #[inline(always)]
    fn allocate(&mut self, size: usize) -> Option<NonNull<u8>> {
        // SAFETY: no workload asks for too many bytes for a layout.
        self.0.allocate(unsafe { Layout::from_size_align_unchecked(size, 16) })
    }

    #[inline(always)]
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.deallocate(block, layout.align()) };
    }
}
