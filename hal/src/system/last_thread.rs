//! Ending a process in which only pindown's threads are left.
//!
//! After `main` has called `pthread_exit`, libc calls `exit(0)` when the last thread ends. It counts
//! pindown's threads too, which would so keep the process alive for good.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::FromRead;
use procfs_core::process::Stat;

use super::thread::Thread;

/// How the names start of the threads that are not the program's: any pindown's, and io_uring's.
/// The first two look whether they are alone.
const HELPERS: [&str; 5] =
    ["pindown-keeper", "pindown-collect", "pindown-monitor", "iou-wrk-", "iou-sqp-"];

/// Exits as libc would if none of the program's threads is left. Returns whether it has begun to.
///
/// Of the threads that call this, in any copy of pindown, only one acts. That thread has
/// the program's descriptors, to which `exit` flushes. Until `main` has ended, nothing is allocated.
pub(crate) fn exit_if_alone() -> bool {
    // The first thread gives up its directory as it ends.
    if rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self/cwd", &mut [0; 1]).is_ok()
        || is_alone() != Some(true)
    {
        return false;
    }
    let exit = || std::process::exit(0);
    // The program's exit handlers may need more stack than this thread has.
    Thread::spawn_ordinary(c"exit", exit).map_or_else(|_| exit(), drop);
    true
}

fn is_alone() -> Option<bool> {
    let status = |thread: &Path| Stat::from_file(thread.join("stat")).ok();
    let (process, me) = (Path::new("/proc/self"), status("/proc/thread-self".as_ref())?);
    (status(process)?.state == 'Z').then_some(())?;
    let threads = fs::read_dir(process.join("task")).ok()?.flatten().map(|it| it.path());
    let helpers: Vec<(Stat, PathBuf)> = threads
        .filter_map(|path| Some((status(&path)?, path)))
        .filter(|(it, _)| it.state != 'Z' && HELPERS.iter().any(|name| it.comm.starts_with(name)))
        .collect();
    // A list can miss a thread that starts while another ends. The count is of one moment, at
    // which all the helpers were alive.
    let is_all = status(process)?.num_threads == helpers.len() as i64 + 1
        && helpers.iter().all(|(_, path)| path.exists());
    Some(
        is_all
            && helpers.iter().all(|(it, _)| !HELPERS[..2].contains(&&*it.comm) || it.pid >= me.pid),
    )
}
