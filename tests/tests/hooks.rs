//! The libc hooks, alone and beside other libraries that hook libc.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{env, mem, ptr, thread};

use pindown::{Access, Backend, Context, Device, Error, Monitor};
use pindown_tests::{Buffer, Numbering, is_monitored, isolated, isolated_with, page, settings};

fn open(monitor: Monitor) -> Result<Context, Error> {
    Context::with_device(Device::custom(Numbering::new()), &settings(Backend::Auto, monitor))
}

fn load(library: &CStr) -> *mut c_void {
    // SAFETY: the libraries' initialisers are trusted.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    assert!(!handle.is_null(), "cannot load {library:?}");
    handle
}

/// # Safety
/// `F` is the type of the function.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
    // SAFETY: the caller's promise.
    unsafe { mem::transmute_copy(&ptr::NonNull::new(libc::dlsym(library, name.as_ptr())).unwrap()) }
}

#[test]
fn installing_is_safe_while_threads_allocate() {
    isolated(|| {
        let is_over = AtomicBool::new(false);
        let allocate = || {
            while !is_over.load(Relaxed) {
                let mut block = std::hint::black_box(Vec::<u8>::with_capacity(64 << 20));
                block.reserve(96 << 20);
            }
        };
        let context = thread::scope(|scope| {
            let _threads = [(); 3].map(|()| scope.spawn(allocate));
            thread::sleep(std::time::Duration::from_millis(20));
            (open(Monitor::Hooks), is_over.store(true, Relaxed)).0
        });
        let (context, buffer) = (context.unwrap(), Buffer::new(1));
        assert!(is_monitored(&context, &buffer));
    });
}

#[test]
fn errors_pass_through_and_unknown_advice_counts_as_a_release() {
    isolated(|| {
        let (context, buffer) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
        let stays_cached = |advice| {
            drop(buffer.pin(&context).unwrap());
            // SAFETY: the page is ours.
            unsafe { libc::madvise(buffer.at(0).cast(), page(), advice) };
            context.lookup(buffer.at(0), 1, Access::REMOTE_WRITE).unwrap().is_some()
        };
        assert!(stays_cached(libc::MADV_WILLNEED) && !stays_cached(9999));
        // SAFETY: an address inside a page is refused.
        assert_eq!(unsafe { libc::munmap(buffer.at(0).wrapping_add(1).cast(), 1) }, -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL));
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_patch_that_goes_round_mprotect_is_noticed_before_the_next_hit() {
    use std::os::unix::fs::FileExt;
    isolated(|| {
        let (context, buffer) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
        let keys = [(); 3].map(|()| buffer.pin(&context).unwrap().keys());
        // A munmap of its own: mov eax, 11; syscall; ret.
        let memory = std::fs::OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
        memory
            .write_all_at(&[0xB8, 11, 0, 0, 0, 0x0F, 0x05, 0xC3], libc::munmap as *const () as u64)
            .unwrap();
        pindown_tests::forbid(libc::SYS_userfaultfd, libc::EPERM);
        assert_ne!(buffer.pin(&context).unwrap().keys(), keys[2]);
        let statistics = context.statistics().unwrap();
        assert_eq!((statistics.monitor, statistics.cache.regions), (Monitor::None, 0));
        assert!(open(Monitor::Hooks).unwrap_err().to_string().contains("overwritten"));
    });
}

/// Has another copy of pindown try its hooks, and unloads it.
fn another_copy_installs() -> bool {
    let path =
        env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/libplugin.so");
    let plugin = load(&CString::new(path.into_os_string().into_vec()).unwrap());
    // SAFETY: that is the function's type, and nothing of the plugin is used afterwards.
    unsafe {
        (function::<extern "C" fn() -> bool>(plugin, c"install_hooks")(), libc::dlclose(plugin)).0
    }
}

#[test]
fn hooks_survive_dlclose_and_a_second_copy_declines() {
    isolated(|| {
        assert!(another_copy_installs());
        Buffer::new(1).replace();
        assert!(open(Monitor::Hooks).unwrap_err().to_string().contains("another copy"));
    });
}

#[test]
fn a_second_copy_leaves_ours_working() {
    isolated(|| {
        let context = open(Monitor::Hooks).unwrap();
        assert!(!another_copy_installs());
        assert!(is_monitored(&context, &Buffer::new(1)));
        assert_eq!(context.statistics().unwrap().monitor, Monitor::Hooks);
    });
}

/// How many releases the other library has seen.
static SEEN: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count_release() {
    SEEN.fetch_add(1, Relaxed);
}

fn start_ucx() {
    const VM_UNMAPPED: i32 = 1 << 17;
    type SetHandler = extern "C" fn(i32, i32, extern "C" fn(), *mut c_void) -> i8;
    load(c"libucs.so.0");
    // SAFETY: that is the function's type, and a callback may ignore its arguments.
    let set_handler =
        unsafe { function::<SetHandler>(load(c"libucm.so.0"), c"ucm_set_event_handler") };
    assert_eq!(set_handler(VM_UNMAPPED, 1000, count_release, ptr::null_mut()), 0);
}

fn start_open_mpi() {
    type Init = extern "C" fn(*mut c_void, *mut c_void) -> i32;
    type Open = extern "C" fn(*mut c_void, i32) -> i32;
    type Register = extern "C" fn(extern "C" fn(), *mut c_void) -> i32;
    let library = load(c"libmpi.so.40");
    // SAFETY: those are the functions' types, and a callback may ignore its arguments.
    unsafe {
        assert_eq!(function::<Init>(library, c"MPI_Init")(ptr::null_mut(), ptr::null_mut()), 0);
        // What a transport with a registration cache does, which this host may not have.
        assert_eq!(
            function::<Open>(library, c"mca_base_framework_open")(
                function(library, c"opal_memory_base_framework"),
                0
            ),
            0
        );
        assert_eq!(
            function::<Register>(library, c"opal_mem_hooks_register_release")(
                count_release,
                ptr::null_mut()
            ),
            0
        );
    }
}

/// One process, with no daemon and no network.
const MPI_ALONE: &[(&str, &str)] = &[
    ("OMPI_MCA_ess_singleton_isolated", "1"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_osc", "sm"),
];

fn the_other_library_works() -> bool {
    let before = SEEN.load(Relaxed);
    drop(Buffer::new(1));
    SEEN.load(Relaxed) > before
}

fn we_decline_after(start: fn()) {
    start();
    assert!(open(Monitor::Hooks).unwrap_err().to_string().contains("another library"));
    assert!(
        is_monitored(&open(Monitor::Auto).unwrap(), &Buffer::new(1)) && the_other_library_works()
    );
}

fn we_fall_back_before(start: fn()) {
    let (context, buffer) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
    let keys = [(); 3].map(|()| buffer.pin(&context).unwrap().keys());
    start();
    assert_ne!(buffer.pin(&context).unwrap().keys(), keys[2]);
    let statistics = context.statistics().unwrap();
    assert!(
        statistics.monitor == Monitor::Userfaultfd && statistics.fallbacks[0].contains("overwrote")
    );
    assert!(is_monitored(&context, &buffer) && the_other_library_works());
}

#[test]
#[ignore = "needs UCX's libraries"]
fn ucx_first() {
    isolated(|| we_decline_after(start_ucx));
}

#[test]
#[ignore = "needs UCX's libraries"]
fn ucx_second() {
    isolated(|| we_fall_back_before(start_ucx));
}

#[test]
#[ignore = "needs Open MPI 4"]
fn open_mpi_first() {
    isolated_with(MPI_ALONE, || we_decline_after(start_open_mpi));
}

#[test]
#[ignore = "needs Open MPI 4"]
fn open_mpi_second() {
    isolated_with(MPI_ALONE, || we_fall_back_before(start_open_mpi));
}
