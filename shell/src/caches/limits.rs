//! What the settings, the kernel and the devices allow a cache.

use pindown_core::Registrar;
use pindown_core::cache::Config;
use pindown_hal::{Device, Error, error, host};

use super::Allowance;
use crate::readers::MAX_READERS;
use crate::settings::Settings;

const DEFAULT_MAX_REGIONS: usize = 1 << 20;
/// Only those that are used are resident.
const MAX_SPARE_SLOTS: usize = 1 << 21;
/// About what the metadata of one region takes.
const REGION_BYTES: usize = 128;

/// The limits of one of the caches of `rails`.
pub(crate) fn config(
    settings: &Settings,
    device: &Device,
    rails: usize,
    allowance: &Allowance,
) -> Result<Config, Error> {
    let page_size = settings.page_size.unwrap_or_else(host::page_size);
    if page_size < host::page_size() {
        let least = host::page_size().bytes();
        return Err(error!(InvalidInput, "page_size must be at least this system's, {least}"));
    }
    let max_bytes = allowance.expected();
    // Half for the regions, and half for the index.
    let table_bytes = host::sparse_table_limit().map_or(usize::MAX, |limit| limit / rails / 2);
    let max_regions = match settings.max_regions {
        Some(usize::MAX) => Config::MAX_REGIONS,
        Some(count) => count,
        // One more than `max_bytes` holds, so that it is the limit that errors name.
        None => (max_bytes / page_size.bytes() + 1)
            .min((table_bytes / REGION_BYTES).clamp(1024, DEFAULT_MAX_REGIONS)),
    };

    let mut config =
        Config::new(page_size, max_regions.min(device.limits().max_regions), max_bytes);
    config.widen_rights = settings.widen_rights;
    // With no slots there is no shortest hit, which could not track its lease.
    config.max_readers = if settings.check_leases { 0 } else { MAX_READERS };
    config.spare_slots = (table_bytes / 64).clamp(1 << 14, MAX_SPARE_SLOTS);
    // Four times what can be pinned, since buffers are scattered. Only what is used is resident.
    let index_pages = (max_bytes / 4096 * 4).clamp(1 << 16, 1 << 24).next_power_of_two();
    config.index_pages = index_pages.min(1 << (table_bytes / 4).max(1 << 14).ilog2());
    config.validate()?;
    Ok(config)
}

/// Why a fork can take pinned pages from this process, if it can.
pub(super) fn fork_hazard(device: &Device) -> Option<String> {
    match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => match verbs.fork_safety() {
            pindown_hal::ForkSafety::Unprotected(reason) => Some(reason.clone()),
            _ => None,
        },
        _ if host::copies_pinned_pages_on_fork() => None,
        _ => Some("this kernel does not show that it copies them for the child".into()),
    }
}

/// Whether `mprotect` would move a pool's private pages, and shared ones can take their place.
///
/// On the kernels in question only verbs is known to take shared pages. They also have to be hidden
/// from children, which costs nothing only where a child lacks the pools' memory anyway.
pub(super) fn needs_shared_pages<'d>(mut devices: impl Iterator<Item = &'d Device>) -> bool {
    let hides = |device: &Device| match device {
        #[cfg(feature = "verbs")]
        Device::Verbs(verbs) => *verbs.fork_safety() != pindown_hal::ForkSafety::Copied,
        _ => false,
    };
    devices.all(hides) && host::mprotect_moves_pinned_pages()
}
