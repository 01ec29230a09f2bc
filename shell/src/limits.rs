//! From settings and the host's limits to the cache's.

use pindown_core::Registrar;
use pindown_core::cache::Config;
use pindown_hal::{Device, Error, host};

use crate::readers::MAX_READERS;
use crate::settings::{Settings, invalid};

const DEFAULT_MAX_REGIONS: usize = 1 << 20;

pub(crate) fn config(settings: &Settings, device: &Device) -> Result<Config, Error> {
    let page_size = settings.page_size.unwrap_or_else(host::page_size);
    if page_size < host::page_size() {
        let least = host::page_size().bytes();
        return Err(invalid(format_args!("page_size must be at least this system's, {least}")));
    }
    let max_regions = settings.max_regions.unwrap_or(DEFAULT_MAX_REGIONS);
    let max_bytes = settings.max_bytes.unwrap_or_else(|| {
        host::memlock_limit().unwrap_or(usize::MAX).min(host::physical_bytes() / 4 * 3)
    });

    let mut config =
        Config::new(page_size, max_regions.min(device.limits().max_regions), max_bytes);
    config.widen_rights = settings.widen_rights;
    config.max_readers = MAX_READERS;
    // Four times what can be pinned, since buffers are scattered. Only what is used is resident.
    config.index_pages =
        (max_bytes / page_size.bytes() * 4).clamp(1 << 16, 1 << 24).next_power_of_two();
    config.validate().map_err(invalid)?;
    Ok(config)
}
