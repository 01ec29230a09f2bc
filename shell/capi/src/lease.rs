//! Pinning and unpinning.
#![allow(unsafe_code, reason = "leases outlast the call that took them")]

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use pindown::embed::{self, RawLease, Release, Retry};
use pindown::{Access, CacheError, Context, Lease, RailKey, Request};

use crate::boundary::{Outcome, call, call_for, failure, given, quick_call, rights};
use crate::context::Handle;
use crate::devices::Keys;
use crate::reserve;

/// How many buffers of a batch are pinned together.
const BATCH: usize = 1024;

/// Proof that a region stays registered. It may be copied, and unpinned once on any thread.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Ticket {
    keys: Keys,
    /// All that the keys reach: whole pages, and perhaps merged neighbours.
    region_start: *mut c_void,
    region_length: usize,
    /// For pindown alone.
    internal: [u64; 5],
}

/// One buffer of a batch.
#[repr(C)]
pub(crate) struct Buffer {
    address: *const c_void,
    length: usize,
    access: u32,
}

impl Ticket {
    const NONE: Self = Self {
        keys: Keys::NONE,
        region_start: ptr::null_mut(),
        region_length: 0,
        internal: [0; _],
    };

    /// Turns a lease into a ticket, whose private words are the handle's stamp and a raw lease.
    #[inline(always)]
    fn new(handle: &Handle, lease: Lease<'_>) -> Outcome<Self> {
        let (keys, region) = (lease.keys().into(), lease.region());
        let RawLease([first, second, third]) = embed::into_raw(lease).map_err(|_| {
            failure(libc::EAGAIN, "the context has its limit of leases; release some")
        })?;
        let (region_start, internal) = (
            ptr::with_exposed_provenance_mut(region.start()),
            [handle.stamp, first, second, third, 0],
        );
        Ok(Self { keys, region_start, region_length: region.len(), internal })
    }

    #[inline]
    fn raw(&self) -> RawLease {
        let [_, raw @ .., _] = self.internal;
        RawLease(raw)
    }
}

type Out<'o> = Option<&'o mut MaybeUninit<Ticket>>;

#[inline]
fn pinning<'c>(
    handle: Option<&'c Handle>,
    access: u32,
    out: Out<'_>,
    pin: impl FnOnce(&'c Context, Access) -> Result<RailKey<Lease<'c>>, CacheError>,
) -> c_int {
    call_for(out, || {
        let handle = given(handle, "the context")?;
        match pin(&handle.context, rights(access)?)? {
            RailKey::Leased(lease) => Ticket::new(handle, lease),
            RailKey::NotNeeded => Ok(Ticket::NONE),
            RailKey::Unregistered => Err(CacheError::NotCached.into()),
        }
    })
}

/// Leases a region that covers the buffer, on the first rail, registering one if need be.
/// EAGAIN means that leases are in the way: unpin something and try again. A len of 0 is refused.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    let (mut out, mut retry) = (out, Retry::NONE);
    if let (Some(handle), Some(out), Some(access)) = (context, &mut out, Access::from_bits(access))
    {
        match embed::pin_fast(&handle.context, Request::new(address.addr(), length, access)) {
            Err(failed) => retry = failed,
            Ok(lease) => {
                // It cannot fail, since such a lease always becomes raw.
                out.write(Ticket::new(handle, lease).unwrap_or(Ticket::NONE));
                return 0;
            }
        }
    }
    pin_slowly(context, address, length, access, out, retry)
}

/// For pindown_hit.h alone: finishes a pin. `marked` is the slot that a failed hit has left marked, if any.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_finish_pin(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
    marked: *mut c_void,
) -> c_int {
    if marked.is_null() {
        return pindown_pin(context, address, length, access, out);
    }
    // SAFETY: a `Retry` is a pointer to that slot.
    pin_slowly(context, address, length, access, out, unsafe {
        mem::transmute::<*mut c_void, Retry<'_>>(marked)
    })
}

/// For pindown_hit.h alone: finishes an unpin, which may have freed the lease's slot already.
#[unsafe(no_mangle)]
extern "C" fn pindown_finish_unpin(
    context: Option<&Handle>,
    lease: Option<&mut Ticket>,
    is_freed: c_int,
) {
    match (context, lease) {
        (Some(handle), Some(lease)) if is_freed != 0 => finish_unpin(handle, lease),
        (_, lease) => pindown_unpin(context, lease),
    }
}

/// The slow half of `pindown_pin`. It has the same calling convention, so that it can be jumped to.
#[inline(never)]
extern "C" fn pin_slowly(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Out<'_>,
    retry: Retry<'_>,
) -> c_int {
    call_for(out, move || {
        let handle = given(context, "the context")?;
        let request = Request::new(address.expose_provenance(), length, rights(access)?);
        Ticket::new(handle, embed::pin_slow(&handle.context, request, retry)?)
    })
}

/// Releases a lease. Releasing it again, or one whose pin failed, does nothing. Nor does releasing
/// a copy again, which is logged, but two threads must not release copies at the same moment.
#[unsafe(no_mangle)]
extern "C" fn pindown_unpin(context: Option<&Handle>, lease: Option<&mut Ticket>) {
    match (context, lease) {
        (Some(handle), Some(lease)) if lease.internal[0] == handle.stamp => {
            // SAFETY: the words came from `Ticket::new`, for this context.
            match unsafe { embed::release_fast(lease.raw()) } {
                Release::Done => lease.internal[0] = 0,
                Release::Unfinished => finish_unpin(handle, lease),
                Release::NotHeld => log_mistake(context),
            }
        }
        (_, Some(lease)) if lease.internal[0] != 0 => log_mistake(context),
        _ => {}
    }
}

/// The slow half of `pindown_unpin`, with a calling convention that can be jumped to.
#[cold]
#[inline(never)]
extern "C" fn finish_unpin(handle: &Handle, lease: &mut Ticket) {
    lease.internal[0] = 0;
    quick_call(|| {
        // SAFETY: the callers have left it unfinished, and it has just lost its owner.
        unsafe { embed::release_slow(&handle.context, lease.raw()) };
        Ok(())
    });
}

/// It leaves the last error alone, since an unpin often follows the failure that the caller will print.
#[cold]
#[inline(never)]
extern "C" fn log_mistake(context: Option<&Handle>) {
    if context.is_none_or(|handle| !handle.context.is_inherited()) {
        call(|| {
            log::warn!(
                "a lease has been released already, or is another context's; unpin each once"
            );
            Ok(())
        });
    }
}

/// Pins all of the buffers or none, with at most one system call for each 1,024 hits. Among each
/// 1,024, those that miss, adjoin and have the same rights are registered together.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_pin_batch(
    context: Option<&Handle>,
    buffers: *const Buffer,
    count: usize,
    out: *mut Ticket,
) -> c_int {
    call(|| {
        let handle = given(context, "the context")?;
        if count == 0 {
            return Ok(());
        }
        given((!buffers.is_null() && !out.is_null()).then_some(()), "an array")?;
        // SAFETY: the contract.
        let (buffers, out) = unsafe {
            (slice::from_raw_parts(buffers, count), slice::from_raw_parts_mut(out.cast(), count))
        };
        out.fill(MaybeUninit::new(Ticket::NONE));
        // In parts, so that a batch of any size needs little memory.
        let pin = |(buffers, out): (&[Buffer], &mut [MaybeUninit<Ticket>])| {
            let request = |it: &Buffer| {
                Ok(Request::new(it.address.expose_provenance(), it.length, rights(it.access)?))
            };
            let requests = buffers.iter().map(request).collect::<Outcome<Vec<_>>>()?;
            let mut pairs = handle.context.pin_batch(&requests)?.into_iter().zip(out);
            pairs.try_for_each(|(lease, place)| {
                Ticket::new(handle, lease).map(|it| _ = place.write(it))
            })
        };
        let mut pin_in_parts = |part: usize| {
            buffers.chunks(part).zip(out.chunks_mut(part)).try_for_each(pin).inspect_err(|_| {
                for place in &mut *out {
                    // SAFETY: every one has been written.
                    pindown_unpin(context, Some(unsafe { place.assume_init_mut() }));
                    place.write(Ticket::NONE);
                }
            })
        };
        match pin_in_parts(BATCH) {
            // Only the whole batch can tell whether its own leases are what is in the way.
            Err(failure) if failure.is(libc::EAGAIN) && count > BATCH => {
                reserve::require(count.saturating_mul(2 * size_of::<(Request, Lease<'_>)>()))?;
                pin_in_parts(count)
            }
            outcome => outcome,
        }
    })
}

/// Leases a region that covers the buffer, and never registers one. ENOENT means that no region
/// covers the buffer.
#[unsafe(no_mangle)]
extern "C" fn pindown_lookup(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        Ok(context
            .lookup(address.cast(), length, access)?
            .map_or(RailKey::Unregistered, RailKey::Leased))
    })
}

/// Registers the buffer for this lease alone, past the cache but within its limits.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_uncached(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.pin_uncached(address.cast(), length, access).map(RailKey::Leased)
    })
}

/// Leases a region that is never evicted, under any monitor and in any kind of mapping. You vouch that
/// its file, if it has one, loses no pages. An unmap ends it if the monitor can see that.
/// Otherwise, as with memory from cudaMallocAsync, revoke or invalidate it before its pages go.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_persistent(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.pin_persistent(address.cast(), length, access).map(RailKey::Leased)
    })
}

/// Registers `length` bytes at `offset` in a dma-buf with one rail, for this lease alone. Work requests
/// name the first of them as `address`, which has to lie as far into a page as `offset` does. The
/// descriptor may be closed afterwards. ENOTSUP means that the device cannot register a dma-buf.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_dmabuf(
    context: Option<&Handle>,
    rail: usize,
    descriptor: c_int,
    offset: u64,
    address: u64,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        if descriptor < 0 {
            return Err(CacheError::Config("the descriptor is negative; pass that of a dma-buf"));
        }
        // SAFETY: the contract.
        let dmabuf = unsafe { BorrowedFd::borrow_raw(descriptor) };
        context
            .pin_dmabuf(rail, (dmabuf, offset), address as usize, length, access)
            .map(RailKey::Leased)
    })
}

/// Leases a region that covers the buffer on one rail, registering one if need be. For a rail that
/// needs no key, the lease is all zeros.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_on(
    context: Option<&Handle>,
    rail: usize,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.pin_on(rail, address.cast(), length, access)
    })
}

/// Leases the smallest region of one rail that covers the buffer, and makes one only under
/// leave_pinned. Otherwise it returns ENOENT.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_tightest(
    context: Option<&Handle>,
    rail: usize,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.pin_tightest(rail, address.cast(), length, access)
    })
}

/// Leases a region for one fragment on one rail, as the receiver of a pipeline needs. It stays
/// cached only under leave_pinned_pipeline.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin_fragment(
    context: Option<&Handle>,
    rail: usize,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.pin_fragment(rail, address.cast(), length, access)
    })
}
