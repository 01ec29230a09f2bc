//! The monitors beside other libraries that hook libc, whichever starts first.
//!
//! They use whichever UCX the loader finds, so `LD_LIBRARY_PATH` picks its version.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pindown::{Access, Context, Monitor};
use pindown_tests::{
    Buffer, Library, Way, is_cached, is_hit_unchecked, is_monitored, isolated_with, key, numbering,
    page, under, until,
};

/// One process, with no daemon and no network.
const ALONE: &[(&str, &str)] = &[
    ("OMPI_MCA_ess_singleton_isolated", "1"),
    ("OMPI_MCA_btl", "self"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_osc", "sm"),
];

/// How many releases the other library has seen.
static SEEN: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count_release() {
    SEEN.fetch_add(1, Relaxed);
}

fn start_ucx() {
    const VM_UNMAPPED: i32 = 1 << 17;
    type SetHandler = extern "C" fn(i32, i32, extern "C" fn(), *mut c_void) -> i8;
    Library::load(c"libucs.so.0");
    // SAFETY: that is the function's type, and a callback may ignore its arguments.
    let set_handler =
        unsafe { Library::load(c"libucm.so.0").get::<SetHandler>(c"ucm_set_event_handler") };
    assert_eq!(set_handler(VM_UNMAPPED, 1000, count_release, ptr::null_mut()), 0);
}

fn start_open_mpi() {
    type Init = extern "C" fn(*mut c_void, *mut c_void) -> i32;
    type Open = extern "C" fn(*mut c_void, i32) -> i32;
    type Register = extern "C" fn(extern "C" fn(), *mut c_void) -> i32;
    let library = Library::load(c"libmpi.so.40");
    // SAFETY: those are the functions' types, and a callback may ignore its arguments.
    unsafe {
        assert_eq!(library.get::<Init>(c"MPI_Init")(ptr::null_mut(), ptr::null_mut()), 0);
        // What a transport with a registration cache does, which this host may not have.
        let framework = library.get(c"opal_memory_base_framework");
        assert_eq!(library.get::<Open>(c"mca_base_framework_open")(framework, 0), 0);
        let register = library.get::<Register>(c"opal_mem_hooks_register_release");
        assert_eq!(register(count_release, ptr::null_mut()), 0);
    }
}

fn start_both() {
    start_open_mpi();
    start_ucx();
}

fn await_survey(context: &Context) {
    let buffer = Buffer::new(1);
    until(|| is_cached(context, buffer.at(0).addr()));
}

fn both_work(context: &Context, monitor: Monitor) {
    await_survey(context);
    let (buffer, before) = (Buffer::new(1), SEEN.load(Relaxed));
    assert!(is_monitored(context, &buffer) && is_hit_unchecked(context, buffer.at(0).addr()));
    drop(buffer);
    assert!(SEEN.load(Relaxed) > before, "the other library hears nothing");
    hooks_see_unmaps_and_the_break(context);
    let statistics = context.statistics().unwrap();
    assert_eq!((statistics.monitor, &statistics.fallbacks[..]), (monitor, &[][..]));
}

fn hooks_see_unmaps_and_the_break(context: &Context) {
    // SAFETY: the pages are this test's own, and no other thread moves the break.
    unsafe {
        let addresses = [Way::Libc.map(1), libc::sbrk(3 * page() as isize).addr() + page()];
        assert!(addresses.into_iter().all(|address| is_hit_unchecked(context, address)));
        Way::Libc.unmap(addresses[0], 1);
        libc::sbrk(-3 * page() as isize);
        let is_gone =
            |address| context.lookup(address as _, 1, Access::REMOTE_WRITE).unwrap().is_none();
        assert_eq!(addresses.map(is_gone), [true; 2]);
    }
}

fn first(start: fn(), monitor: Monitor) {
    start();
    both_work(&numbering(&under(monitor)), monitor);
}

fn second(start: fn(), monitor: Monitor) {
    let (context, older) = (numbering(&under(monitor)), Buffer::new(1));
    let on_heap = std::hint::black_box(Box::new(0_u8));
    key(&context, (&raw const *on_heap).addr());
    assert!(is_monitored(&context, &older));
    start();
    both_work(&context, monitor);
    assert!(is_hit_unchecked(&context, older.at(0).addr()));
}

/// As its patcher is closed, Open MPI puts libc's own code back, where there never was a hook of ours.
fn ended(start: fn(), monitor: Monitor) {
    start();
    let context = numbering(&under(monitor));
    let (library, code) = (Library::load(c"libmpi.so.40"), libc::munmap as *const [c_char; 8]);
    // SAFETY: that is the function's type, and libc's code is readable.
    unsafe {
        let hooked = code.read_volatile();
        let close = library.get::<extern "C" fn(*mut c_void) -> i32>(c"mca_base_framework_close");
        close(library.get(c"opal_patcher_base_framework"));
        assert_ne!(code.read_volatile(), hooked);
    }
    context.statistics().unwrap();
    await_survey(&context);
    hooks_see_unmaps_and_the_break(&context);
    assert_eq!(context.statistics().unwrap().monitor, monitor);
}

macro_rules! tests {
    ($($name:ident: $order:ident $start:ident,)*) => {
        tests!(@under layered Layered $($name $order $start)*);
        tests!(@under hooks Hooks $($name $order $start)*);
    };
    (@under $module:ident $monitor:ident $($name:ident $order:ident $start:ident)*) => {
        mod $module {
            use super::*;
            $(#[test]
            #[ignore = "needs UCX and Open MPI 4"]
            fn $name() {
                isolated_with(ALONE, || $order($start, Monitor::$monitor));
            })*
        }
    };
}

tests! {
    ucx_first: first start_ucx,
    ucx_second: second start_ucx,
    open_mpi_first: first start_open_mpi,
    open_mpi_second: second start_open_mpi,
    open_mpi_and_ucx_first: first start_both,
    open_mpi_and_ucx_second: second start_both,
    open_mpi_first_and_ended: ended start_open_mpi,
}
