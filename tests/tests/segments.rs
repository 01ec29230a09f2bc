//! Making, finding and removing shared segments.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pindown::{Backing, ErrorKind, SegmentStatus, Settings, SharedPool, ShmBackend, Switch};
use pindown_core::conformance;
use pindown_hal::{Location, Segment, SegmentOptions, host};
use pindown_tests::needs::report_not_run;
use pindown_tests::{
    Child, entries, in_child, isolated, isolated_with, own_job, shared_counter, until,
};

const MIB: usize = 1 << 20;
const BACKENDS: [(ShmBackend, Backing); 3] = [
    (ShmBackend::Mmap, Backing::Mmap),
    (ShmBackend::Posix, Backing::Posix),
    (ShmBackend::Sysv, Backing::Sysv),
];

fn on_each_backend(test: impl Fn(&Settings, Backing)) {
    for (backend, backing) in BACKENDS {
        let mut settings = own_job(MIB);
        settings.shm_backend = backend;
        test(&settings, backing);
        assert_eq!(listed(&settings), [], "{backend}");
    }
}

fn location(settings: &Settings, backing: Backing) -> Location {
    Location::new(backing, "/dev/shm".as_ref(), settings.job.as_ref().unwrap(), "pool").unwrap()
}

/// This job's segments. It looks at no other, since looking takes a segment's gate.
fn listed(settings: &Settings) -> Vec<SegmentStatus> {
    let mut all = Location::list(&["/dev/shm".into()]);
    all.retain(|it| it.path().to_str().unwrap().contains(settings.job.as_ref().unwrap()));
    all.iter().map(|it| it.inspect().unwrap()).collect()
}

fn file_of(pool: &SharedPool) -> PathBuf {
    str::from_utf8(pool.descriptor().path()).unwrap().into()
}

fn raw(location: &Location) -> Segment {
    let options = SegmentOptions {
        len: MIB,
        is_huge: false,
        is_exclusive: false,
        may_be_sysv: false,
        first_touch: None,
    };
    Segment::open(location, options, None, Duration::from_secs(9), |_| Ok(()))
        .inspect(Segment::accept)
        .unwrap()
}

#[test]
fn every_back_end_conforms() {
    isolated(|| {
        on_each_backend(|settings, backing| {
            conformance::attachment(|| raw(&location(settings, backing))).unwrap()
        });
    });
}

#[test]
fn a_block_passes_between_processes_and_the_last_one_out_removes_the_pool() {
    isolated(|| {
        on_each_backend(|settings, backing| {
            let pool = SharedPool::create("pool", settings).unwrap();
            assert_eq!(SharedPool::create("pool", settings).unwrap_err().kind(), ErrorKind::Busy);
            let (offset, text) = (pool.allocate(100_000).unwrap(), pool.descriptor().to_string());
            // SAFETY: the block is this process's, and then the child's.
            unsafe { pool.address(offset, 1).unwrap().write(42) };
            let [status] = &listed(settings)[..] else { panic!() };
            assert_eq!(
                (status.backing, status.size, status.used),
                (backing, MIB as u64, Some(100_032))
            );

            assert!(in_child(|| {
                assert_eq!(pool.allocate(1).unwrap_err().kind(), ErrorKind::Inherited);
                assert_eq!(pool.free(offset).unwrap_err().kind(), ErrorKind::Inherited);
                let own = SharedPool::attach(&text.parse().unwrap(), settings).unwrap();
                assert_ne!(own.address(offset, 1), pool.address(offset, 1));
                // SAFETY: as above.
                assert_eq!(unsafe { own.address(offset, 1).unwrap().read() }, 42);
                own.free(offset).unwrap();
            }));
            assert_eq!(
                (pool.statistics().unwrap().blocks, listed(settings)[0].attachments),
                (0, 1)
            );
            drop(pool);
            assert_eq!(
                SharedPool::attach(&text.parse().unwrap(), settings).unwrap_err().kind(),
                ErrorKind::NotFound
            );
        });
    });
}

#[test]
fn of_many_processes_that_race_exactly_one_initialises() {
    isolated(|| {
        on_each_backend(|settings, backing| {
            let (made, joined) = (shared_counter(), shared_counter());
            let race = || {
                let options = SegmentOptions {
                    may_be_sysv: false,
                    len: MIB,
                    is_huge: false,
                    is_exclusive: false,
                    first_touch: None,
                };
                let count = |_: &Segment| Ok(_ = made.fetch_add(1, SeqCst));
                let segment = Segment::open(
                    &location(settings, backing),
                    options,
                    None,
                    settings.timeout,
                    count,
                )
                .unwrap();
                segment.accept();
                joined.fetch_add(1, SeqCst);
                until(|| joined.load(SeqCst) == 16);
            };
            let racers: Vec<_> = (0..16).map(|_| Child::fork(race)).collect();
            assert!(racers.into_iter().all(Child::succeeds) && made.load(SeqCst) == 1);

            let come_and_go = || {
                (0..50).for_each(|_| {
                    _ = SharedPool::open("pool", settings).unwrap().allocate(1).unwrap()
                })
            };
            assert!([(); 4].map(|()| Child::fork(come_and_go)).into_iter().all(Child::succeeds));
        });
    });
}

/// Holds a pool for ever. Its child sets `stage` to 1, and lives until that is 2.
fn hold_with_a_child(settings: &Settings, stage: &AtomicU64) {
    let pool = SharedPool::open("pool", settings).unwrap();
    pool.allocate(1).unwrap();
    let _grandchild = Child::fork(|| {
        // SAFETY: it only lets this process outlive its parent.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, 0) };
        stage.store(1, SeqCst);
        until(|| stage.load(SeqCst) == 2);
    });
    until(|| false);
}

#[test]
fn what_a_killed_job_leaves_is_dead_though_its_child_lives_and_is_replaced_or_cleaned() {
    isolated(|| {
        on_each_backend(|settings, backing| {
            for cleans in [false, true] {
                let stage = shared_counter();
                let job = Child::fork(|| hold_with_a_child(settings, stage));
                until(|| stage.load(SeqCst) == 1);
                job.signal(libc::SIGSTOP);
                let status = location(settings, backing).clean().unwrap();
                assert!(status.is_alive && !status.was_removed);
                job.kill();
                assert!(!listed(settings)[0].is_alive);
                if cleans {
                    assert!(location(settings, backing).clean().unwrap().was_removed);
                } else {
                    assert_eq!(
                        SharedPool::open("pool", settings).unwrap().statistics().unwrap().blocks,
                        0
                    );
                }
                stage.store(2, SeqCst);
            }
        });
    });
}

fn is_on_disk(directory: &Path) -> bool {
    let path = CString::new(directory.as_os_str().as_encoded_bytes()).unwrap();
    // SAFETY: the path is a C string, and the answer is only integers.
    unsafe {
        let mut answer: libc::statfs = std::mem::zeroed();
        libc::statfs(path.as_ptr(), &mut answer) == 0 && answer.f_type != libc::TMPFS_MAGIC
    }
}

#[test]
fn liveness_works_on_a_file_system_that_is_not_in_memory() {
    let places = [std::env::temp_dir(), "/var/tmp".into(), env!("CARGO_TARGET_TMPDIR").into()];
    let Some(directory) = places.into_iter().find(|it| is_on_disk(it)) else {
        return report_not_run("a temporary directory that is not in memory");
    };
    isolated(|| {
        let (mut settings, stage) = (own_job(MIB), shared_counter());
        settings.shm_directory = Some(directory.clone());
        let job = Child::fork(|| hold_with_a_child(&settings, stage));
        until(|| stage.load(SeqCst) == 1);
        let location =
            Location::new(Backing::Mmap, &directory, settings.job.as_ref().unwrap(), "pool")
                .unwrap();
        assert!(location.clean().unwrap().is_alive);
        job.kill();
        assert!(location.clean().unwrap().was_removed);
        stage.store(2, SeqCst);
    });
}

#[test]
fn a_pool_opens_while_its_last_holder_dies() {
    isolated(|| {
        on_each_backend(|settings, _| {
            for round in 0..300 {
                let stage = shared_counter();
                let holder = Child::fork(|| {
                    let _pool = SharedPool::open("pool", settings).unwrap();
                    stage.store(1, SeqCst);
                    loop {
                        std::thread::park();
                    }
                });
                until(|| stage.load(SeqCst) == 1);
                holder.signal(libc::SIGKILL);
                (0..round * 50).for_each(|_| std::hint::spin_loop());
                let pool = SharedPool::open("pool", settings).unwrap();
                drop((holder, pool));
            }
        });
    });
}

#[test]
fn a_failed_attach_says_why_and_removes_nothing() {
    isolated(|| {
        let mut settings = own_job(MIB);
        settings.timeout = Duration::from_millis(20);
        let segment = raw(&location(&settings, Backing::Mmap));
        let file = fs::File::options()
            .write(true)
            .open(location(&settings, Backing::Mmap).path())
            .unwrap();
        let write =
            |bytes: &[u8]| std::os::unix::fs::FileExt::write_all_at(&file, bytes, 0).unwrap();
        let refusal = |words: &str| {
            let error = SharedPool::attach(segment.descriptor(), &settings).unwrap_err();
            assert!(error.to_string().contains(words) && listed(&settings).len() == 1, "{error}");
            error.kind()
        };
        assert_eq!(refusal("not ready"), ErrorKind::TimedOut);
        write(b"something else");
        assert_eq!(refusal("not a shared pool"), ErrorKind::Corrupt);
        write(b"pindpool\x03\0\0\0");
        assert_eq!(refusal("version 3"), ErrorKind::Version);
        for len in [65_536, 1, 0] {
            file.set_len(len).unwrap();
            assert_eq!(refusal("truncated"), ErrorKind::Corrupt);
        }
    });
}

#[test]
fn a_descriptor_does_not_reach_a_later_pool_of_the_same_name() {
    isolated(|| {
        on_each_backend(|settings, _| {
            let old = SharedPool::open("pool", settings).unwrap();
            old.remove().unwrap();
            let new = SharedPool::open("pool", settings).unwrap();
            assert_eq!(
                SharedPool::attach(old.descriptor(), settings).unwrap_err().kind(),
                ErrorKind::NotFound
            );
            old.allocate(1).unwrap();
            drop(old);
            assert_eq!(
                SharedPool::attach(new.descriptor(), settings)
                    .unwrap()
                    .statistics()
                    .unwrap()
                    .blocks,
                0
            );
        });
    });
}

#[test]
fn names_stay_names_and_nothing_that_was_planted_is_followed() {
    isolated(|| {
        let mut settings = own_job(MIB);
        settings.job.as_mut().unwrap().push_str("/../..\n\0é");
        let pool = SharedPool::open("../x", &settings).unwrap();
        let path = file_of(&pool);
        let directory = path.parent().unwrap();
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!(
            (directory.parent().unwrap().to_str(), mode(directory), mode(&path)),
            (Some("/dev/shm"), 0o700, 0o600)
        );
        for name in ["", &"x".repeat(81)] {
            assert_eq!(
                SharedPool::open(name, &settings).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }

        let default = SharedPool::open(SharedPool::DEFAULT_NAME, &settings).unwrap();
        assert_eq!(file_of(&default), directory.join(format!("shared_mem_pool.{}", host::name())));
        drop(pool);
        let bait = directory.join("bait");
        symlink(&bait, &path).unwrap();
        assert!(SharedPool::open("../x", &settings).is_err() && !bait.exists());
        fs::remove_file(&path).unwrap();
        fs::write(&path, "theirs").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        assert_eq!(
            SharedPool::open("../x", &settings).unwrap_err().kind(),
            ErrorKind::System(libc::EACCES)
        );
        assert_eq!(fs::read_to_string(&path).unwrap(), "theirs");
        fs::remove_file(&path).unwrap();
        drop(default);
        assert!(!directory.exists());
    });
}

#[test]
fn auto_goes_on_to_the_next_back_end_and_says_why() {
    let mut settings = own_job(MIB);
    (settings.shm_directory, settings.allocator) = (Some("/dev/null/x".into()), "nope".into());
    let pool = SharedPool::open("pool", &settings).unwrap();
    assert_eq!(pool.descriptor().backing(), Backing::Posix);
    assert!(pool.fallbacks()[0].contains("bucket") && pool.fallbacks()[1].contains("/dev/null/x"));
    settings.shm_backend = ShmBackend::Mmap;
    assert_eq!(SharedPool::open("pool", &settings).unwrap_err().kind(), ErrorKind::Unavailable);
    (settings.shm_directory, settings.use_hugepages) = (None, Switch::On);
    assert!(SharedPool::open("pool", &settings).unwrap_err().to_string().contains("hugetlbfs"));
}

#[test]
fn failures_and_a_thousand_opens_leave_nothing_behind() {
    isolated(|| {
        on_each_backend(|settings, _| {
            drop(SharedPool::open("pool", settings));
            let counts = || {
                (
                    entries("/proc/self/fd"),
                    fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
                )
            };
            let (before, mut wrong) = (counts(), settings.clone());
            for size in [0, 1, 8192, usize::MAX / 2, usize::MAX] {
                wrong.shared_size = Some(size);
                assert_eq!(
                    SharedPool::open("pool", &wrong).unwrap_err().kind(),
                    ErrorKind::InvalidInput
                );
            }
            (0..333).for_each(|_| drop(SharedPool::open("pool", settings).unwrap()));
            assert_eq!(counts(), before);
        });
    });
}

#[test]
fn the_launcher_gives_the_process_count() {
    let variables = [("SLURM_STEP_TASKS_PER_NODE", "2(x3),5"), ("SLURM_NODEID", "3")];
    isolated_with(&variables, || {
        let mut settings = Settings::default();
        assert_eq!(settings.shared_pool_size().unwrap().bytes, 160 << 20);
        for (name, count) in
            [("LOCAL_WORLD_SIZE", 6), ("MPI_LOCALNRANKS", 7), ("OMPI_COMM_WORLD_LOCAL_SIZE", 8)]
        {
            // SAFETY: no other thread of this process reads the environment.
            unsafe { std::env::set_var(name, count.to_string()) };
            assert_eq!(settings.shared_pool_size().unwrap().bytes, count * (32 << 20));
        }
        (settings.local_processes, settings.min_size, settings.max_size) = (Some(99), 2 * MIB, MIB);
        settings.job = own_job(0).job;
        let pool = SharedPool::open("pool", &settings).unwrap();
        assert!(pool.descriptor().size() == 2 << 20 && pool.fallbacks()[0].contains("raised"));
    });
}

#[test]
#[ignore = "needs root, its own mounts and 32 huge pages: tests/run devices"]
fn a_small_file_system_a_strangers_file_and_huge_pages() {
    let directory = PathBuf::from("/tmp/small");
    fs::create_dir_all(&directory).unwrap();
    let mount = ["-t", "tmpfs", "-o", "size=64m", "small", "/tmp/small"];
    assert!(std::process::Command::new("mount").args(mount).status().unwrap().success());
    let mut settings = own_job(128 * MIB);
    settings.shm_directory = Some(directory.clone());
    let pool = SharedPool::open("pool", &settings).unwrap();
    let block = pool.publish_root("block", pool.allocate(100 * MIB).unwrap()).unwrap();
    assert!(pindown_tests::in_child(|| {
        // As in another container of the same node.
        // SAFETY: the name is that long, and is only this child's.
        assert!(unsafe {
            libc::unshare(libc::CLONE_NEWUTS) == 0 && libc::sethostname(c"other".as_ptr(), 5) == 0
        });
        assert_eq!(SharedPool::open("pool", &settings).unwrap().root("block"), Ok(Some(block)));
    }));
    drop(pool);
    settings.shm_backend = ShmBackend::Mmap;
    let error = SharedPool::open("pool", &settings).unwrap_err().to_string();
    assert!(
        error.contains("134217728") && error.contains("67108864") && entries("/tmp/small") == 0,
        "{error}"
    );

    (settings.shared_size, settings.shm_backend) = (Some(8 * MIB), ShmBackend::Auto);
    let pool = SharedPool::open("pool", &settings).unwrap();
    std::os::unix::fs::chown(file_of(&pool), Some(1234), None).unwrap();
    assert!(SharedPool::open("pool", &settings).unwrap_err().to_string().contains("another user"));

    let page_size = |settings: &Settings| {
        SharedPool::open("huge", settings).map(|it| it.page_size().bytes()).ok()
    };
    (settings.shm_directory, settings.use_hugepages) = (None, Switch::On);
    assert_eq!(page_size(&settings), Some(2 * MIB));
    settings.shared_size = Some(128 * MIB);
    assert_eq!(page_size(&settings), None);
    (settings.shm_backend, settings.use_hugepages) = (ShmBackend::Sysv, Switch::Auto);
    assert_eq!(page_size(&settings), Some(4096));
    (settings.shm_backend, settings.shm_directory) =
        (ShmBackend::Mmap, Some("/dev/hugepages".into()));
    assert_eq!(page_size(&settings), None);
    settings.shared_size = Some(7 * MIB);
    assert_eq!(page_size(&settings), Some(2 * MIB));

    // The guest has this directory of the host over 9p.
    settings.shm_directory = Some(std::env::var_os("TEST_NETWORK_DIRECTORY").unwrap().into());
    let pool = SharedPool::open("networked", &settings).unwrap();
    assert!(pool.fallbacks()[0].contains("network file system"));
}
