//! The way from every kind of pin to its lease.
#![allow(unsafe_code, reason = "an owned lease borrows from the caches that it keeps open")]

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::{fmt, ptr};

use pindown_core::cache::hit::{self, RawLease, Retry};
use pindown_core::cache::{Pin, Reader};
use pindown_core::{Access, Span};
use pindown_hal::Keys;

use super::User;
use crate::{CacheError, Request, readers};

pub(crate) type CoreLease<'c> = pindown_core::cache::Lease<'c, Keys>;

/// Keeps a buffer registered until it is dropped, on any thread.
///
/// It does not keep the memory alive. If the pages are released, the keys name the old ones.
#[must_use = "the region may be deregistered as soon as the lease is dropped"]
pub struct Lease<'c> {
    /// Dropped by hand, so that the whole drop is small enough to be inlined.
    inner: ManuallyDrop<CoreLease<'c>>,
    caches: &'c User,
    address: usize,
    len: usize,
    is_tracked: bool,
}

/// A [`Lease`] that borrows nothing, to ride along with a transfer in flight.
///
/// ```
/// # use pindown::{Access, Context, Settings};
/// # let context = Context::open(&Settings::default())?;
/// let buffer = vec![0_u8; 8192];
/// let whole = context.pin(buffer.as_ptr(), buffer.len(), Access::empty())?.into_owned()?;
/// let tail = whole.slice(4096..).ok_or("out of range")?;
/// drop((whole, context));
/// std::thread::spawn(move || assert_eq!(tail.len(), 4096)).join().unwrap();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the region may be deregistered as soon as the lease is dropped"]
pub struct OwnedLease {
    /// Always initialised. It borrows from `caches`, and the wrapper keeps the compiler from
    /// assuming that the borrow outlasts a call that drops both.
    inner: MaybeUninit<CoreLease<'static>>,
    caches: User,
    address: usize,
    len: usize,
    /// The memory, if the lease owns it. It is freed after the last slice is released.
    memory: Option<Arc<dyn Send + Sync>>,
}

impl User {
    /// Leases a region on the first rail: the fast half of a pin, and then the slow half.
    #[inline(always)]
    pub(crate) fn pin(&self, request: Request) -> Result<Lease<'_>, CacheError> {
        /// The cold part. It takes the request in pieces, which the fast half has in registers.
        #[cold]
        #[inline(never)]
        fn slow<'c>(
            caches: &'c User,
            (address, len): (usize, usize),
            access: Access,
            retry: Retry<'_>,
        ) -> Result<Lease<'c>, CacheError> {
            caches.pin_slow(Request::new(address, len, access), retry)
        }
        // With no closure, and the lease taken apart, the fast half keeps everything in registers.
        let (inner, is_tracked) = match hit::pin_fast(self.first(), readers::current(), request) {
            Ok(inner) => (inner, false),
            Err(retry) => {
                let mut lease =
                    ManuallyDrop::new(slow(self, request.buffer(), request.access(), retry)?);
                // SAFETY: `lease` is never dropped, and its `inner` is not used again.
                (unsafe { ManuallyDrop::take(&mut lease.inner) }, lease.is_tracked)
            }
        };
        Ok(self.wrap(inner, request, is_tracked))
    }

    /// Under `check_leases` no reader has slots, so a lease that this gives need not be tracked.
    #[inline(always)]
    pub(crate) fn pin_fast(
        &self,
        reader: Reader,
        request: Request,
    ) -> Result<Lease<'_>, Retry<'_>> {
        hit::pin_fast(self.first(), reader, request).map(|it| self.wrap(it, request, false))
    }

    #[inline(always)]
    pub(crate) fn pin_slow(
        &self,
        request: Request,
        retry: Retry<'_>,
    ) -> Result<Lease<'_>, CacheError> {
        let lease = hit::pin_slow(self.first(), readers::assigned(), request, retry);
        Ok(self.lease(self.noted(lease)?, request))
    }

    /// Does any other kind of `pin`, on any rail.
    pub(crate) fn acquire(
        &self,
        rail: usize,
        request: Request,
        pin: Pin,
    ) -> Result<Lease<'_>, CacheError> {
        let lease = self
            .cache_of(rail)
            .and_then(|it| it.acquire(readers::assigned(), request, &pin, &mut None));
        Ok(self.lease(self.noted(lease)?, request))
    }

    #[inline(always)]
    pub(crate) fn lease<'c>(&'c self, inner: CoreLease<'c>, request: Request) -> Lease<'c> {
        self.wrap(inner, request, self.track(request.buffer().0, request.buffer().1))
    }

    #[inline(always)]
    fn wrap<'c>(&'c self, inner: CoreLease<'c>, request: Request, is_tracked: bool) -> Lease<'c> {
        let (address, len) = request.buffer();
        Lease { inner: ManuallyDrop::new(inner), caches: self, address, len, is_tracked }
    }
}

impl<'c> Lease<'c> {
    #[inline]
    fn inner(&self) -> &CoreLease<'c> {
        &self.inner
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> Result<RawLease, Self> {
        // Only a counted lease needs one.
        let reader =
            if self.inner.is_counted() { readers::current_in_library() } else { Reader::SHARED };
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped, and its `inner` is not used again.
        let inner = unsafe { ManuallyDrop::take(&mut this.inner) };
        let raw = hit::into_raw(reader, inner)
            .map_err(|it| Self { inner: ManuallyDrop::new(it), ..*this })?;
        if this.is_tracked {
            this.caches.leased().inspect(|leased| leased.keep(raw, this.address, this.len));
        }
        Ok(raw)
    }

    /// Frees it from the borrow of its context, or of its block.
    pub fn into_owned(self) -> Result<OwnedLease, CacheError> {
        self.owning(None)
    }

    pub(crate) fn owning(
        &self,
        memory: Option<Arc<dyn Send + Sync>>,
    ) -> Result<OwnedLease, CacheError> {
        // SAFETY: the result keeps the caches open for longer than the lease, and never lends
        // the lease out.
        let inner = unsafe {
            std::mem::transmute::<CoreLease<'c>, CoreLease<'static>>(self.inner.try_clone()?)
        };
        self.caches.track(self.address, self.len);
        Ok(OwnedLease {
            inner: MaybeUninit::new(inner),
            caches: self.caches.clone(),
            memory,
            address: self.address,
            len: self.len,
        })
    }
}

impl Drop for Lease<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_tracked {
            self.caches.untrack(self.address, self.len);
        }
        // SAFETY: it is not used again.
        drop(unsafe { ManuallyDrop::take(&mut self.inner) });
    }
}

impl Drop for OwnedLease {
    fn drop(&mut self) {
        self.caches.untrack(self.address, self.len);
        // SAFETY: it is initialised, and not used again.
        unsafe { self.inner.assume_init_drop() };
    }
}

impl OwnedLease {
    #[inline]
    fn inner(&self) -> &CoreLease<'static> {
        // SAFETY: it is initialised until the drop.
        unsafe { self.inner.assume_init_ref() }
    }

    /// Another lease, for `range` within this one's buffer. `None` if the range is outside the
    /// buffer, or the region can count no more leases.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let len = end.checked_sub(start).filter(|_| end <= self.len)?;
        let (inner, caches) =
            (MaybeUninit::new(self.inner().try_clone().ok()?), self.caches.clone());
        caches.track(self.address + start, len);
        Some(Self {
            inner,
            caches,
            address: self.address + start,
            len,
            memory: self.memory.clone(),
        })
    }
}

macro_rules! accessors {
    ($lease:ty, $name:literal) => {
        impl $lease {
            /// The keys of the region.
            #[inline]
            pub fn keys(&self) -> Keys {
                self.inner().key()
            }

            /// Where the buffer starts.
            #[inline]
            pub fn address(&self) -> *mut u8 {
                ptr::with_exposed_provenance_mut(self.address)
            }

            /// The length of the buffer.
            #[inline]
            #[expect(clippy::len_without_is_empty, reason = "it is no collection")]
            pub fn len(&self) -> usize {
                self.len
            }

            /// All that the keys reach: whole pages, and perhaps merged neighbours.
            #[inline]
            pub fn region(&self) -> Span {
                self.inner().region()
            }

            /// The rights that the keys carry.
            pub fn access(&self) -> Access {
                self.inner().access()
            }
        }

        impl fmt::Debug for $lease {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut fields = f.debug_struct($name);
                fields.field("address", &self.address()).field("len", &self.len);
                fields.field("region", &self.region()).field("keys", &self.keys()).finish()
            }
        }
    };
}

accessors!(Lease<'_>, "Lease");
accessors!(OwnedLease, "OwnedLease");
