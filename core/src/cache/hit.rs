//! The hit, as the two halves of a pin and of a release, for an embedder that has work between them.
//!
//! [`Cache::pin`] is [`pin_fast`] and then, if that fails, [`pin_slow`]. The fast half is a few
//! dozen instructions that are inlined and make no call. pindown's Rust and C interfaces are both
//! built on these two, and give a thread its [`Reader`] only on the slow path.
//!
//! A language without destructors turns a lease [`into_raw`] numbers, and ends it in the same two
//! halves. An interface that releases by region, with no value for each lease, uses [`into_region`].
//!
//! ```
//! use pindown_core::cache::hit::{self, Release};
//! use pindown_core::cache::{Cache, Config, Environment, Reader, Request};
//! use pindown_core::{Access, PageSize, Storage, sim};
//!
//! let device = sim::Device::<64, 8>::new(0x10_0000, PageSize::KIB_4);
//! let mut bytes = [core::mem::MaybeUninit::uninit(); 8192];
//! let config = Config::new(PageSize::KIB_4, 8, 1 << 20);
//! let cache: Cache<_> = Cache::new(&device, config, Environment::BARE, Storage::new(&mut bytes))?;
//! // SAFETY: no other thread uses this number.
//! let reader = unsafe { Reader::new(0) };
//! let request = Request::new(0x10_0000, 4096, Access::REMOTE_READ);
//! let pin = || {
//!     hit::pin_fast(&cache, reader, request)
//!         .or_else(|retry| hit::pin_slow(&cache, reader, request, retry))
//! };
//!
//! drop(pin()?);
//! let raw = hit::into_raw(reader, pin()?).expect("a numbered reader's hit has a slot");
//! assert!(hit::has_leases(&cache));
//! // SAFETY: the lease is this cache's, and no other thread has a copy.
//! unsafe {
//!     if hit::release_fast::<sim::Key>(raw) == Release::Unfinished {
//!         hit::release_slow(&cache, raw);
//!     }
//! }
//! assert!(!hit::has_leases(&cache));
//! # Ok::<(), pindown_core::cache::Error>(())
//! ```
#![allow(unsafe_code, reason = "confirms leases, and ends those that have no owner in Rust")]

// A hit marks the region in a slot and then reads the region's state. Whoever removes a region
// closes it and then reads the slots. With a fence between the two steps on both sides, one of
// them sees the other. The host's barrier supplies the hit's fence from the removing side.
//
// `pindown_hit.h` repeats `pin_fast` and `release_fast`, with the layouts and the flags that they
// use. A change to any of those needs a new version there, after which older programs call the library.

use core::ptr;

use super::classify::Check;
use super::lease::{Hold, after_uncount, free_slot, release_fenced};
use super::metadata::NONE;
use super::region::{ASKS, CHECKED, CLOSED, FENCED, ONE_LEASE, Region, UNTOUCHED, conflicts_with};
use super::slots::{EVERY_SLOT, Slot};
use super::{Cache, CaughtUp, Error, Lease, Pin, Reader, Request};
use crate::sync::{Relaxed, SeqCst, compiler_fence, fence};
use crate::{Lock, Registrar};

/// What a failed [`pin_fast`] has left to undo. It is one word, which C can pass in a register.
///
/// Pass it to [`pin_slow`] on the same cache. Otherwise its reader loses a slot for good, and a
/// region stays leased.
#[must_use]
#[derive(Debug)]
#[repr(transparent)]
pub struct Retry<'c>(Option<&'c Slot>);

impl Retry<'_> {
    /// The one to pass if the fast half was not tried.
    pub const NONE: Self = Self(None);
}

/// Leases a cached region with no lock and no call. A failure does not mean that none is cached.
#[inline(always)]
pub fn pin_fast<'c, R: Registrar, L: Lock>(
    cache: &'c Cache<'_, R, L>,
    reader: Reader,
    Request { address, len, access }: Request,
) -> Result<Lease<'c, R::Key>, Retry<'c>> {
    let ring = cache.slots.ring(reader).filter(|_| cache.is_gate_open()).ok_or(Retry::NONE)?;
    let slot = cache.slots.next_if_free(ring).ok_or(Retry::NONE)?;
    let region = cache.mark(slot, cache.index.get(address, access, 0));
    let conflicts = conflicts_with(access) | CLOSED | UNTOUCHED | FENCED | ASKS;
    let flags = region.state() & conflicts;
    let is_counted = || {
        flags == CHECKED
            // SAFETY: the state was read after the mark, and says that the region is open and has a check.
            && matches!(unsafe { region.check() }, Check::Count(it) if cache.has_count(it))
    };
    if flags != 0 && !(core::hint::cold_path(), is_counted()).1 || !region.covers(address, len) {
        // With no mark the slot is still free, and may be another lease's before the retry.
        return Err(Retry(Some(slot).filter(|it| it.id() != NONE)));
    }
    ring.pass(slot);
    ring.count_hit();
    // SAFETY: the state was read after the mark, and was open.
    Ok(unsafe { cache.hold(region, Some(slot)).confirm() })
}

/// Finishes a pin whose fast half has failed, registering a region if need be.
///
/// `reader` need not be the one that the fast half had.
#[inline(always)]
pub fn pin_slow<'c, R: Registrar, L: Lock>(
    cache: &'c Cache<'_, R, L>,
    reader: Reader,
    request: Request,
    retry: Retry<'_>,
) -> Result<Lease<'c, R::Key>, Error> {
    cache.clear(retry);
    cache.acquire(reader, request, &Pin::Cached, &mut None)
}

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    #[inline(always)]
    fn mark(&self, slot: &Slot, id: u32) -> &Region<R::Key> {
        slot.mark(id);
        // Keeps the mark before the load of the state; see the top of this file.
        compiler_fence(SeqCst);
        // SAFETY: ids come from the index, which holds only 0 and ids that the metadata gave out.
        unsafe { self.regions.get_unchecked(id as usize) }
    }

    /// Takes back the mark that a failed hit may have left.
    #[inline]
    pub(crate) fn clear(&self, Retry(slot): Retry<'_>) {
        drop(slot.and_then(|it| Some(self.hold(self.regions.get(it.id() as usize)?, slot))));
    }

    /// The hit with the steps that [`pin_fast`] leaves out, on the region that one `way` of the index has
    /// named. It finds a slot or counts the lease, fences, sets the clock bit, and asks whatever the
    /// region requires.
    #[inline(never)]
    pub(super) fn hit(
        &self,
        reader: Reader,
        Request { address, len, access }: Request,
        (id, way): (u32, usize),
        caught_up: &mut CaughtUp,
    ) -> Option<Lease<'_, R::Key>> {
        self.is_gate_open().then_some(())?;
        let (region, ring) = (self.region(id), self.slots.ring(reader));
        let conflicts = conflicts_with(access) | CLOSED;
        let slot = ring.and_then(|ring| self.slots.take(ring, false));
        let hold = match slot {
            Some(slot) => self.hold(self.mark(slot, id), Some(slot)),
            None => region.touch(conflicts, ONE_LEASE).then(|| self.hold(region, None))?,
        };
        if !self.has_barrier {
            // The hit's own fence; see the top of this file.
            fence(SeqCst);
        }
        let is_open = region.state() & (conflicts | UNTOUCHED) == 0 || region.touch(conflicts, 0);
        (is_open && region.serves(address, len, conflicts)).then_some(())?;
        // SAFETY: the region was open after it was held.
        let lease = unsafe { hold.confirm() };
        // Asking may apply reports, so a second look follows.
        let is_right = region.state() & ASKS == 0
            || self.ask(&lease, (address, len), caught_up)
                && self.is_gate_open()
                && region.state() & CLOSED == 0;
        let hits = match ring.filter(|_| slot.is_some()) {
            _ if !is_right => return None,
            Some(ring) => ring.count_hit(),
            // Relaxed: only a count.
            None => self.written.counted_hits.fetch_add(1, Relaxed),
        };
        // The first way's region may have gone out of use. Trying that seldom keeps two busy ones cheap.
        if way != 0 && hits % 61 == 0 {
            self.index.swap_ways(address, access);
        }
        Some(lease)
    }

    /// The addresses that `pindown_hit.h` reads, which hold for as long as the cache does not move.
    #[doc(hidden)]
    #[cfg(not(loom))]
    pub fn hit_layout(&self) -> [usize; 9] {
        const {
            assert!(size_of::<Region<R::Key>>() == 64 && size_of::<Slot>() == 16);
            assert!(CLOSED | UNTOUCHED | FENCED | ASKS == 0x9E00 && CHECKED == 0x8000);
        }
        [
            self.slots.rings.as_ptr().expose_provenance(),
            self.slots.all.as_ptr().expose_provenance(),
            ptr::from_ref(&self.gate).expose_provenance(),
            ptr::from_ref(self.environment.journal.head_word()).expose_provenance(),
            ptr::from_ref(self.canary).expose_provenance(),
            self.index.entries.as_ptr().expose_provenance(),
            self.index.entries.len() - 1,
            self.regions.as_ptr().expose_provenance(),
            ptr::from_ref(self.counter).expose_provenance(),
        ]
    }

    /// The id of the region that lies at `address`, which is past the end if none does.
    #[inline]
    pub(super) fn id_at(&self, address: usize) -> usize {
        address.wrapping_sub(self.regions.as_ptr().addr()) / size_of::<Region<R::Key>>()
    }
}

/// A lease as three words, which can be copied and stored. Only pindown interprets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawLease(pub [u64; 3]);

/// Set beside the generation of a raw lease that is counted in its region.
const COUNTED: u64 = 1 << u32::BITS;

/// Turns a lease into numbers, or gives it back if the cache has no slot left. `reader` is the
/// calling thread's.
///
/// A lease from [`pin_fast`] is never given back.
#[inline(always)]
pub fn into_raw<K: Copy>(reader: Reader, lease: Lease<'_, K>) -> Result<RawLease, Lease<'_, K>> {
    let Hold { region, slot, cache } = lease.hold;
    let ticket = || Some((cache.ticket(reader)?, COUNTED));
    let Some((slot, kind)) = slot.map(|slot| (slot, 0)).or_else(ticket) else { return Err(lease) };
    core::mem::forget(lease);
    Ok(RawLease([
        ptr::from_ref(slot).expose_provenance() as u64,
        ptr::from_ref(region).expose_provenance() as u64,
        u64::from(slot.generation.load(Relaxed)) | kind,
    ]))
}

/// How far [`release_fast`] got.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// The lease has ended.
    Done,
    /// [`release_slow`] has to follow.
    Unfinished,
    /// The lease had been released already.
    NotHeld,
}

/// Releases a raw lease with no lock and no call.
///
/// # Safety
/// `lease` came from [`into_raw`] with the same `K`, its cache is alive, and no other
/// thread releases a copy at the same time.
#[inline(always)]
pub unsafe fn release_fast<K: Copy>(RawLease([slot, region, generation]): RawLease) -> Release {
    // SAFETY: the cache is alive, and both lie in its storage.
    let (slot, region): (&Slot, &Region<K>) = unsafe {
        (
            &*ptr::with_exposed_provenance(slot as usize),
            &*ptr::with_exposed_provenance(region as usize),
        )
    };
    if slot.generation.load(Relaxed) != generation as u32 {
        return Release::NotHeld;
    }
    slot.generation.store((generation as u32).wrapping_add(1), Relaxed);
    if free_slot(slot, region) || generation & COUNTED != 0 {
        Release::Unfinished
    } else {
        Release::Done
    }
}

/// Finishes a release, which may deregister the region. It ignores another cache's lease.
///
/// # Safety
/// [`release_fast`] has left this lease unfinished, and it has not been finished since.
#[inline]
pub unsafe fn release_slow<R: Registrar, L: Lock>(
    cache: &Cache<'_, R, L>,
    RawLease([_, region, generation]): RawLease,
) {
    match cache.regions.get(cache.id_at(region as usize)) {
        Some(region) if generation & COUNTED != 0 => after_uncount(region, region.uncount(), cache),
        Some(region) => release_fenced(region, cache),
        None => {}
    }
}

/// Turns a lease into the number of its region, which is above 0 and the same for all its leases.
///
/// The region counts them, so each costs two atomic instructions on a line that threads share.
#[inline]
pub fn into_region<K: Copy>(lease: Lease<'_, K>) -> Result<u64, Error> {
    let region = lease.hold.region;
    core::mem::forget(if lease.is_counted() { lease } else { lease.try_clone()? });
    Ok(ptr::from_ref(region).addr() as u64)
}

/// Releases one lease that [`into_region`] has turned into `region`. It takes no lock, unless that
/// ends the region. Returns `false` if `cache` has no such lease.
///
/// # Safety
/// If the region is this cache's and has leases, one of them is the caller's to release.
#[inline]
pub unsafe fn release_region<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>, region: u64) -> bool {
    let region = cache.regions.get(cache.id_at(region as usize));
    region.and_then(|it| it.try_uncount().map(|state| after_uncount(it, state, cache))).is_some()
}

/// Whether any lease is held, raw or not. Ask before dropping the cache.
pub fn has_leases<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>) -> bool {
    cache.metadata().is_ok_and(|metadata| {
        cache.slots.held(EVERY_SLOT).next().is_some()
            || cache.regions[..metadata.unused as usize].iter().any(|it| it.state() >= ONE_LEASE)
    })
}
