//! A context's counters and fallbacks.
#![allow(unsafe_code, reason = "writes what C points to")]

use std::ffi::{c_char, c_int};

use pindown::Device;

use crate::boundary::{call, call_for_sized, failure, write_text};
use crate::context::{Handle, context_of};

/// What one rail's cache has done, and what it holds.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Counters {
    hits: u64,
    /// Pins that registered. The next eight are the reasons.
    misses: u64,
    /// No region touched the buffer.
    misses_absent: u64,
    /// Regions held only part of it.
    misses_partial: u64,
    /// A region held it, but with other rights.
    misses_rights: u64,
    /// The caller asked for a region of its own.
    misses_requested: u64,
    /// Not cached: there is no monitor.
    misses_no_monitor: u64,
    /// Not cached: a shared or file-backed mapping.
    misses_shared_mapping: u64,
    /// Not cached: a mapping that the processor cannot access.
    misses_inaccessible: u64,
    /// Not cached: the monitor could not watch it.
    misses_unwatchable: u64,
    merges: u64,
    evictions: u64,
    invalidations: u64,
    /// Times that releases came faster than they were read, which empties the cache.
    overflows: u64,
    failed_deregistrations: u64,
    regions: u64,
    bytes: u64,
    peak_regions: u64,
    peak_bytes: u64,
    max_regions: u64,
    /// For all rails together.
    max_bytes: u64,
    /// Whether whole buffers stay cached, and whether fragments do.
    leave_pinned: u32,
    leave_pinned_pipeline: u32,
    /// The name of the monitor that is at work now.
    monitor: [c_char; 16],
    /// What registers memory on this rail: verbs, io_uring, mlock or custom. Only verbs and your own
    /// registrar give keys for RDMA.
    backend: [c_char; 16],
}

fn word(text: &str) -> [c_char; 16] {
    std::array::from_fn(|index| text.bytes().take(15).nth(index).unwrap_or(0) as c_char)
}

/// The counters of a rail that has a device. `size` is sizeof(*out).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_get_statistics(
    context: Option<&Handle>,
    rail: usize,
    out: *mut Counters,
    size: usize,
) -> c_int {
    let read = || {
        let all = context_of(context)?.statistics()?;
        let it = all.rails.get(rail).ok_or_else(|| {
            failure(libc::EINVAL, "no rail with a device has that number; they count from 0")
        })?;
        let backend = context_of(context)?.devices().nth(rail).map_or("", Device::backend);
        Ok(Counters {
            hits: it.hits,
            misses: it.misses.total(),
            misses_absent: it.misses.absent,
            misses_partial: it.misses.partial,
            misses_rights: it.misses.rights,
            misses_requested: it.misses.requested,
            misses_no_monitor: it.misses.no_monitor,
            misses_shared_mapping: it.misses.shared_mapping,
            misses_inaccessible: it.misses.inaccessible,
            misses_unwatchable: it.misses.unwatchable,
            merges: it.merges,
            evictions: it.evictions,
            invalidations: it.invalidations,
            overflows: it.overflows,
            failed_deregistrations: it.failed_deregistrations,
            regions: it.regions as u64,
            bytes: it.bytes as u64,
            peak_regions: it.peak_regions as u64,
            peak_bytes: it.peak_bytes as u64,
            max_regions: it.max_regions as u64,
            max_bytes: it.max_bytes as u64,
            leave_pinned: all.leave_pinned.into(),
            leave_pinned_pipeline: all.leave_pinned_pipeline.into(),
            monitor: word(&all.monitor.to_string()),
            backend: word(backend),
        })
    };
    // SAFETY: the contract.
    unsafe { call_for_sized(out, size, read) }
}

/// Each thing that was tried and could not be had, with the reason, a line each.
/// ERANGE means that the text was cut short.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_fallbacks(
    context: Option<&Handle>,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    // SAFETY: the contract.
    call(|| unsafe {
        write_text(buffer, size, context_of(context)?.statistics()?.fallbacks.join("\n"))
    })
}
