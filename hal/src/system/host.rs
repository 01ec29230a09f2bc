//! Facts about this host, and small services of its kernel.
#![allow(unsafe_code, reason = "calls libc")]

use std::cell::Cell;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use pindown_core::{PageSize, Span};
use procfs_core::{FromBufRead, Meminfo};
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::process::{Resource, Rlimit};
use rustix::system::uname;
use rustix::thread::CapabilitySet;

pub use crate::system::pinned_pages::{copies_pinned_pages_on_fork, mprotect_moves_pinned_pages};
use crate::system::raw::raw;

/// The size of an ordinary page.
#[inline]
pub fn page_size() -> PageSize {
    /// Kept, since the hooks need it at every call. Relaxed: it guards no memory.
    static BYTES: AtomicUsize = AtomicUsize::new(0);
    if BYTES.load(Relaxed) == 0 {
        // SAFETY: it only reads.
        BYTES.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize, Relaxed);
    }
    PageSize::new(BYTES.load(Relaxed)).unwrap_or(PageSize::KIB_4)
}

/// The size of the host's memory.
pub fn physical_bytes() -> usize {
    // SAFETY: it only reads.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    (pages as usize).saturating_mul(page_size().bytes())
}

/// How many processors this process may use at once.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// How many bytes this process may pin once it has raised its soft limit, or `None` if it has no limit or is
/// exempt from it.
#[doc(alias = "RLIMIT_MEMLOCK")]
pub fn memlock_limit() -> Option<usize> {
    let hard = rustix::process::getrlimit(Resource::Memlock).maximum?;
    hard.try_into().ok().filter(|_| !may_lock_anything())
}

/// Raises the soft limit on pinning to the hard one, and returns whether that was higher.
pub(crate) fn raise_memlock_limit() -> bool {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Memlock);
    current != maximum
        && rustix::process::setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum })
            .is_ok()
}

/// What the host could still give to programs without swapping.
pub fn available_bytes() -> Option<usize> {
    read_proc::<Meminfo>("meminfo")?.mem_available?.try_into().ok()
}

/// How many addresses one table that is mostly unused may take, or `None` if they cost nothing.
///
/// That is a 64th of `ulimit -v` or `ulimit -d`, and at most 16 MiB where the kernel never overcommits.
pub fn sparse_table_limit() -> Option<usize> {
    let shares = [Resource::As, Resource::Data].into_iter().filter_map(limit).map(|it| it / 64);
    shares.chain(never_overcommits().then_some(16 << 20)).min()
}

pub(crate) fn never_overcommits() -> bool {
    fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"))
}

#[inline(never)] // As for `inode_of`.
pub(crate) fn limit(resource: Resource) -> Option<usize> {
    rustix::process::getrlimit(resource).current.map(|it| it.try_into().unwrap_or(usize::MAX))
}

/// Parses a file under `/proc`, in which paths need not be UTF-8.
pub(crate) fn read_proc<T: FromBufRead>(name: &str) -> Option<T> {
    parse_proc(&fs::read(Path::new("/proc").join(name)).ok()?)
}

pub(crate) fn parse_proc<T: FromBufRead>(bytes: &[u8]) -> Option<T> {
    T::from_buf_read(String::from_utf8_lossy(bytes).as_bytes()).ok()
}

/// The size of the huge pages that are given unless another is asked for.
pub fn huge_page_size() -> Option<PageSize> {
    PageSize::new(read_proc::<Meminfo>("meminfo")?.hugepagesize?.try_into().ok()?)
}

/// Fails unless this user may create files in `directory`.
pub fn can_create_in(directory: &Path) -> io::Result<()> {
    let rights = Access::WRITE_OK | Access::EXEC_OK;
    Ok(rustix::fs::accessat(CWD, directory.join("."), rights, AtFlags::EACCESS)?)
}

fn may_lock_anything() -> bool {
    // The capability counts only in the first user namespace, which maps every id.
    let is_contained = || {
        fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    let capabilities = rustix::thread::capabilities(None);
    capabilities.is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK)) && !is_contained()
}

/// How many mappings a process may have.
pub fn max_map_count() -> usize {
    let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(65_530)
}

/// Where the heap of `brk` ends.
pub fn heap_end() -> usize {
    // SAFETY: with 0 it only reports the break.
    unsafe { raw(libc::SYS_brk, [0]) }.unwrap_or(0).next_multiple_of(page_size().bytes())
}

/// Has core dumps leave out `pages`, if the kernel can.
pub fn leave_out_of_core_dumps(pages: Span) {
    // SAFETY: it changes no contents.
    let _ = unsafe {
        raw(libc::SYS_madvise, [pages.start(), pages.len(), libc::MADV_DONTDUMP as usize])
    };
}

/// What the page tables say of `address`. This is safe inside `malloc`.
pub(crate) fn page_entry(address: usize) -> Option<u64> {
    let (place, mut entry) = (address / page_size().bytes() * 8, [0; 8]);
    let file =
        rustix::fs::open(c"/proc/thread-self/pagemap", OFlags::CLOEXEC, Mode::empty()).ok()?;
    let read = rustix::io::pread(&file, &mut entry, place as u64);
    // Not libc's `close`, which can cancel the thread.
    // SAFETY: the descriptor is not used again.
    unsafe { rustix::io::close(std::os::fd::IntoRawFd::into_raw_fd(file)) };
    read.ok().map(|_| u64::from_ne_bytes(entry))
}

/// Whether the page at `address` is in memory, and is neither a file's nor shared.
pub fn is_private_page(address: usize) -> bool {
    const PRESENT: u64 = 1 << 63;
    const OF_A_FILE: u64 = 1 << 61;
    page_entry(address).is_some_and(|entry| entry & (PRESENT | OF_A_FILE) == PRESENT)
}

/// The host's name.
pub fn name() -> String {
    uname().nodename().to_string_lossy().into_owned()
}

/// What tells this host from every other, and is the same in all its containers.
pub fn identity() -> [u8; 16] {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let from_name = |_| {
        name().bytes().fold(0, |hash: u128, byte| hash.wrapping_mul(257).wrapping_add(byte.into()))
    };
    u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or_else(from_name).to_le_bytes()
}

/// A number above 0 that no other living thread of this process has.
#[inline]
pub fn thread_identity() -> usize {
    let identity;
    // SAFETY: each only reads the thread pointer, which every thread has.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("mov {}, fs:0", out(reg) identity, options(nostack, readonly, preserves_flags));
            }
            target_arch = "aarch64" => {
                std::arch::asm!("mrs {}, tpidr_el0", out(reg) identity, options(nostack, nomem, preserves_flags));
            }
            _ => { identity = libc::pthread_self() as usize; }
        }
    }
    identity
}

/// Makes every other thread of this process pass a full memory fence. Returns whether it could.
#[doc(alias = "membarrier")]
pub fn barrier() -> bool {
    // Registering takes a process with threads milliseconds, so the hooks' command serves if it can.
    SYNCS_CORES.load(Relaxed) && sync_cores()
        || membarrier(
            libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED,
            libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED,
        )
}

/// Relaxed: it guards no memory.
static SYNCS_CORES: AtomicBool = AtomicBool::new(false);

/// Does [`barrier`], and has every thread drop the instructions that it has fetched.
pub(crate) fn sync_cores() -> bool {
    let is_done = membarrier(
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
        libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
    );
    SYNCS_CORES.store(is_done, Relaxed);
    is_done
}

/// Runs `command`, registering the process for it if that is still to be done.
fn membarrier(command: i32, registration: i32) -> bool {
    // SAFETY: the call touches no memory. Not libc's `syscall`, which may be half patched.
    let run = |command: i32| unsafe { raw(libc::SYS_membarrier, [command as usize]).is_ok() };
    run(command) || run(registration) && run(command)
}

/// Waits a little, and longer as `round` grows. It ends up asleep, so that a waiter of high
/// priority cannot starve the thread that it waits for.
pub fn pause(round: u32) {
    match round {
        0..8 => std::hint::spin_loop(),
        8..64 => std::thread::yield_now(),
        _ => {
            let time = libc::timespec { tv_sec: 0, tv_nsec: 50_000 };
            // SAFETY: it only reads the time. Unlike libc's, the call cannot cancel a hook's thread.
            let _ = unsafe { raw(libc::SYS_nanosleep, [(&raw const time).expose_provenance()]) };
        }
    }
}

/// What stands for a timeout of `auto`. It is over a century, and can still be added to an `Instant`.
pub const AUTO_TIME: Duration = Duration::from_secs(u32::MAX as u64);

/// After waiting this long for a process that is alive, the log is told. It is told again each time that doubles.
pub const FIRST_REPORT: Duration = Duration::from_secs(10);

/// Waits a little for another process, which may take long. Returns the time since this thread's round 0, which
/// is not measured in the first few.
pub fn nap(round: u32) -> Duration {
    thread_local!(static START: Cell<Option<Instant>> = const { Cell::new(None) });
    match round {
        0..128 => pause(round),
        _ => std::thread::sleep(Duration::from_millis(1)),
    }
    START.set((round >= 8).then(|| START.get().unwrap_or_else(Instant::now)));
    START.get().map_or(Duration::ZERO, |start| start.elapsed())
}

/// The size of a transparent huge page, if the kernel has them.
pub fn transparent_page_size() -> Option<PageSize> {
    let text =
        std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").ok()?;
    PageSize::new(text.trim().parse().ok()?)
}

/// The type of the mounted file system whose number is `device`, such as `ext4`.
pub(crate) fn file_system_type(device: u64) -> Option<String> {
    let device = format!("{}:{}", libc::major(device), libc::minor(device));
    let mounts: procfs_core::process::MountInfos = read_proc("thread-self/mountinfo")?;
    mounts.0.into_iter().find(|mount| mount.majmin == device).map(|mount| mount.fs_type)
}

/// The program's name, as `ps` shows it.
pub fn command() -> String {
    String::from_utf8_lossy(&fs::read("/proc/self/comm").unwrap_or_default()).trim_end().into()
}

/// Stops glibc's `malloc` from giving memory back, for the whole process. Returns whether it could.
#[doc(alias = "disable_sbrk")]
pub fn keep_freed_memory() -> bool {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only tune the allocator.
    return unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1) == 1 && libc::mallopt(libc::M_MMAP_MAX, 0) == 1
    };
    #[cfg(not(target_env = "gnu"))]
    false
}
