//! From settings and the host's limits to the cache's.

use pindown_core::Registrar;
use pindown_core::cache::Config;
use pindown_core::rails::Policy;
use pindown_hal::{Device, Error, host};

use crate::readers::MAX_READERS;
use crate::settings::{Settings, invalid};

const DEFAULT_MAX_REGIONS: usize = 1 << 20;

/// The policy while nothing stays cached.
pub(crate) fn policy(settings: &Settings) -> Policy {
    let mut policy = Policy::DEFAULT;
    (policy.max_rdma_per_request, policy.leave_pinned) = (settings.max_rdma_per_request, false);
    (policy.min_pipeline_size, policy.fragment_size) =
        (settings.min_pipeline_size, settings.fragment_size);
    policy.pipeline_depth = settings.pipeline_depth;
    policy
}

pub(crate) fn config(settings: &Settings, device: &Device) -> Result<Config, Error> {
    let page_size = settings.page_size.unwrap_or_else(host::page_size);
    if page_size < host::page_size() {
        let least = host::page_size().bytes();
        return Err(invalid(format_args!("page_size must be at least this system's, {least}")));
    }
    let max_regions = match settings.max_regions {
        Some(usize::MAX) => Config::MAX_REGIONS,
        other => other.unwrap_or(DEFAULT_MAX_REGIONS),
    };
    let max_bytes = settings.max_bytes.unwrap_or_else(|| {
        host::memlock_limit().unwrap_or(usize::MAX).min(host::physical_bytes() / 4 * 3)
    });

    let mut config =
        Config::new(page_size, max_regions.min(device.limits().max_regions), max_bytes);
    config.widen_rights = settings.widen_rights;
    // With no slots there is no shortest hit, which could not track its lease.
    config.max_readers = if settings.check_leases { 0 } else { MAX_READERS };
    // Four times what can be pinned, since buffers are scattered. Only what is used is resident.
    config.index_pages = (max_bytes / 4096 * 4).clamp(1 << 16, 1 << 24).next_power_of_two();
    config.validate().map_err(invalid)?;
    Ok(config)
}
