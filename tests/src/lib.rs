//! What the tests in this crate share.

mod calls;
mod child;
mod counting;
mod descriptors;
mod library;
pub mod needs;

pub use calls::{Way, is_cached, is_hit_unchecked, key};
pub use child::{Child, in_child};
pub use counting::system_calls_of;
pub use descriptors::{open_descriptors, take_over_descriptors};
pub use library::Library;

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{any, env, fs, io, ptr, thread};

use pindown::{Access, Backend, CacheError, Context, Device, Keys, Lease, Monitor, Settings, Span};
use pindown_hal::{Endpoint, Loopback, Pages, host};

/// How long the soak test runs: a second, or `TEST_SOAK_SECONDS`.
pub fn soak_time() -> Duration {
    Duration::from_secs(env::var("TEST_SOAK_SECONDS").map_or(1, |text| text.parse().unwrap()))
}

/// Runs the calling test's `body` in a fresh process, which has two minutes.
pub fn isolated<F: FnOnce()>(body: F) {
    isolated_with(&[], body);
}

/// Runs `test` in a process of its own, with `variables` in its environment.
pub fn isolated_with<F: FnOnce()>(variables: &[(&str, &str)], body: F) {
    const MARK: &str = "TEST_IS_ISOLATED";
    /// It tells a body that ran from a name that matched no test.
    const PASSED: i32 = 42;
    if env::var_os(MARK).is_some() {
        body();
        std::process::exit(PASSED);
    }
    let path = any::type_name::<F>().trim_end_matches("::{{closure}}");
    let name = path.split_once("::").unwrap().1;
    // An emulator, when the tests are built for another processor.
    let mut command =
        env::var_os("TEST_RUNNER").into_iter().chain([env::current_exe().unwrap().into()]);
    let mut child = Command::new(command.next().unwrap());
    child.args(command);
    child.args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"]).env(MARK, "1");
    let mut child =
        child.envs(variables.iter().copied()).stdout(std::process::Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(120) + soak_time();
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(PASSED), "{name} failed or hung");
}

/// Becomes an ordinary user, unless it is one, and lowers the memlock limit to `bytes`.
pub fn limit_memlock(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: these change only attributes of this process.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        // A user of its own, since io_uring charges all of a user's processes together.
        assert!(libc::geteuid() != 0 || libc::setuid(100_000 + std::process::id()) == 0);
        libc::prctl(libc::PR_SET_DUMPABLE, 1);
    }
}

/// Makes a system call fail with `errno` in the calling thread, as a container's profile does.
pub fn forbid(system_call: libc::c_long, errno: i32) {
    refuse(&[(0, system_call as u32)], errno);
}

/// Fails each call whose description has these words at these offsets.
fn refuse(words: &[(u32, u32)], errno: i32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = Vec::new();
    for (index, &(offset, word)) in words.iter().enumerate() {
        filter.push(step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset));
        filter.push(step(libc::BPF_JMP | libc::BPF_JEQ, 2 * (words.len() - index) as u8 - 1, word));
    }
    filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32));
    filter.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is alive during the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// Forbids what Docker's default profile does, of the calls that pindown tries.
pub fn confine() {
    let calls =
        [libc::SYS_userfaultfd, libc::SYS_io_uring_setup, libc::SYS_mbind, libc::SYS_move_pages];
    calls.into_iter().for_each(|call| forbid(call, libc::EPERM));
}

/// Makes `PROCMAP_QUERY` fail in the calling thread, as it does before Linux 6.11.
pub fn forbid_mapping_queries() {
    const PROCMAP_QUERY: u32 = 0xC068_6611;
    refuse(&[(0, libc::SYS_ioctl as u32), (24, PROCMAP_QUERY)], libc::ENOTTY);
}

/// Makes `MADV_POPULATE_READ` fail in the calling thread, as it does before Linux 5.14.
pub fn forbid_populating() {
    refuse(&[(0, libc::SYS_madvise as u32), (32, libc::MADV_POPULATE_READ as u32)], libc::EINVAL);
}

/// How many mappings the process has.
pub fn mapping_count() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// A figure of `/proc/self/status` that is given in KiB, in bytes.
pub fn status_bytes(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

/// The size of a page.
pub fn page() -> usize {
    host::page_size().bytes()
}

/// Settings for `backend` under `monitor`.
pub fn settings(backend: Backend, monitor: Monitor) -> Settings {
    let mut settings = Settings::default();
    (settings.backend, settings.monitor) = (backend, monitor);
    settings
}

/// Settings for `monitor`, with no limit on pinned bytes.
pub fn under(monitor: Monitor) -> Settings {
    let mut settings = settings(Backend::Auto, monitor);
    settings.max_bytes = Some(usize::MAX);
    settings
}

/// Makes a test of each function that takes a [`Monitor`], under each of those that are listed first.
#[macro_export]
macro_rules! under_monitors {
    ($($module:ident $monitor:ident),*: $tests:tt) => {
        $($crate::under_monitors!(@one $module $monitor $tests);)*
    };
    (@one $module:ident $monitor:ident [$($test:ident),* $(,)?]) => {
        mod $module {
            $(#[test]
            fn $test() {
                if pindown::Monitor::$monitor != pindown::Monitor::Hooks {
                    $crate::needs!(Userfaultfd);
                }
                $crate::isolated(|| super::$test(pindown::Monitor::$monitor));
            })*
        }
    };
}

/// A context whose registrar pins nothing and gives each region a new number.
pub fn numbering(settings: &Settings) -> Context {
    Context::with_device(Device::custom(Numbering::default()), settings).unwrap()
}

/// See [`numbering`].
#[derive(Debug, Default)]
pub struct Numbering(std::sync::atomic::AtomicU32);

impl Numbering {
    /// One that starts at 0.
    pub const fn new() -> Self {
        Self(std::sync::atomic::AtomicU32::new(0))
    }
}

impl pindown::Registrar for Numbering {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, pindown::DeviceError> {
        Ok(Keys::numbered(self.0.fetch_add(1, Relaxed).into()))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), pindown::DeviceError> {
        Ok(())
    }
}

/// Anonymous pages for a test.
#[derive(Debug)]
pub struct Buffer {
    pages: Pages,
    count: usize,
}

impl Buffer {
    /// `count` fresh pages.
    pub fn new(count: usize) -> Self {
        Self { pages: Pages::new(count * page()).unwrap(), count }
    }

    /// The start of page `index`.
    pub fn at(&self, index: usize) -> *mut u8 {
        self.pages.start().as_ptr().wrapping_add(index * page())
    }

    /// `count` pages from `first` on.
    pub fn span(&self, first: usize, count: usize) -> Span {
        Span::new(self.at(first).addr(), count * page()).unwrap()
    }

    /// Pins all of it for a peer to write.
    pub fn pin<'c>(&self, context: &'c Context) -> Result<Lease<'c>, CacheError> {
        context.pin(self.at(0), self.count * page(), Access::REMOTE_WRITE)
    }

    /// Puts fresh pages in the place of all of it, through libc.
    pub fn replace(&self) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the pages are ours, and no reference points into them.
        let mapped = unsafe { libc::mmap(self.at(0).cast(), self.count * page(), 3, flags, -1, 0) };
        assert_eq!(mapped, self.at(0).cast());
    }

    /// Sets the protection of all of it.
    pub fn protect(&self, protection: i32) {
        // SAFETY: as in `replace`.
        let code = unsafe { libc::mprotect(self.at(0).cast(), self.count * page(), protection) };
        assert_eq!(code, 0);
    }
}

/// Pages that are not mapped: Linux maps nothing this low unless it is told to.
pub fn hole() -> Span {
    Span::new(page(), 2 * page()).unwrap()
}

/// Writes a new byte to `address` by way of the device and `keys`, and says if it arrived.
///
/// # Safety
/// `address` is mapped and nothing else uses it, nor the page that `keys` pinned there.
pub unsafe fn arrives(context: &Context, address: *mut u8, keys: Keys) -> io::Result<bool> {
    let source = Buffer::new(1);
    // SAFETY: the caller's promise, and the source is ours.
    unsafe {
        let byte = AtomicU8::from_ptr(address).load(Relaxed).wrapping_add(1);
        ptr::write(source.at(0), byte);
        let lease =
            context.pin_uncached(source.at(0), 1, Access::empty()).map_err(io::Error::other)?;
        let from = Endpoint { address: source.at(0), keys: lease.keys() };
        Loopback::new(context.device()).unwrap().copy(from, Endpoint { address, keys }, 1)?;
        Ok(AtomicU8::from_ptr(address).load(Relaxed) == byte)
    }
}

impl Buffer {
    /// Whether a write through `keys` reaches the first byte.
    pub fn receives(&self, context: &Context, keys: Keys) -> io::Result<bool> {
        // SAFETY: the pages are ours, and no reference points into them.
        unsafe { arrives(context, self.at(0), keys) }
    }
}

/// Makes two tests of each function that takes a [`Backend`]: on io_uring, and on verbs.
#[macro_export]
macro_rules! on_real_devices {
    ($($test:ident),* $(,)?) => {
        mod io_uring {
            $(#[test]
            fn $test() {
                $crate::needs!(IoUring);
                $crate::isolated(|| super::$test(pindown::Backend::IoUring));
            })*
        }
        #[cfg(feature = "verbs")]
        mod verbs {
            $(#[test]
            #[ignore = "needs an RDMA device: tests/run devices"]
            fn $test() {
                $crate::isolated(|| super::$test(pindown::Backend::Verbs));
            })*
        }
    };
}

/// Whether `buffer` stays cached, and is registered afresh after it has been replaced.
pub fn is_monitored(context: &Context, buffer: &Buffer) -> bool {
    let keys = || buffer.pin(context).unwrap().keys();
    let (first, second) = (keys(), keys());
    buffer.replace();
    first == second && keys() != first
}

/// How many entries `directory` has.
pub fn entries(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// What `body` writes to standard error, in a forked child.
pub fn stderr_of(body: impl FnOnce()) -> String {
    let (reader, writer) = io::pipe().unwrap();
    assert!(in_child(move || {
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&writer), 2) };
        body();
    }));
    io::read_to_string(reader).unwrap()
}

/// Retries for a while, since io_uring charges all of a user's processes together, and older
/// kernels refund it a second late.
pub fn patiently<T, E: std::fmt::Debug>(mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
            result => return result.unwrap(),
        }
    }
}

/// Settings for a shared pool of `bytes` in a job that no other test has.
pub fn own_job(bytes: usize) -> Settings {
    static JOBS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let mut settings = Settings::default();
    settings.job = Some(format!("test-{}-{}-", std::process::id(), JOBS.fetch_add(1, Relaxed)));
    (settings.shared_size, settings.use_hugepages) = (Some(bytes), pindown::Switch::Off);
    settings
}

/// A counter that forked children share with their parent.
pub fn shared_counter() -> &'static std::sync::atomic::AtomicU64 {
    // SAFETY: a new mapping of zeros, which is never unmapped.
    unsafe {
        let place =
            libc::mmap(ptr::null_mut(), 8, 3, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1, 0);
        assert_ne!(place, libc::MAP_FAILED);
        &*place.cast()
    }
}

/// Waits up to a minute for `condition`.
pub fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_micros(200));
    }
}

/// The manual's examples, which have to compile.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/rust.md")]
#[doc = include_str!("../../docs/large-buffers.md")]
#[doc = include_str!("../../docs/registrars.md")]
#[doc = include_str!("../../docs/bare-metal.md")]
#[doc = include_str!("../../docs/shared-pools.md")]
#[doc = include_str!("../../docs/symmetric-heap.md")]
struct Manual;

/// Seeded numbers.
#[derive(Debug)]
pub struct Random(pub u64);

impl Random {
    /// The next, from 0 to below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }
}
