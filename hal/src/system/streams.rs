//! Keeping new descriptors from becoming standard streams that the program has closed.

use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};
use scopeguard::guard;

use super::descriptor::{KeptFile, inode_of};
use super::lock::locked;
use super::process::PerProcess;

/// The files that stand in for closed streams, and how many threads rely on them.
static PLUGS: PerProcess<Mutex<(Vec<KeptFile>, usize)>> = PerProcess::new();

/// Runs `open` so that no descriptor that it makes becomes a standard stream, where another thread's
/// `printf` would write to it. Meanwhile the closed streams are files that refuse as closed ones do.
pub(crate) fn above_standard_streams<T>(open: impl FnOnce() -> T) -> T {
    let plug = |number| {
        inode_of(number).is_none().then_some(())?;
        let file = rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        file.ok().map(KeptFile::in_place)
    };
    let _share = PLUGS.get_or_default().map(|plugs| {
        let (files, users) = &mut *locked(plugs);
        files.extend((0..3).filter_map(plug));
        *users += 1;
        guard(plugs, |plugs| {
            let (files, users) = &mut *locked(plugs);
            *users -= 1;
            files.retain(|_| *users != 0);
        })
    });
    open()
}
