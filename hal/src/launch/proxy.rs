//! Naming a job after the launcher's own process on this node.
//!
//! MPICH's launcher gives a job no id. But it has one proxy on each node, which makes a socket for
//! each of the job's processes there, and the kernel remembers who has made a socket.
#![allow(unsafe_code, reason = "asks about a descriptor that the launcher has passed")]

use procfs_core::FromRead;
use procfs_core::process::Stat;

/// The id and the starting time of the process that made `socket`, if that is one of our ancestors.
pub(super) fn identity(socket: usize) -> Option<String> {
    let mut maker = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (socket, mut len) = (socket.try_into().ok()?, size_of_val(&maker) as libc::socklen_t);
    // SAFETY: it writes at most `len` bytes, and changes nothing. A failure leaves the id at 0.
    unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut maker).cast(),
            &mut len,
        )
    };
    let status = |id: i32| Stat::from_file(format!("/proc/{id}/stat")).ok();
    // The number may have been closed and reused, as after `MPI_Finalize`.
    let mut ancestors =
        std::iter::successors(status(std::os::unix::process::parent_id() as i32), |it| {
            status(it.ppid)
        });
    ancestors.find(|it| it.pid == maker.pid).map(|it| format!("{}-{}", it.pid, it.starttime))
}
