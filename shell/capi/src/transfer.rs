//! One message's way over the rails, whether at once or as fragments.
#![allow(unsafe_code, reason = "a transfer outlasts the call that started it")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Relaxed, Release};

use pindown::{Choice, Error, Route, unstable};

use crate::boundary::{Outcome, call, call_for, call_for_sized, failure, given, rights};
use crate::context::Handle;
use crate::devices::Keys;
use crate::reserve;

/// One message on its way. Take pieces until there is none, post them, complete each in any order,
/// and take more. One thread at a time uses it.
pub(crate) struct Transfer {
    inner: unstable::Transfer<'static>,
    /// It is not closed while it counts this transfer.
    handle: &'static Handle,
}

/// What one work request carries.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Piece {
    rail: usize,
    /// How far into the message it starts.
    offset: usize,
    /// 0 if there is no piece now: all have been taken, or one has to complete first.
    length: u32,
    /// 0 if the rail needs none.
    has_keys: u32,
    keys: Keys,
    /// The address that a peer uses with the rkey: virtual, or an offset on a zero-based rail.
    remote_address: u64,
}

fn started(
    handle: Option<&'static Handle>,
    route: impl FnOnce(&'static pindown::Context) -> Outcome<Route<'static>>,
) -> Outcome<*mut Transfer> {
    let handle = given(handle, "the context")?;
    reserve::require_a_little()?;
    let inner = unstable::Transfer::new(route(&handle.context)?);
    // Relaxed: the program orders this before a close.
    handle.transfers.fetch_add(1, Relaxed);
    Ok(Box::into_raw(Box::new(Transfer { inner, handle })))
}

/// Starts a message in the best way: over regions that cover it; else registered whole, if
/// leave_pinned is in effect and it fits the limits, or it is small; else as fragments. One that takes several regions
/// goes as their pieces, of which a few are in flight at a time.
#[unsafe(no_mangle)]
extern "C" fn pindown_route(
    context: Option<&'static Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> c_int {
    call_for(out, || {
        started(context, |context| Ok(context.route(address.cast(), length, rights(access)?)?))
    })
}

/// Starts a message that goes all at once, and never as fragments. ENOENT means that no rail has
/// the message registered, and ERANGE that the rails that it would take carry less than half of the
/// bandwidth.
#[unsafe(no_mangle)]
extern "C" fn pindown_choose_rails(
    context: Option<&'static Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> c_int {
    call_for(out, || {
        started(context, |context| {
            match context.choose_rails(address.cast(), length, rights(access)?)? {
                Choice::Rails(plan) => Ok(Route::Direct(plan)),

                Choice::TooLittleBandwidth => Err(failure(
                    libc::ERANGE,
                    "too few rails have the message registered; pipeline it, or copy it",
                )),
                _ => Err(failure(
                    libc::ENOENT,
                    "no rail has the message registered; pipeline it, or copy it",
                )),
            }
        })
    })
}

/// Starts a message that goes as fragments, whatever is registered.
#[unsafe(no_mangle)]
extern "C" fn pindown_pipeline(
    context: Option<&'static Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut Transfer>>,
) -> c_int {
    call_for(out, || {
        started(context, |context| {
            Ok(Route::Pipelined(context.pipeline(address.cast(), length, rights(access)?)?))
        })
    })
}

/// The next piece, registered if need be. `size` is sizeof(*out). A failure releases every piece
/// and is final, so with everything leased it is ENOMEM and not EAGAIN.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_transfer_next(
    transfer: Option<&mut Transfer>,
    out: *mut Piece,
    size: usize,
) -> c_int {
    let next = || {
        let piece = given(transfer, "the transfer")?.inner.next_piece().map_err(Error::from)?;
        let (rail, offset, length, key) =
            piece.map_or((0, 0, 0, None), |it| (it.rail, it.offset, it.len, it.key));
        Ok(Piece {
            rail,
            offset,
            length,
            has_keys: key.is_some().into(),
            keys: key.map_or(Keys::NONE, Into::into),
            remote_address: piece.map_or(0, |it| it.remote_address),
        })
    };
    // SAFETY: the contract.
    unsafe { call_for_sized(out, size, next) }
}

/// Says that the piece at `offset` has arrived, after which its keys may stop working.
#[unsafe(no_mangle)]
extern "C" fn pindown_transfer_complete(transfer: Option<&mut Transfer>, offset: usize) -> c_int {
    call(|| Ok(given(transfer, "the transfer")?.inner.complete(offset)?))
}

/// Releases everything and frees the transfer, whether it is finished, has failed or is cancelled.
/// Returns the bytes that were completed. NULL is accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_transfer_end(transfer: *mut Transfer) -> usize {
    let mut bytes = 0;
    call(|| {
        // SAFETY: the contract, and it came from `started`.
        let Some(Transfer { inner, handle }) =
            (!transfer.is_null()).then(|| *unsafe { Box::from_raw(transfer) })
        else {
            return Ok(());
        };
        bytes = inner.completed();
        drop(inner);
        // Release: its leases are gone before the context can be.
        handle.transfers.fetch_sub(1, Release);
        Ok(())
    });
    bytes
}
