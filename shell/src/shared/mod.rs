//! A pool that the processes of one node share.
#![allow(
    unsafe_code,
    reason = "the heap borrows its storage, and blocks are freed by their offset"
)]

pub(crate) mod backend;
mod owners;

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pindown_core::cache::Serves;
use pindown_core::shared::{self, PoolSize, SizePolicy};
use pindown_hal::{
    Anonymous, InChild, Location, Segment, Uncancellable, WithStorage, error, host, launcher,
    locked, with_ample_stack,
};

use crate::caches::{Registration, announce_release};
use crate::diagnostics::Fallbacks;
use crate::readers::{self, KeepsBlocks, MAX_READERS};
use crate::{
    Access, Context, Error, Keys, PageSize, SegmentDescriptor, SegmentStatus, Settings,
    SharedStatistics, Span,
};

type Heap = shared::Heap<'static, Segment>;

/// Memory that any process of a job allocates, hands to another as an offset, and that one frees.
///
/// A process may be killed at any moment: the others go on, and can [list](Self::blocks) its blocks
/// and free them. The last handle to be dropped removes the pool. In a forked
/// child, an inherited handle allocates and frees nothing: open the pool again.
///
/// ```
/// # let mut settings = pindown::Settings::default();
/// # (settings.shared_size, settings.job) = (Some(1 << 20), Some(format!("doc{}", std::process::id())));
/// use pindown::SharedPool;
///
/// let pool = SharedPool::open(SharedPool::DEFAULT_NAME, &settings)?;
/// let offset = pool.publish_root("greeting", pool.allocate(1)?)?;
/// // SAFETY: no other process knows what to do with the block yet.
/// unsafe { pool.address(offset, 1)?.write(42) };
///
/// // In another process:
/// let pool = SharedPool::attach(&pool.descriptor().to_string().parse()?, &settings)?;
/// assert_eq!(pool.root("greeting")?, Some(offset));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct SharedPool(ManuallyDrop<Arc<Joined>>);

#[derive(Debug)]
struct Joined {
    /// The program's handles. A thread that is exiting may hold the `Arc` too, for a moment.
    handles: AtomicUsize,
    registrations: Mutex<Vec<Registration>>,
    heap: ManuallyDrop<WithStorage<Heap>>,
    fallbacks: Fallbacks,
}

impl Settings {
    /// The size that a new shared pool gets unless `shared_size` is set.
    pub fn shared_pool_size(&self) -> Result<PoolSize, Error> {
        let processes = match self.local_processes {
            Some(count) => count,
            None => launcher::local_processes()?.unwrap_or(1),
        };
        let mut policy = SizePolicy::DEFAULT;
        [policy.per_peer_size, policy.min_size, policy.max_size] =
            [self.per_peer_size, self.min_size, self.max_size].map(|it| it as u64);
        Ok(policy.size_for(processes as u64))
    }
}

impl SharedPool {
    /// The name for a job's only pool.
    pub const DEFAULT_NAME: &str = "shared_mem_pool";

    /// Joins the job's pool called `name`, and makes it if no live process has it. The maker's
    /// settings decide its size and its allocator. Up to 1,024 handles can be opened on one pool.
    /// Names that start with `pindown-` are reserved.
    pub fn open(name: &str, settings: &Settings) -> Result<Self, Error> {
        with_ample_stack(|| Self::open_or_create(name, settings, false))
    }

    /// Makes the job's pool called `name`, and fails if a live process has it already.
    pub fn create(name: &str, settings: &Settings) -> Result<Self, Error> {
        with_ample_stack(|| Self::open_or_create(name, settings, true))
    }

    fn open_or_create(name: &str, settings: &Settings, is_exclusive: bool) -> Result<Self, Error> {
        if name.starts_with(backend::OWN_PREFIX) {
            return Err(error!(
                InvalidInput,
                "the name {name:?} is pindown's own", "choose another"
            ));
        }
        let fallbacks = settings.fallbacks();
        let len = match settings.shared_size {
            Some(len) => len,
            None => {
                let size = settings.shared_pool_size()?;
                if size.max_was_raised {
                    fallbacks.report(error!(
                        Unavailable,
                        ("max_size is below min_size, so it was raised to {}", size.bytes)
                    ));
                }
                size.bytes as usize
            }
        };
        let (strategy, location) =
            (settings.strategy(&fallbacks), backend::choose(name, settings, &fallbacks)?);
        let format = |segment: &Segment| {
            Ok(shared::format_with(
                segment,
                strategy,
                segment.page_size(),
                settings.free_abandoned,
            )?)
        };
        let segment = backend::open(
            &location,
            backend::named(len, is_exclusive, settings),
            settings,
            &fallbacks,
            || Ok(None),
            format,
        )?;
        Self::join(segment, fallbacks)
    }

    /// Joins the pool that [`descriptor`](Self::descriptor) named in another process. Of the
    /// settings, only `timeout` counts.
    pub fn attach(descriptor: &SegmentDescriptor, settings: &Settings) -> Result<Self, Error> {
        with_ample_stack(|| {
            Self::join(Segment::attach(descriptor, settings.lock_timeout())?, settings.fallbacks())
        })
    }

    fn join(segment: Segment, fallbacks: Fallbacks) -> Result<Self, Error> {
        let attach = |storage| Ok(Heap::attach_lazily(segment, MAX_READERS, storage, &Anonymous)?);
        // A child finds no hints, and so comes to the check for being inherited.
        // SAFETY: the heap keeps its storage to itself.
        let heap = unsafe {
            WithStorage::new(Heap::lazy_storage_bytes(MAX_READERS), InChild::Wiped, attach)
        }?;
        heap.attachment().accept();
        let heap = ManuallyDrop::new(heap);
        let (handles, registrations) = (1.into(), Mutex::default());
        let joined = Joined { handles, registrations, heap, fallbacks };
        Ok(Self(ManuallyDrop::new(Arc::new(joined))))
    }

    /// The state of each of this user's segments on this host, or why it cannot be seen.
    pub fn segments(settings: &Settings) -> Vec<Result<SegmentStatus, Error>> {
        backend::inspect_all(settings, Location::inspect)
    }

    /// Removes the segments that killed jobs left behind, and returns the state of each segment.
    pub fn clean_segments(settings: &Settings) -> Vec<Result<SegmentStatus, Error>> {
        backend::inspect_all(settings, Location::clean)
    }

    /// The offset of a block of at least `size` bytes, aligned to 64. It is never 0.
    #[inline(always)]
    pub fn allocate(&self, size: usize) -> Result<u64, Error> {
        self.allocate_aligned(size, 1)
    }

    /// The offset of a block of at least `size` bytes, aligned to `align`.
    ///
    /// That is a power of two: up to 2 MiB, or a 64th of a pool below 128 MiB.
    #[inline(always)]
    pub fn allocate_aligned(&self, size: usize, align: usize) -> Result<u64, Error> {
        match self.0.heap.try_allocate(readers::current(), size, align) {
            Some(offset) => Ok(offset),
            None => self.allocate_slowly(size, align),
        }
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(&self, size: usize, align: usize) -> Result<u64, Error> {
        let _uncancellable = Uncancellable::new();
        self.0
            .heap()?
            .allocate(readers::assigned_for(&self.0), size, align)
            .map_err(|it| self.explain(it))
    }

    /// Frees a block, whichever process allocated it. 0 is accepted.
    ///
    /// It is safe, since the pool lends no references. Whoever reads or writes a block has to know
    /// that no process has freed it.
    #[inline(always)]
    pub fn free(&self, offset: u64) -> Result<(), Error> {
        if self.0.heap.try_free(readers::current(), offset) {
            Ok(())
        } else {
            self.free_slowly(offset)
        }
    }

    #[cold]
    #[inline(never)]
    fn free_slowly(&self, offset: u64) -> Result<(), Error> {
        if offset == 0 {
            return Ok(());
        }
        let _uncancellable = Uncancellable::new();
        Ok(self.0.heap()?.free(readers::assigned_for(&self.0), offset)?)
    }

    /// Changes a block's size, in place if it can. A failure leaves the block as it was, and 0
    /// allocates. If the process dies in here, the contents may be left in either block.
    ///
    /// # Safety
    /// Meanwhile nothing else uses the block, and nothing frees a block that is not its own.
    #[doc(alias = "realloc")]
    pub unsafe fn reallocate(&self, offset: u64, size: usize, align: usize) -> Result<u64, Error> {
        if offset == 0 {
            return self.allocate_aligned(size, align);
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.heap()?.reallocate(readers::assigned_for(&self.0), offset, size, align) }
            .map_err(|it| self.explain(it))
    }

    /// The size of the block at `offset`, all of which its owner may use.
    pub fn usable_size(&self, offset: u64) -> Result<usize, Error> {
        Ok(self.0.heap()?.usable_size(offset)?)
    }

    /// Where the `len` bytes at `offset` are in this process. It checks that they are in the
    /// pool, but not that they are allocated.
    #[inline]
    pub fn address(&self, offset: u64, len: usize) -> Result<NonNull<u8>, Error> {
        self.0.heap.address(offset, len).ok_or_else(|| outside(offset))
    }

    /// The offset of `address`.
    #[inline]
    pub fn offset_of(&self, address: *const u8) -> Result<u64, Error> {
        self.0.heap.offset_of(address.addr()).ok_or_else(|| outside(address.addr() as u64))
    }

    /// The offset of the root called `name`.
    pub fn root(&self, name: &str) -> Result<Option<u64>, Error> {
        Ok(self.0.heap()?.root(name)?)
    }

    /// Makes the block at `offset` the root called `name`, unless there is one. Returns the offset
    /// that the root has now. There are 16 roots, and a name has up to 32 bytes. A root is the pool's.
    pub fn publish_root(&self, name: &str, offset: u64) -> Result<u64, Error> {
        Ok(self.0.heap()?.publish_root(name, offset)?)
    }

    /// Forgets the root called `name`, and returns its offset. The block stays allocated, and is the caller's.
    pub fn remove_root(&self, name: &str) -> Result<Option<u64>, Error> {
        Ok(self.0.heap()?.remove_root(name)?)
    }

    /// Registers all of the blocks, and none of the metadata, with every rail of `context`, and
    /// returns the keys. They work until the last clone of this handle is dropped.
    ///
    /// A pool that takes several regions returns none. Pin a block for its keys, which hits.
    pub fn register(&self, context: &Context, access: Access) -> Result<Vec<Keys>, Error> {
        let data = self.0.heap()?.data();
        // Held throughout, and only by this call.
        let mut registrations = locked(&self.0.registrations);
        if registrations.iter().any(|it| it.is_with(&context.caches)) {
            return Err(error!(
                InvalidInput,
                "the shared pool is registered with that context already",
                "pin a block for its keys"
            ));
        }
        let span = Span::new(data.cast::<u8>().as_ptr().expose_provenance(), data.len())
            .unwrap_or(Span::ALL);
        let registration = Registration::owned(&context.caches, span, access, Serves::SameRights)?;
        let keys = registration.whole_keys();
        registrations.push(registration);
        Ok(keys)
    }

    /// What another process needs in order to [`attach`](Self::attach).
    pub fn descriptor(&self) -> &SegmentDescriptor {
        self.0.heap.attachment().descriptor()
    }

    /// Removes the pool's name, so that nobody else can join. Those who have go on.
    pub fn remove(&self) -> Result<(), Error> {
        self.0.heap()?.attachment().remove()
    }

    /// The size of the pages that it really has.
    pub fn page_size(&self) -> PageSize {
        self.0.heap.attachment().page_size()
    }

    /// Each thing that was tried and could not be had, with the reason. They are logged too.
    pub fn fallbacks(&self) -> Vec<String> {
        self.0.fallbacks.messages()
    }

    /// What it holds, for all processes together. It takes time in proportion to the blocks.
    pub fn statistics(&self) -> Result<SharedStatistics, Error> {
        Ok(self.0.heap()?.statistics()?)
    }

    /// Checks that the pool's metadata is consistent, in time proportional to its size.
    pub fn audit(&self) -> Result<(), Error> {
        let broken =
            |rule| error!(Corrupt, "the shared pool was overwritten: {rule}", "make a new one");
        self.0.heap()?.audit().map_err(broken)
    }
}

impl Clone for SharedPool {
    fn clone(&self) -> Self {
        // Relaxed: it only picks who waits, and the `Arc` orders the rest.
        self.0.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

/// The last handle has left the pool by the time that its drop returns.
impl Drop for SharedPool {
    fn drop(&mut self) {
        // Relaxed: as in `clone`. In a forked child, the other holders may be gone.
        let has_to_wait = self.0.handles.fetch_sub(1, Relaxed) == 1 && self.0.heap().is_ok();
        // SAFETY: it is not used again.
        let (mut joined, mut round) = (unsafe { ManuallyDrop::take(&mut self.0) }, 0_u32);
        while has_to_wait && let Err(still_shared) = Arc::try_unwrap(joined) {
            host::pause(round);
            (joined, round) = (still_shared, round.saturating_add(1));
        }
    }
}

#[cold]
fn outside(place: u64) -> Error {
    error!(
        InvalidInput,
        "the range at {place:#x} is not in the shared pool", "check where it came from"
    )
}

impl Joined {
    fn heap(&self) -> Result<&Heap, Error> {
        self.heap
            .attachment()
            .process()
            .require_own("shared pool", "open it again in the child")?;
        Ok(&self.heap)
    }
}

impl KeepsBlocks for Joined {
    fn take_back(&self) {
        // After a failure, the next process that runs short finds them.
        let _ = self.heap().map(|heap| heap.drain(readers::current()));
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        // A forked child would use its parent's slot.
        if self.heap().is_ok() {
            locked(&self.registrations).clear();
            announce_release(self.heap.attachment().span());
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.heap) };
        }
    }
}
