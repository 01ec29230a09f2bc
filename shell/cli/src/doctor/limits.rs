//! What is found out by reading the host's limits.

use std::fs;
use std::path::Path;

use pindown::{Settings, SharedPool};
use pindown_hal::{FileSystem, MemoryLimits, host};

use super::{Finding, Status};
use crate::size::roughly;

pub(super) fn all(settings: &Settings) -> Vec<Finding> {
    let pool = settings
        .shared_size
        .map(|it| it as u64)
        .or(settings.shared_pool_size().ok().map(|it| it.bytes))
        .unwrap_or(0);
    vec![
        memlock(),
        cgroup(),
        huge_pages(),
        shared_space(settings, pool),
        sysv(pool.max(settings.symmetric_size as u64)),
        mappings(),
    ]
}

fn number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn memlock() -> Finding {
    let Some(limit) = host::memlock_limit() else { return Finding::ok("memlock", "no limit") };
    let fix = "set memlock unlimited in /etc/security/limits.conf, LimitMEMLOCK=infinity in systemd, or docker --ulimit memlock=-1";
    let finding = Finding::ok(
        "memlock",
        format_args!("only {} can be pinned at a time", roughly(limit as u64)),
    );
    finding.unless(limit >= host::physical_bytes() / 16, Status::Problem, fix)
}

fn cgroup() -> Finding {
    let limit = MemoryLimits::current().lowest().map(|limit| roughly(limit as u64));
    let found =
        limit.map(|limit| format!("{limit} of memory, of which three quarters may be pinned"));
    Finding::ok("cgroup", found.as_deref().unwrap_or("no limit on memory"))
}

fn huge_pages() -> Finding {
    let size = host::huge_page_size().map_or(0, |size| size.bytes() as u64);
    let free =
        number(&format!("/sys/kernel/mm/hugepages/hugepages-{}kB/free_hugepages", size >> 10))
            .unwrap_or(0);
    let modes =
        fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let mode = modes.split(['[', ']']).nth(1).unwrap_or("never");
    let finding = Finding::ok(
        "huge pages",
        format_args!("{free} free of {} each; transparent: {mode}", roughly(size)),
    );
    finding.unless(
        free != 0 || mode != "never",
        Status::Note,
        "sysctl vm.nr_hugepages=512, for pools that register faster",
    )
}

fn shared_space(settings: &Settings, pool: u64) -> Finding {
    let directory = settings.shm_directory.as_deref().unwrap_or(Path::new("/dev/shm"));
    let file_system = match FileSystem::of(directory) {
        Ok(file_system) => file_system,
        Err(error) => {
            return Finding::ok("shm space", format_args!("{directory:?}: {error}")).unless(
                false,
                Status::Problem,
                "set shm_directory",
            );
        }
    };
    let dead =
        SharedPool::segments(settings).into_iter().flatten().filter(|it| !it.is_alive).count();
    let free =
        file_system.free_bytes.map_or("no limit".into(), |free| format!("{} free", roughly(free)));
    let found = format_args!(
        "{directory:?} has {free}, and a pool needs {}; dead segments: {dead}",
        roughly(pool)
    );
    Finding::ok("shm space", found)
        .unless(dead == 0, Status::Note, "pindown segments --clean")
        .unless(
            !file_system.is_networked,
            Status::Problem,
            "set shm_directory to one that is not on the network",
        )
        .unless(
            file_system.free_bytes.is_none_or(|free| free >= pool),
            Status::Problem,
            "enlarge it (docker --shm-size), run pindown segments --clean, or set shm_backend=sysv",
        )
}

fn sysv(needed: u64) -> Finding {
    let [largest, pages, count] = ["shmmax", "shmall", "shmmni"]
        .map(|name| number(&format!("/proc/sys/kernel/{name}")).unwrap_or(0));
    let total = pages.saturating_mul(host::page_size().bytes() as u64);
    let [one, all] = [largest, total]
        .map(|bytes| if bytes >> 60 == 0 { roughly(bytes) } else { "unlimited".into() });
    let finding =
        Finding::ok("SysV limits", format_args!("shmmax {one}, shmall {all}, shmmni {count}"));
    finding.unless(
        largest.min(total) >= needed && count != 0,
        Status::Note,
        format_args!("raise kernel.shmmax and kernel.shmall to {} or more", roughly(needed)),
    )
}

fn mappings() -> Finding {
    let most = host::max_map_count();
    let finding = Finding::ok(
        "vm.max_map_count",
        format_args!("{most}; new buffers are not cached above half of it"),
    );
    finding.unless(most >= 65_530, Status::Problem, "sysctl vm.max_map_count=262144")
}
