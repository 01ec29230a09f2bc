//! A buffer of any size on every rail.
#![allow(unsafe_code, reason = "hands out and takes back handles")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::boundary::{self, call_for, call_to_open, given, rights, write_list};
use crate::context::{Handle, context_of};
use crate::devices::Keys;
use crate::reserve;

/// A buffer that is registered with every rail.
pub(crate) struct Registration(pindown::Registration);

/// A range that is registered with one rail, and its keys there.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MemoryRegion {
    rail: usize,
    /// On a zero-based rail, offsets count from here.
    start: *mut c_void,
    length: usize,
    keys: Keys,
}

/// Registers a buffer of any size with every rail, on several threads and in as many regions as it takes. After a
/// failure, none of it is registered. Pins and routes inside it hit, if they ask for no other rights than `access`.
#[unsafe(no_mangle)]
extern "C" fn pindown_register(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut Registration>>,
) -> c_int {
    call_to_open(out, || {
        reserve::require(boundary::BYTES_TO_OPEN)?;
        let registration =
            context_of(context)?.register(address.cast(), length, rights(access)?)?;
        Ok(Box::into_raw(Box::new(Registration(registration))))
    })
}

/// Lists the first `capacity` of its regions, by their addresses and then their rails, and gives the count of all.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_registration_regions(
    registration: Option<&Registration>,
    regions: *mut MemoryRegion,
    capacity: usize,
    out: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    call_for(out, || {
        let all = given(registration, "the registration")?.0.regions().map(|it| MemoryRegion {
            rail: it.rail,
            start: ptr::with_exposed_provenance_mut(it.span.start()),
            length: it.span.len(),
            keys: it.keys.into(),
        });
        // SAFETY: the contract.
        unsafe { write_list(regions, capacity, all) }
    })
}

/// Ends a registration. A region that is still leased goes with its last lease. NULL is accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_deregister(registration: *mut Registration) -> c_int {
    // SAFETY: the contract, and it came from `pindown_register`.
    let own = (!registration.is_null()).then(|| unsafe { Box::from_raw(registration) });
    boundary::call(|| Ok(own.map_or(Ok(()), |it| it.0.close())?))
}
