//! The process is the program's: its descriptors, its limits and its cgroup.
//!
//! `tests/c/guest.c` has what only a C program can do.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use pindown::{
    Access, Backend, CacheError, Context, ErrorKind, Hints, Monitor, NodeExchange, Settings,
    SharedPool, Switch, SymmetricBackend, SymmetricHeap,
};
use pindown_tests::{
    Buffer, Child, Library, Way, entries, in_child, is_monitored, isolated, key, needs, numbering,
    on_real_devices, open_descriptors, own_job, page, settings, shared_counter, status_bytes,
    take_over_descriptors, under, under_monitors, until,
};

const MIB: usize = 1 << 20;

fn lone_heap(settings: &Settings) -> Result<SymmetricHeap, pindown::Error> {
    SymmetricHeap::open(NodeExchange::open(0, 1, settings)?, settings)
}

fn closed_standard_streams_stay_closed(backend: Backend) {
    assert!(in_child(|| {
        // SAFETY: nothing in the child needs them.
        (0..3).for_each(|number| _ = unsafe { libc::close(number) });
        let (mut settings, buffer) = (own_job(MIB), Buffer::new(1));
        (settings.backend, settings.symmetric_size) = (backend, MIB);
        let context = Context::open(&settings).unwrap();
        let _all = (buffer.pin(&context).unwrap(), SharedPool::open("pool", &settings).unwrap());
        let _heap = lone_heap(&settings).unwrap();
        assert!(open_descriptors().iter().all(|&number| number > 2));
    }));
}

fn a_device_whose_descriptor_is_closed_fails_and_spares_the_next_owner(backend: Backend) {
    let context = Context::open(&settings(backend, Monitor::Manual)).unwrap();
    let [old, new] = [(); 2].map(|()| Buffer::new(1));
    drop(old.pin(&context).unwrap());
    let is_untouched = take_over_descriptors();
    let error = new.pin(&context).unwrap_err();
    assert!(matches!(error, CacheError::Register { .. }));
    assert!(error.to_string().contains("file descriptor"), "{error}");
    drop(context);
    is_untouched();
}

on_real_devices!(
    closed_standard_streams_stay_closed,
    a_device_whose_descriptor_is_closed_fails_and_spares_the_next_owner,
);

fn closing_every_descriptor_hangs_no_unmap_and_leaves_no_stale_key(monitor: Monitor) {
    let (context, address) = (numbering(&under(monitor)), Way::Libc.map(1));
    let old = key(&context, address);
    assert_eq!(key(&context, address), old);
    let is_untouched = take_over_descriptors();
    let way = if monitor == Monitor::Hooks { Way::Libc } else { Way::Unseen };
    // SAFETY: the page is the test's own.
    unsafe { (way.unmap(address, 1), way.map_at(address, 1)) };
    assert_ne!(key(&context, address), old);
    let statistics = context.statistics().unwrap();
    assert!(monitor == Monitor::Hooks || statistics.fallbacks.concat().contains("has closed"));
    drop(context);
    is_untouched();
    assert!(is_monitored(&numbering(&under(monitor)), &Buffer::new(1)));
}

under_monitors!(layered Layered, userfaultfd Userfaultfd, hooks Hooks: [
    closing_every_descriptor_hangs_no_unmap_and_leaves_no_stale_key,
]);

#[test]
fn no_unmap_waits_for_a_child_that_has_a_copy_of_a_closed_userfaultfd() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, address) = (numbering(&under(Monitor::Userfaultfd)), Way::Libc.map(1));
        key(&context, address);
        let threads = entries("/proc/self/task");
        // SAFETY: the child only sleeps, and the page is the test's own.
        unsafe {
            // Unlike `fork`, this runs no handler.
            if libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::pause();
            }
            let _ = take_over_descriptors();
            until(|| entries("/proc/self/task") == threads - 2);
            Way::Libc.unmap(address, 1);
        }
    });
}

#[test]
fn a_worker_that_closes_its_descriptors_takes_no_lock_from_the_living() {
    isolated(|| {
        let mut settings = own_job(8 * MIB);
        settings.timeout = std::time::Duration::from_millis(20);
        let open = || SharedPool::open("pool", &settings).unwrap();
        let (pool, steps) = (open(), shared_counter());
        let holder = Child::fork(|| {
            let pool = open();
            loop {
                let _ = pool.allocate(MIB).and_then(|block| pool.free(block));
                steps.fetch_add(1, SeqCst);
            }
        });
        until(|| {
            let before = steps.load(SeqCst);
            holder.signal(libc::SIGCONT);
            until(|| steps.load(SeqCst) > before + 10);
            holder.signal(libc::SIGSTOP);
            pool.root("x").is_err()
        });
        // The holder is stopped with the lock, and has to keep it.
        assert!(in_child(|| {
            let pool = open();
            let is_untouched = take_over_descriptors();
            assert!(pool.allocate(MIB).is_err());
            drop(pool);
            is_untouched();
        }));
        assert_eq!(pool.root("x").unwrap_err().kind(), ErrorKind::TimedOut);
        holder.kill();
        pool.audit().unwrap();
    });
}

#[test]
fn a_plugin_with_an_open_context_stays_loaded() {
    needs!(Userfaultfd);
    isolated(|| {
        let (plugin, plugin_key) = Library::plugin_with(c"monitor=userfaultfd");
        let address = Way::Libc.map(1);
        let old = std::thread::spawn(move || plugin_key(address)).join().unwrap();
        // SAFETY: pindown keeps the plugin, and the page is the test's own.
        unsafe { (plugin.close(), Way::Libc.map_at(address, 1)) };
        assert_ne!(plugin_key(address), old);
    });
}

fn set_limit(resource: libc::__rlimit_resource_t, bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: it changes only an attribute of this process.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn addresses_are_taken_in_proportion_to_use() {
    isolated(|| {
        for (resource, field) in [(libc::RLIMIT_AS, "VmSize"), (libc::RLIMIT_DATA, "VmData")] {
            assert!(in_child(|| {
                let before = status_bytes(field);
                set_limit(resource, before + 512 * MIB);
                let context = numbering(&under(Monitor::Auto));
                context.allocate(100, &Hints::default()).unwrap();
                let taken = status_bytes(field) - before;
                assert!(taken < 64 * MIB, "{taken}");
                // The pool can still have most of the rest.
                (0..10).for_each(|_| _ = context.allocate(30 * MIB, &Hints::default()).unwrap());
                let error = context.allocate(300 * MIB, &Hints::default()).unwrap_err();
                assert!(error.to_string().contains("ulimit -v"), "{error}");
            }));
        }
    });
}

#[test]
fn a_program_that_locks_all_it_maps_does_not_lock_the_tables() {
    isolated(|| {
        // SAFETY: it changes only an attribute of this process.
        assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
        let (before, buffer) = (status_bytes("VmRSS"), Buffer::new(1));
        let context = numbering(&under(Monitor::Auto));
        assert!(is_monitored(&context, &buffer));
        context.allocate(100, &Hints::default()).unwrap();
        let taken = status_bytes("VmRSS") - before;
        assert!(taken < 16 * MIB, "{taken}");
    });
}

#[test]
fn an_unregistered_heap_leaves_its_pages_to_the_first_touch() {
    isolated(|| {
        let is_placed = |backend, first_touch| {
            let mut settings = own_job(0);
            (settings.symmetric_size, settings.symmetric_backend) = (4 * MIB, backend);
            settings.first_touch = first_touch;
            let (heap, mut state) = (lone_heap(&settings).unwrap(), 0);
            let last = heap.span().end() - page();
            // SAFETY: for one page, it writes one byte.
            assert_eq!(unsafe { libc::mincore(last as _, 1, &mut state) }, 0);
            // A file's pages can be set aside without counting as resident.
            let blocks = fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(|entry| {
                entry.path().metadata().ok().filter(|it| it.len() >= 4 << 20).map(|it| it.blocks())
            });
            (state & 1 == 1 || blocks.max() >= Some(8192), heap.fallbacks().concat())
        };
        assert!(!is_placed(SymmetricBackend::Sysv, Switch::Auto).0);
        assert!(is_placed(SymmetricBackend::Sysv, Switch::Off).0);
        assert!(!is_placed(SymmetricBackend::Mmap, Switch::On).0);
        // `/dev/shm` can fill up.
        let (placed, said) = is_placed(SymmetricBackend::Mmap, Switch::Auto);
        assert!(placed && said.contains("first_touch=on"), "{said}");
    });
}

/// Runs `body` in a child that is alone in a new cgroup, whose `file` has `value`.
fn in_cgroup(file: &str, value: usize, body: impl FnOnce()) {
    let group = format!("/sys/fs/cgroup/test-{}", std::process::id());
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +hugetlb").unwrap();
    fs::create_dir(&group).unwrap();
    fs::write(format!("{group}/{file}"), value.to_string()).unwrap();
    let has_survived = in_child(|| {
        fs::write(format!("{group}/cgroup.procs"), "0").unwrap();
        body();
    });
    until(|| fs::remove_dir(&group).is_ok());
    assert!(has_survived);
}

#[test]
#[ignore = "changes the host's cgroups: tests/run devices"]
fn a_cgroups_limit_on_memory_is_an_error_and_kills_nobody() {
    isolated(|| {
        in_cgroup("memory.max", 96 * MIB, || {
            let context = numbering(&Settings::default());
            assert_eq!(context.statistics().unwrap().cache.max_bytes, 72 * MIB);
            let _programs_own = std::hint::black_box(vec![1_u8; 50 * MIB]);
            let mut refusals = (0..99).map(|_| context.allocate(4 * MIB, &Hints::default()));
            let error = refusals.find_map(Result::err).unwrap();
            assert!(error.to_string().contains("cgroup"), "{error}");
            let error = SharedPool::open("pool", &own_job(64 * MIB)).map(|it| it.fallbacks());
            assert!(format!("{error:?}").contains("cgroup"), "{error:?}");
        })
    });
}

#[test]
#[ignore = "changes the host's cgroups: tests/run devices"]
fn a_job_that_frees_a_large_buffer_and_then_only_computes_fits_its_cgroup() {
    isolated(|| {
        for collector in [true, false] {
            in_cgroup("memory.max", 128 * MIB, || {
                let mut settings = settings(Backend::Verbs, Monitor::Auto);
                settings.collector = collector;
                let context = Context::open(&settings).unwrap();
                until(|| pindown_tests::is_cached(&context, Buffer::new(1).at(0).addr()));
                let buffer = vec![1_u8; 72 * MIB];
                drop(context.pin(buffer.as_ptr(), buffer.len(), Access::REMOTE_READ).unwrap());
                drop(buffer);
                std::hint::black_box(vec![2_u8; 72 * MIB]);
            })
        }
    });
}

#[test]
#[ignore = "changes the host's cgroups: tests/run devices"]
fn a_cgroup_without_huge_pages_gets_ordinary_ones() {
    isolated(|| {
        in_cgroup("hugetlb.2MB.max", 0, || {
            let mut settings = own_job(4 * MIB);
            (settings.use_hugepages, settings.symmetric_size) = (Switch::Auto, 4 * MIB);
            (settings.shm_backend, settings.symmetric_backend) =
                (pindown::ShmBackend::Sysv, SymmetricBackend::Sysv);
            let (heap, pool) = (lone_heap(&settings).unwrap(), SharedPool::open("a", &settings));
            // SAFETY: the block is the test's own.
            unsafe { heap.allocate(MIB).unwrap().write_bytes(1, MIB) };
            assert_eq!(
                [heap.page_size(), pool.unwrap().page_size()].map(|it| it.bytes()),
                [page(); 2]
            );
            let context = numbering(&settings);
            let huge = |more| format!("page_size=2m,transparent=off,{more}").parse().unwrap();
            assert!(context.allocate(1, &huge("require=on")).is_err());
            context.allocate(1, &huge("require=off")).unwrap();
            let program = std::env::current_exe().unwrap().with_file_name("../pindown");
            assert!(Command::new(program).arg("doctor").output().unwrap().status.success());
        })
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn under_fork_protection_a_child_can_exec_after_its_stack_and_heap_were_sent() {
    pindown_tests::isolated_with(&[("RDMAV_FORK_SAFE", "1")], || {
        let context = Context::open(&settings(Backend::Verbs, Monitor::Auto)).unwrap();
        let (stack, heap) = ([0_u8; 64], vec![0_u8; 200]);
        for address in [stack.as_ptr(), heap.as_ptr()] {
            drop(context.pin(address, 64, Access::LOCAL_WRITE).unwrap());
        }
        assert_ne!(context.statistics().unwrap().cache.regions, 0);
        assert!(in_child(|| {
            assert_eq!(std::hint::black_box((&stack, &heap)).1[0], stack[0]);
            panic!("{}", std::os::unix::process::CommandExt::exec(&mut Command::new("true")));
        }));
    });
}
