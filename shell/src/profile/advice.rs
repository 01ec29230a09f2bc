//! The causes of misses, and what to do about each.

use pindown_core::cache::{Limit, Misses};
use pindown_core::unstable::Roughly;

use super::ended::Amount;

/// Why a pin had to register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    FirstUse,
    Capacity,
    Released,
    CacheOff,
    Partial,
    Rights,
    Requested,
    NoMonitor,
    SharedMapping,
    Inaccessible,
    Unwatchable,
}

impl Cause {
    pub(crate) const COUNT: usize = Self::Unwatchable as usize + 1;

    /// Each cause with its count, as far as the cache's own counters tell them apart.
    pub(crate) fn counts(misses: &Misses) -> [(Self, u64); Self::COUNT] {
        [
            (Self::FirstUse, misses.absent),
            (Self::Capacity, 0),
            (Self::Released, 0),
            (Self::CacheOff, 0),
            (Self::Partial, misses.partial),
            (Self::Rights, misses.rights),
            (Self::Requested, misses.requested),
            (Self::NoMonitor, misses.no_monitor),
            (Self::SharedMapping, misses.shared_mapping),
            (Self::Inaccessible, misses.inaccessible),
            (Self::Unwatchable, misses.unwatchable),
        ]
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::FirstUse => "first_use",
            Self::Capacity => "capacity",
            Self::Released => "released",
            Self::CacheOff => "cache_off",
            Self::Partial => "partial",
            Self::Rights => "rights",
            Self::Requested => "requested",
            Self::NoMonitor => "no_monitor",
            Self::SharedMapping => "shared_mapping",
            Self::Inaccessible => "inaccessible",
            Self::Unwatchable => "unwatchable",
        }
    }

    /// How many such misses are worth a word. A few of the others are normal.
    pub(super) fn threshold(self) -> u64 {
        match self {
            Self::FirstUse | Self::Requested => u64::MAX,
            Self::Released | Self::Partial | Self::Rights => 100,
            Self::Capacity => 8,
            _ => 1,
        }
    }
}

/// What the sentence for a cause is made from.
pub(super) struct Facts<'f> {
    /// The mapping with most such misses.
    pub(super) mapping: &'f str,
    pub(super) has_monitor: bool,
    /// The limit that has evicted last, and what would have needed no eviction.
    pub(super) shortage: Option<(Limit, Amount)>,
    pub(super) memlock_limit: Option<usize>,
}

/// What to say of a file of which `bytes` are pinned as private copies, if they are worth a word.
pub(super) fn copying(file: &str, bytes: u64) -> Option<String> {
    let bytes = (bytes >= 1 << 20).then_some(Roughly(bytes))?;
    Some(format!(
        "pinning a private mapping of {file:?} has made the kernel copy {bytes} of it, which takes that much \
         more memory; to send from the file's own pages, map it shared and read-only, on Linux 6.2 or later"
    ))
}

/// What is wrong, and the remedy.
pub(super) fn sentence(cause: Cause, facts: &Facts<'_>) -> Option<String> {
    let mapping = facts.mapping;
    Some(match cause {
        // Why a file is not cached is said where that is decided.
        Cause::FirstUse | Cause::Requested | Cause::SharedMapping => return None,
        Cause::Capacity => {
            let (limit, needed) = facts.shortage?;
            // With a sixteenth to spare, in whole MiB or KiB.
            let shift = if needed.bytes < 16 << 20 { 10 } else { 20 };
            let units = (needed.bytes + needed.bytes / 16).div_ceil(1 << shift);
            let (setting, kib) = (
                format!("max_bytes={units}{}", if shift == 10 { 'k' } else { 'm' }),
                units << (shift - 10),
            );
            let remedy = match limit {
                Limit::Regions(most) => format!(
                    "max_regions is {most}; max_regions={} would have held the working set",
                    needed.regions + needed.regions / 16 + 1
                ),
                Limit::Bytes(most)
                    if facts.memlock_limit.is_none_or(|it| it as u64 >= kib << 10) =>
                {
                    format!(
                        "max_bytes is {}; {setting} would have held the working set",
                        Roughly(most as u64)
                    )
                }
                Limit::Bytes(most) => format!(
                    "max_bytes is {}; {setting} with ulimit -l {kib} would have held the working set",
                    Roughly(most as u64)
                ),
                _ => format!(
                    "the device is out of room; ulimit -l {kib} should hold the working set"
                ),
            };
            format!(
                "the cache thrashes for lack of capacity, evicting buffers in {mapping:?} that are used again: {remedy}"
            )
        }
        Cause::Released => format!(
            "buffers in {mapping:?} are released and then registered again; reuse them, allocate them \
             from a pool, or set disable_sbrk=on"
        ),
        Cause::CacheOff => format!(
            "the cache is off, so each use of {mapping:?} registers it: leave_pinned is off, or \
             leave_pinned_pipeline is on; set leave_pinned=auto"
        ),
        Cause::Partial => format!(
            "regions cover only parts of the buffers in {mapping:?}; pin the whole array first"
        ),
        Cause::Rights => format!(
            "buffers in {mapping:?} are pinned with differing rights; ask for the same each time, or set widen_rights=on"
        ),
        Cause::NoMonitor if facts.has_monitor => {
            format!(
                "{mapping:?} is not cached, since no watcher or monitor takes it; see the fallbacks"
            )
        }
        Cause::NoMonitor => format!(
            "the cache is off, so each use of {mapping:?} registers it: no monitor is at work; see the \
             fallbacks, or run pindown doctor PROGRAM"
        ),
        Cause::Inaccessible => format!(
            "{mapping:?} is never cached, since it is PROT_NONE and may be a device's memory; pin it persistently"
        ),
        Cause::Unwatchable => format!(
            "{mapping:?} is never cached, since the monitor cannot watch it; run pindown doctor, allocate \
             from a pool, or pin it persistently"
        ),
    })
}
