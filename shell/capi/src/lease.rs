//! Pinning and unpinning.
#![allow(unsafe_code, reason = "leases outlast the call that took them")]

use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::{ptr, slice};

use pindown::for_c::{RawLease, Refusal, Release};
use pindown::{Access, CacheError, Context, Lease, RailKey, Request};

use crate::boundary::{Outcome, call, call_for, failure, given, rights};
use crate::context::Handle;
use crate::devices::Keys;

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

    /// Its private words are its owner's id and a raw lease, or that id + 1 and a kept one's number.
    #[inline(always)]
    fn describing(handle: &Handle, lease: &Lease<'_>) -> Self {
        let (region, internal) = (lease.region(), [handle.id, 0, 0, 0, 0]);
        Self {
            keys: lease.keys().into(),
            region_start: ptr::with_exposed_provenance_mut(region.start()),
            region_length: region.len(),
            internal,
        }
    }

    #[inline(always)]
    fn in_slot(handle: &Handle, lease: &Lease<'_>, raw: RawLease) -> Self {
        let mut ticket = Self::describing(handle, lease);
        ticket.internal[1..4].copy_from_slice(&[
            raw.slot as u64,
            raw.region as u64,
            raw.generation.into(),
        ]);
        ticket
    }

    fn new(handle: &Handle, lease: Lease<'_>) -> Outcome<Self> {
        if let Some(raw) = lease.raw() {
            return Ok(Self::in_slot(handle, &ManuallyDrop::new(lease), raw));
        }
        let mut ticket = Self::describing(handle, &lease);
        ticket.internal[..2].copy_from_slice(&[handle.id + 1, keep(handle, lease)?]);
        Ok(ticket)
    }

    #[inline(always)]
    fn raw(&self) -> RawLease {
        let [_, slot, region, generation, _] = self.internal;
        RawLease { slot: slot as usize, region: region as usize, generation: generation as u32 }
    }
}

#[cold]
fn keep(handle: &Handle, lease: Lease<'_>) -> Outcome<u64> {
    let mut kept = handle.kept()?;
    kept.last_lease += 1;
    let number = kept.last_lease;
    // SAFETY: the handle does not move, and is not closed while it keeps a lease.
    kept.leases.insert(number, unsafe { std::mem::transmute::<Lease<'_>, Lease<'static>>(lease) });
    Ok(number)
}

#[cold]
fn release_kept(handle: &Handle, number: u64) -> bool {
    // It is dropped once the lock is free, since that may call the registrar.
    let lease = handle.kept().ok().and_then(|mut kept| kept.leases.remove(&number));
    lease.is_some()
}

type Out<'o> = Option<&'o mut MaybeUninit<Ticket>>;

#[inline(always)]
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
            RailKey::Unregistered => {
                Err(failure(libc::ENOENT, "no region covers that buffer; pin it"))
            }
        }
    })
}

/// Leases a region that covers the buffer, on the first rail, registering one if need be.
/// EAGAIN means that everything is leased: unpin something and try again.
#[unsafe(no_mangle)]
extern "C" fn pindown_pin(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<Ticket>>,
) -> c_int {
    let (mut out, mut refusal) = (out, Refusal::CLEAN);
    if let (Some(handle), Some(out), Some(access)) = (context, &mut out, Access::from_bits(access))
    {
        match handle.context.try_pin(address.cast(), length, access) {
            Err(refused) => refusal = refused,
            // Such a hit always has a slot.
            Ok(lease) => {
                let lease = ManuallyDrop::new(lease);
                out.write(
                    lease.raw().map_or(Ticket::NONE, |raw| Ticket::in_slot(handle, &lease, raw)),
                );
                return 0;
            }
        }
    }
    pin_slowly(context, address, length, access, out, refusal)
}

/// It has the calling convention of `pindown_pin`, which can then jump to it.
#[inline(never)]
extern "C" fn pin_slowly(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Out<'_>,
    refusal: Refusal<'_>,
) -> c_int {
    pinning(context, access, out, |context, access| {
        context.clear(refusal);
        context.pin(address.cast(), length, access).map(RailKey::Leased)
    })
}

/// Releases a lease. Releasing it again, or one whose pin failed, does nothing. Nor does releasing
/// a copy again, which is logged, but two threads must not release copies at the same moment.
#[unsafe(no_mangle)]
extern "C" fn pindown_unpin(context: Option<&Handle>, lease: Option<&mut Ticket>) {
    match (context, lease) {
        (Some(handle), Some(lease)) if lease.internal[0] == handle.id => {
            // SAFETY: the words came from `in_slot`, for this context.
            match unsafe { handle.context.release_raw(lease.raw()) } {
                Release::Done => lease.internal[0] = 0,
                Release::Unfinished => finish_unpin(handle, lease),
                Release::NotHeld => unpin_slowly(context, Some(lease)),
            }
        }
        (_, lease) => unpin_slowly(context, lease),
    }
}

/// Like `pin_slowly`, this and the next can be jumped to.
#[cold]
#[inline(never)]
extern "C" fn finish_unpin(handle: &Handle, lease: &mut Ticket) {
    lease.internal[0] = 0;
    call(|| {
        handle.context.finish_release(lease.raw());
        Ok(())
    });
}

/// It leaves the last error alone, since it often follows the failure that the caller will print.
#[cold]
#[inline(never)]
extern "C" fn unpin_slowly(context: Option<&Handle>, lease: Option<&mut Ticket>) {
    let Some(lease) = lease.filter(|lease| lease.internal[0] != 0) else { return };
    let [owner, number, ..] = lease.internal;
    call(|| {
        match context {
            Some(handle) if handle.context.is_inherited() => {}
            Some(handle) if owner == handle.id + 1 && release_kept(handle, number) => {
                lease.internal[0] = 0
            }
            _ => log::warn!(
                "a lease has been released already, or is another context's; unpin each once"
            ),
        }
        Ok(())
    });
}

/// Pins all of the buffers or none, with at most one system call for all the hits.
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
        let request = |it: &Buffer| {
            Ok(Request::new(it.address.expose_provenance(), it.length, rights(it.access)?))
        };
        let leases =
            handle.context.pin_batch(&buffers.iter().map(request).collect::<Outcome<Vec<_>>>()?)?;
        // Only a forked child fails in here, and it has no leases.
        leases
            .into_iter()
            .zip(out)
            .try_for_each(|(lease, place)| Ticket::new(handle, lease).map(|it| _ = place.write(it)))
    })
}

/// Like pindown_pin, but it never registers. ENOENT means that no region covers the buffer.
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

/// Like pindown_pin, but the region is never evicted, under any monitor and in any kind of mapping.
/// Revoke or invalidate it before its pages are released.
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

/// Like pindown_pin, on any rail. For one that needs no key, the lease is all zeros.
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

/// The same, but it takes the smallest region that covers the buffer, and makes one only under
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

/// Like pindown_pin_on, for the receiver of a fragment. It stays cached only under leave_pinned_pipeline.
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
