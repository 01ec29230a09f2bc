//! Leases that are released by their region, as Open MPI and UCX release them.
#![allow(unsafe_code, reason = "leases outlast the call that took them")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pindown::embed::{self, Pinning};
use pindown::{CacheError, Request};

use crate::boundary::{failure, quick_call, quick_call_for, rights};
use crate::context::{Handle, context_of};
use crate::devices::Keys;

/// A region of which the caller holds one lease.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Region {
    keys: Keys,
    /// All that the keys reach.
    start: *mut c_void,
    length: usize,
    /// What pindown_region_put takes. It is above 0, and the same for every lease of the region.
    id: u64,
}

/// Leases a region of `rail`, for a program that keeps something for each region and nothing for
/// each lease. The region counts these leases, so they are slower than pindown_pin's.
/// `pinning` is PINDOWN_PIN, PINDOWN_LOOKUP, PINDOWN_PIN_UNCACHED or PINDOWN_PIN_PERSISTENT, and means
/// what the function of that name does.
#[unsafe(no_mangle)]
extern "C" fn pindown_region_get(
    context: Option<&Handle>,
    rail: usize,
    address: *const c_void,
    length: usize,
    access: u32,
    pinning: u32,
    out: Option<&mut MaybeUninit<Region>>,
) -> c_int {
    quick_call_for(out, || {
        let pinning = match pinning {
            0 => Pinning::Cached,
            1 => Pinning::Lookup,
            2 => Pinning::Uncached,
            3 => Pinning::Persistent,
            _ => {
                return Err(failure(
                    libc::EINVAL,
                    "that is no way of pinning; pass one such as PINDOWN_PIN",
                ));
            }
        };
        let request = Request::new(address.expose_provenance(), length, rights(access)?);
        let region = embed::get_region(context_of(context)?, rail, request, pinning)?;
        let embed::Region { id, keys, pages, .. } = region.ok_or(CacheError::NotCached)?;
        let start = ptr::with_exposed_provenance_mut(pages.start());
        Ok(Region { keys: keys.into(), start, length: pages.len(), id })
    })
}

/// Releases one lease from pindown_region_get, on any thread. Call it once for each: a call too many
/// gives EINVAL only if the region has no lease left.
#[unsafe(no_mangle)]
extern "C" fn pindown_region_put(context: Option<&Handle>, id: u64) -> c_int {
    // SAFETY: the contract.
    quick_call(|| match unsafe { embed::put_region(context_of(context)?, id) } {
        true => Ok(()),
        false => {
            Err(failure(libc::EINVAL, "the context has no lease of that region; put each once"))
        }
    })
}
