//! The two halves of a pin and of a release, for an embedder that has work to do between them.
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
#![allow(unsafe_code, reason = "ends a lease that has no owner in Rust")]

use core::ptr;

use super::lease::{Hold, after_uncount, free_slot, release_fenced};
use super::metadata::NONE;
use super::region::{LAGGING, ONE_LEASE, Region};
use super::slots::Slot;
use super::{Cache, Error, Lease, Reader, Request};
use crate::{Lock, Registrar};

/// What a failed [`pin_fast`] has left to undo. It is one word, which C can pass in a register.
///
/// Pass it to [`pin_slow`] on the same cache. Otherwise its reader loses a slot for good, and a
/// region stays leased.
#[must_use]
#[derive(Debug)]
#[repr(transparent)]
pub struct Retry<'c>(pub(super) Option<&'c Slot>);

impl Retry<'_> {
    /// The one to pass if the fast half was not tried.
    pub const NONE: Self = Self(None);
}

/// Leases a cached region with no lock and no call. A failure does not mean that none is cached.
#[inline(always)]
pub fn pin_fast<'c, R: Registrar, L: Lock>(
    cache: &'c Cache<'_, R, L>,
    reader: Reader,
    request: Request,
) -> Result<Lease<'c, R::Key>, Retry<'c>> {
    cache.hit_or_retry(reader, request, LAGGING)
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
    match cache.longer_hit(reader, request) {
        Some(lease) => Ok(lease),
        None => cache.serve(reader, request, &mut None),
    }
}

/// A lease as three words, which can be copied and stored. Only pindown interprets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawLease(pub [u64; 3]);

/// Set beside the generation of a raw lease that is counted in its region.
const COUNTED: u64 = 1 << u32::BITS;

/// Turns a lease into numbers, or gives it back if the calling thread's `reader` has too many.
///
/// A lease from [`pin_fast`] is never given back.
#[inline(always)]
pub fn into_raw<K: Copy>(reader: Reader, lease: Lease<'_, K>) -> Result<RawLease, Lease<'_, K>> {
    let Hold { region, slot, cache } = lease.hold;
    let ticket = || Some((cache.free_ticket(reader).inspect(|it| it.mark(NONE))?, COUNTED));
    let Some((slot, kind)) = slot.map(|slot| (slot, 0)).or_else(ticket) else { return Err(lease) };
    core::mem::forget(lease);
    Ok(RawLease([
        ptr::from_ref(slot).expose_provenance() as u64,
        ptr::from_ref(region).expose_provenance() as u64,
        u64::from(slot.generation()) | kind,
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
    match slot.end_generation(generation as u32) {
        true if free_slot(slot, region) || generation & COUNTED != 0 => Release::Unfinished,
        true => Release::Done,
        false => Release::NotHeld,
    }
}

/// The region of `cache` that lies at `address`, if there is one.
#[inline]
fn region_at<'c, R: Registrar, L: Lock>(
    cache: &'c Cache<'_, R, L>,
    address: u64,
) -> Option<&'c Region<R::Key>> {
    let offset = (address as usize).wrapping_sub(cache.regions.as_ptr().addr());
    cache.regions.get(offset / size_of::<Region<R::Key>>())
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
    match region_at(cache, region) {
        Some(region) if generation & COUNTED != 0 => drop(cache.hold(region, None)),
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
    match lease.hold.slot {
        Some(_) => region.count().then_some(()).ok_or(Error::TooManyLeases)?,
        None => core::mem::forget(lease),
    }
    Ok(ptr::from_ref(region).addr() as u64)
}

/// Releases one lease that [`into_region`] has turned into `region`. It takes no lock, unless that
/// ends the region. Returns `false` if `cache` has no such lease.
///
/// # Safety
/// If the region is this cache's and has leases, one of them is the caller's to release.
#[inline]
pub unsafe fn release_region<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>, region: u64) -> bool {
    let released = region_at(cache, region).and_then(|it| Some((it, it.try_uncount()?)));
    released.map(|(region, state)| after_uncount(region, state, cache)).is_some()
}

/// Whether any lease is held, raw or not. Ask before dropping the cache.
pub fn has_leases<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>) -> bool {
    cache.metadata().is_ok_and(|metadata| {
        cache.readers[..metadata.readers].iter().any(|slots| slots.held().any(|id| id != NONE))
            || cache.regions[..metadata.unused as usize].iter().any(|it| it.state() >= ONE_LEASE)
    })
}
