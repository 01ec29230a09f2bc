//! The limits on memory of the control groups that this process is in.
//!
//! The kernel does not refuse an allocation that passes one. It kills the process.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::ProcessCGroups;
use procfs_core::process::MountInfos;

use crate::{Error, error, host};

/// The names that one version of cgroups has.
#[derive(Debug)]
struct Names {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` for what the kernel can take back.
    reclaimable: &'static [&'static str],
}

impl Names {
    fn reclaimable_in(&self, statistics: &str) -> usize {
        let fields = statistics.lines().filter_map(|line| line.split_once(' '));
        let reclaimable = fields.filter(|(name, _)| self.reclaimable.contains(name));
        reclaimable.filter_map(|(_, bytes)| bytes.parse().ok()).fold(0, usize::saturating_add)
    }
}

const VERSION_1: Names = Names {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};
/// Above `memory.high`, a process whose pages cannot be reclaimed all but stops.
const VERSION_2: Names = Names {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

#[derive(Debug)]
struct Group {
    directory: PathBuf,
    names: &'static Names,
    limit: usize,
}

impl Group {
    /// What it can still be charged, less a sixteenth of its limit for the rest of the program.
    fn room(&self) -> Option<usize> {
        let statistics = fs::read_to_string(self.directory.join("memory.stat")).ok()?;
        let used = number(&self.directory.join(self.names.usage))?
            .saturating_sub(self.names.reclaimable_in(&statistics));
        Some((self.limit - self.limit / 16).saturating_sub(used))
    }
}

/// This process's group and those above it, as far as they are mounted and have a limit.
#[derive(Debug, Default)]
pub struct MemoryLimits(Vec<Group>);

impl MemoryLimits {
    /// The limits as they are now.
    pub fn current() -> Self {
        let read = |name| fs::read(Path::new("/proc/thread-self").join(name)).unwrap_or_default();
        let (directories, names) =
            directories(&read("cgroup"), &read("mountinfo")).unwrap_or((Vec::new(), &VERSION_2));
        let group = |directory: PathBuf| {
            let limit =
                names.limits.iter().filter_map(|name| number(&directory.join(name))).min()?;
            (limit < host::physical_bytes()).then_some(Group { directory, names, limit })
        };
        Self(directories.into_iter().filter_map(group).collect())
    }

    /// What it makes of `cgroup`, `mountinfo` and `memory.stat`: its directories, and what can be reclaimed. It is for tests.
    pub fn parse([cgroup, mounts, statistics]: [&[u8]; 3]) -> Option<(Vec<PathBuf>, usize)> {
        let (directories, names) = directories(cgroup, mounts)?;
        Some((directories, names.reclaimable_in(&String::from_utf8_lossy(statistics))))
    }

    /// The lowest limit, if there is one.
    pub fn lowest(&self) -> Option<usize> {
        self.0.iter().map(|group| group.limit).min()
    }

    /// How many more bytes fit under every limit, if there is one.
    pub fn room(&self) -> Option<usize> {
        self.0.iter().filter_map(Group::room).min()
    }

    /// Fails unless `bytes` more fit under every limit, without swapping.
    pub fn require_room(&self, bytes: usize) -> Result<(), Error> {
        match self.0.iter().filter_map(|group| Some((group.room()?, group.limit))).min() {
            Some((room, limit)) if room < bytes => Err(error!(
                OutOfMemory,
                "no room for {bytes} more bytes: the cgroup's limit on memory, {limit}, leaves {room}",
                "free some memory, or give the job or the container more"
            )),
            _ => Ok(()),
        }
    }
}

fn number(path: &Path) -> Option<usize> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Those of the group and of the groups above it, from the contents of `cgroup` and `mountinfo`.
fn directories(cgroup: &[u8], mounts: &[u8]) -> Option<(Vec<PathBuf>, &'static Names)> {
    let memberships = host::parse_proc::<ProcessCGroups>(cgroup)?.0;
    // Where both versions are mounted, memory belongs to the first if it names it.
    let older = memberships.iter().find(|it| it.controllers.iter().any(|name| name == "memory"));
    let (own, names) = match older {
        Some(own) => (own, &VERSION_1),
        None => (memberships.iter().find(|it| it.hierarchy == 0)?, &VERSION_2),
    };
    let mounts: MountInfos = host::parse_proc(mounts)?;
    let (top, below) = mounts.iter().find_map(|mount| {
        let is_right = match older {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        };
        let below = Path::new(&own.pathname).strip_prefix(&mount.root).ok().filter(|_| is_right)?;
        Some((&mount.mount_point, below))
    })?;
    Some((below.ancestors().map(|path| top.join(path)).collect(), names))
}
