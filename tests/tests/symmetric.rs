//! The symmetric heap, with real processes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pindown::{
    ErrorKind, Exchange, Monitor, NodeExchange, Settings, Span, Switch, SymmetricBackend,
    SymmetricHeap, Target,
};
use pindown_core::unstable::candidates;
use pindown_hal::{Location, Pages};
use pindown_tests::{
    Child, forbid, isolated, isolated_with, numbering, own_job, shared_counter, stderr_of,
};

const MIB: usize = 1 << 20;

/// Runs `body` in `size` processes, each with its rank and settings to change.
fn job(size: usize, body: impl Fn(usize, &mut Settings)) {
    let mut settings = own_job(0);
    (settings.symmetric_size, settings.symmetric_backend) = (MIB, SymmetricBackend::Mmap);
    let pes: Vec<_> = (0..size).map(|rank| Child::fork(|| body(rank, &mut settings))).collect();
    assert!(pes.into_iter().all(Child::succeeds));
    let name = settings.job.unwrap();
    assert!(
        !Location::list(&["/dev/shm".into()]).iter().any(|it| it
            .path()
            .to_str()
            .unwrap()
            .contains(&name))
    );
}

fn open(rank: usize, size: usize, settings: &Settings) -> Result<SymmetricHeap, pindown::Error> {
    SymmetricHeap::open(NodeExchange::open(rank, size, settings)?, settings)
}

/// Each PE writes its rank to the next one, and reads it back.
fn pass_round(heap: &SymmetricHeap) {
    let (rank, size) = (heap.rank(), heap.size());
    let inbox = heap.allocate_aligned(8, 8).unwrap().as_ptr();
    let mut echo = [0; 8];
    // SAFETY: only this PE writes the next one's inbox, and nobody reads it before the barrier.
    unsafe {
        heap.put(inbox, (rank as u64).to_ne_bytes().as_ptr(), 8, (rank + 1) % size).unwrap();
        heap.barrier().unwrap();
        heap.get(echo.as_mut_ptr(), inbox, 8, (rank + 1) % size).unwrap();
        assert_eq!(
            [inbox.cast::<u64>().read(), u64::from_ne_bytes(echo)],
            [(rank + size - 1) % size, rank].map(|it| it as u64)
        );
    }
    heap.free(inbox).unwrap();
}

/// Checks that every PE has the same `number`.
fn agree(number: usize, exchange: &mut NodeExchange) {
    let mut all = vec![0; 8 * exchange.size()];
    exchange.all_gather(&(number as u64).to_ne_bytes(), &mut all).unwrap();
    assert!(all.chunks(8).all(|theirs| theirs == (number as u64).to_ne_bytes()));
}

#[test]
fn the_same_calls_give_the_same_addresses_on_every_back_end_and_allocator() {
    isolated(|| {
        for (backend, allocator) in [("sysv", "tlsf"), ("mmap", "buddy"), ("auto", "bucket")] {
            job(3, |rank, settings| {
                settings.apply(&format!("symmetric_backend={backend},allocator={allocator},use_hugepages=auto,hca_name=none")).unwrap();
                let (heap, mut side) = (
                    open(rank, 3, settings).unwrap(),
                    NodeExchange::open(rank, 3, settings).unwrap(),
                );
                assert_eq!(heap.backend().to_string(), backend.replace("auto", "sysv"));
                assert_eq!(
                    heap.fallbacks().iter().any(|it| it.contains("not using verbs")),
                    backend == "auto"
                );
                let mut blocks = Vec::new();
                for step in 1..60_usize {
                    let block = heap
                        .allocate_aligned(step * 7919 % 9000, 1 << (step % 13))
                        .unwrap()
                        .as_ptr();
                    // SAFETY: no other PE uses the block.
                    let block = unsafe {
                        block.write(step as u8);
                        let block = heap.reallocate(block, step * 200, 1 << (step % 13)).unwrap();
                        assert_eq!(
                            (block.read(), block.addr().get() % (1 << (step % 13))),
                            (step as u8, 0)
                        );
                        block.as_ptr()
                    };
                    agree(block.addr(), &mut side);
                    blocks.push(block);
                    if step % 3 == 0 {
                        heap.free(blocks.swap_remove(step % blocks.len())).unwrap();
                    }
                }
                pass_round(&heap);
                assert_eq!(heap.allocate(MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
                blocks.iter().for_each(|&block| heap.free(block).unwrap());
                assert!(heap.free(blocks[0]).is_err() && heap.allocate(MIB).is_ok());
            });
        }
    });
}

#[test]
fn sixty_four_pes_set_up() {
    let pe = |rank, settings: &mut Settings| {
        settings.symmetric_size = MIB / 8;
        pass_round(&open(rank, 64, settings).unwrap());
    };
    isolated(|| job(64, pe));
}

/// Each PE is a program of its own, so that the kernel lays each out at random.
#[test]
fn all_move_on_when_one_has_the_first_candidate_taken() {
    let pe = || {
        let [first, second] = [0, 1].map(|index| candidates(MIB).nth(index).unwrap());
        let rank = std::env::var("TEST_RANK").unwrap().parse().unwrap();
        let obstacle = Span::new(first.end() - 65_536, 65_536).unwrap();
        let obstacle = (rank == 1)
            .then(|| Pages::reserve_at(obstacle).unwrap().into_writable(65_536).unwrap());
        // SAFETY: the pages are this process's own, here and below.
        obstacle.iter().for_each(|pages| unsafe { pages.start().write(42) });
        let heap = open(rank, 3, &Settings::load().unwrap()).unwrap();
        assert_eq!(heap.span(), second);
        pass_round(&heap);
        // SAFETY: as above.
        assert!(obstacle.iter().all(|pages| unsafe { pages.start().read() } == 42));
    };
    let job = own_job(0).job.unwrap();
    let start = |rank| {
        isolated_with(
            &[("TEST_RANK", rank), ("PINDOWN_JOB", &job), ("SHMEM_SYMMETRIC_SIZE", "1m")],
            pe,
        )
    };
    match std::env::var_os("TEST_RANK") {
        Some(_) => start(""),
        None => std::thread::scope(|scope| {
            drop(["0", "1", "2"].map(|rank| scope.spawn(move || start(rank))))
        }),
    }
}

#[test]
fn heaps_on_one_node_may_have_different_bases() {
    isolated(|| {
        job(3, |rank, settings| {
            let base = candidates(MIB).nth(rank).unwrap().start() + rank * 65_536;
            settings.start_address = Some(base);
            let (heap, mut side) =
                (open(rank, 3, settings).unwrap(), NodeExchange::open(rank, 3, settings).unwrap());
            assert!(
                heap.span().start() == base
                    && heap.fallbacks().iter().any(|it| it.contains("different"))
            );
            pass_round(&heap);
            agree(heap.allocate_aligned(100, 65_536).unwrap().addr().get() - base, &mut side);
            assert!(heap.allocate_aligned(1, 131_072).is_err());
        });
    });
}

#[test]
fn a_peer_that_is_not_attached_is_reached_by_its_keys_though_its_base_is_ours() {
    isolated(|| {
        job(2, |rank, settings| {
            (settings.attach_peers, settings.monitor) = (Switch::Off, Monitor::None);
            settings.symmetric_data = Switch::Off;
            let (mut heap, context) = (open(rank, 2, settings).unwrap(), numbering(settings));
            let block = heap.allocate_aligned(8, 8).unwrap().as_ptr();
            assert!(
                heap.translate(block, 8, 1 - rank)
                    .unwrap_err()
                    .to_string()
                    .contains("not registered")
            );
            // So that the keys differ.
            (0..rank).for_each(|_| drop(context.pin_uncached(block, 1, pindown::Access::empty())));
            heap.register(&context).unwrap();
            let Target::Remote(remote) = heap.translate(block, 8, 1 - rank).unwrap() else {
                panic!()
            };
            assert_eq!(
                (remote.address, remote.rkeys, heap.keys()[0].rkey),
                (block.addr() as u64, &[1 - rank as u64][..], rank as u64)
            );
            assert_eq!(heap.translate(block, 8, rank), Ok(Target::Local(block)));
            // SAFETY: it is refused.
            let outcome = unsafe { heap.put(block, block, 8, 1 - rank) };
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Unavailable);

            heap.register(&context).unwrap();
            assert_eq!(context.statistics().unwrap().cache.regions, 1);
            // SAFETY: it is refused.
            let put = || unsafe { heap.put(block, block, 8, rank) };
            assert!(pindown_tests::in_child(|| assert!(put().is_err())));

            settings.max_bytes = Some(if rank == 0 { 4096 } else { 4 * MIB });
            let other = numbering(settings);
            assert!(heap.register(&other).unwrap_err().to_string().contains("max_bytes"));
            assert_eq!(
                (other.statistics().unwrap().cache.regions, heap.keys()[0].rkey),
                (0, rank as u64)
            );

            settings.max_bytes = Some(4 * MIB);
            let rails = [(); 2].map(|()| pindown::Device::custom(pindown_tests::Numbering::new()));
            heap.register(&pindown::Context::with_rails(rails, settings).unwrap()).unwrap();
            assert_eq!(heap.translate_remote(block, 8, 1 - rank).unwrap().rkeys, [0, 0]);
            drop(heap);
            assert_eq!(context.statistics().unwrap().cache.regions, 0);
        });
    });
}

#[test]
fn global_variables_are_symmetric_once_the_heap_is_registered() {
    static SET: AtomicU64 = AtomicU64::new(1);
    static ZERO: AtomicU64 = AtomicU64::new(0);
    isolated(|| {
        job(2, |rank, settings| {
            let (mut heap, context) = (open(rank, 2, settings).unwrap(), numbering(settings));
            heap.register(&context).unwrap();
            for variable in [&SET, &ZERO].map(|it| it.as_ptr().cast::<u8>()) {
                assert_eq!(heap.translate(variable, 8, rank), Ok(Target::Local(variable)));
                let Ok(Target::Remote(remote)) = heap.translate(variable, 8, 1 - rank) else {
                    panic!()
                };
                assert_eq!((remote.address, remote.rkeys), (variable.addr() as u64, &[1][..]));
            }
            // That key is for the PEs alone.
            let own = context.pin(SET.as_ptr().cast(), 8, pindown::Access::empty()).unwrap();
            assert_eq!(own.keys().rkey, 2);
            let on_the_stack = 0_u8;
            assert!(
                [&on_the_stack, "constant".as_ptr()]
                    .iter()
                    .all(|&it| heap.translate(it, 1, 1 - rank).is_err())
            );
        });
    });
}

#[test]
fn a_late_pe_is_waited_for_and_named_in_the_log() {
    isolated(|| {
        let mut settings = own_job(0);
        settings.log = pindown::LogLevel::Warn;
        let _late = Child::fork(|| {
            std::thread::sleep(pindown_hal::host::FIRST_REPORT + Duration::from_secs(1));
            NodeExchange::open(1, 2, &settings).unwrap().barrier().unwrap();
        });
        let log = stderr_of(|| NodeExchange::open(0, 2, &settings).unwrap().barrier().unwrap());
        assert!(log.contains("still waiting for PE 1"), "{log}");
    });
}

#[test]
fn the_size_may_come_from_shmem_symmetric_heap_size() {
    isolated_with(&[("SHMEM_SYMMETRIC_HEAP_SIZE", "3M")], || {
        assert_eq!(Settings::load().unwrap().symmetric_size, 3 * MIB);
    });
}

#[test]
fn a_failure_in_one_pe_fails_all_with_its_reason() {
    static OCCUPIED: u8 = 0;
    let occupied = format!(
        "symmetric_backend=auto,start_address={:#x}",
        (&raw const OCCUPIED).addr() & !0xFFFF
    );
    let cases = [
        ("symmetric_size=2m", "PE 1 has symmetric_size=2097152"),
        ("symmetric_size=unlimited", "15 TiB"),
        ("start_address=0x123", "start_address"),
        ("symmetric_backend=verbs,hca_name=no_such_0", "RDMA"),
        ("shm_directory=/dev/null/x", "/dev/null/x"),
        ("use_hugepages=on", "hugetlbfs"),
        (&occupied, ". sysv: cannot have the addresses"),
    ];
    isolated(|| {
        for (change, reason) in cases {
            job(3, |rank, settings| {
                let exchange = NodeExchange::open(rank, 3, settings).unwrap();
                settings.apply(if rank == 1 { change } else { "" }).unwrap();
                let error = SymmetricHeap::open(exchange, settings).unwrap_err().to_string();
                assert!(error.contains(reason) && (rank == 1 || error.contains("PE 1")), "{error}");
            });
        }
    });
}

/// Leaves the process at its `calls`th call, as a crash does.
struct Doomed(NodeExchange, u64);

impl Exchange for Doomed {
    type Error = pindown::Error;

    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Self::Error> {
        // SAFETY: it ends the process.
        self.1 = self.1.checked_sub(1).unwrap_or_else(|| unsafe { libc::_exit(0) });
        self.0.all_gather(mine, all)
    }

    fn barrier(&mut self) -> Result<(), Self::Error> {
        self.0.barrier()
    }
}

/// PE 0 of two. PE 1 opens with the header that releases 1.0 and 1.1 send.
struct BesideAnEarlierRelease;

impl Exchange for BesideAnEarlierRelease {
    type Error = pindown::Error;

    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Self::Error> {
        all.copy_from_slice(&[mine, &[60, 0]].concat());
        Ok(())
    }

    fn barrier(&mut self) -> Result<(), Self::Error> {
        unreachable!("the first header ends the set-up")
    }
}

#[test]
fn a_pe_of_an_earlier_release_is_named_and_refused() {
    let error = SymmetricHeap::open(BesideAnEarlierRelease, &own_job(0)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Version);
    assert!(error.to_string().contains("PE 1 runs an incompatible release"), "{error}");
}

#[test]
fn a_death_at_any_step_of_set_up_or_an_absence_fails_the_others_in_time() {
    isolated(|| {
        let successes = shared_counter();
        for calls in 0..30 {
            let mut settings = own_job(0);
            (settings.symmetric_size, settings.symmetric_backend) = (MIB, SymmetricBackend::Sysv);
            let pe = |rank| {
                let exchange = Doomed(
                    NodeExchange::open(rank, 2, &settings).unwrap(),
                    [u64::MAX, calls][rank],
                );
                match SymmetricHeap::open(exchange, &settings) {
                    Ok(_) => _ = successes.fetch_add(1, SeqCst),
                    Err(error) => assert!(
                        error.kind() == ErrorKind::Peer && error.to_string().contains("PE 1"),
                        "{error}"
                    ),
                }
            };
            assert!([0, 1].map(|rank| Child::fork(|| pe(rank))).into_iter().all(Child::succeeds));
            let left = Location::list(&["/dev/shm".into()]).into_iter();
            left.filter(|it| it.path().to_str().unwrap().contains(settings.job.as_ref().unwrap()))
                .for_each(|it| {
                    assert!(it.clean().is_ok_and(|status| status.was_removed && status.size == 0));
                });
            if successes.load(SeqCst) != 0 {
                assert!(calls > 5);
                break;
            }
        }
        assert_eq!(successes.load(SeqCst), 2);

        let (mut settings, start) = (own_job(0), Instant::now());
        settings.timeout = Duration::from_millis(50);
        let error = NodeExchange::open(0, 2, &settings).unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && start.elapsed() >= settings.timeout,
            "{error}"
        );
        assert!(
            [(2, 2), (0, 0), (0, 1025)]
                .iter()
                .all(|&(rank, size)| NodeExchange::open(rank, size, &settings).is_err())
        );
    });
}

#[test]
fn the_checking_mode_names_the_pes_whose_calls_differ() {
    isolated(|| {
        job(4, |rank, settings| {
            settings.check_collectives = true;
            let heap = open(rank, 4, settings).unwrap();
            let error = heap.allocate(if rank >= 2 { 65 } else { 64 }).unwrap_err().to_string();
            assert!(
                error.contains("PE 2 called allocate(65, 1)") && error.contains("[2, 3]"),
                "{error}"
            );
            let block = heap.allocate(64).unwrap().as_ptr();
            let error = if rank == 3 { heap.free(block).err() } else { heap.allocate(1).err() };
            assert!(error.unwrap().to_string().contains("PE 3 called free"));
            let error = if rank == 1 { heap.barrier().err() } else { heap.allocate(1).err() };
            assert!(error.unwrap().to_string().contains("PE 1 called barrier"));
            pass_round(&heap);
        });
    });
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device and 32 huge pages: tests/run devices"]
fn shared_mr_huge_pages_and_a_sysv_id_of_0() {
    isolated(|| {
        for (change, is_attached) in
            [("shared_mr=on", true), ("shared_mr=auto", true), ("shared_mr=off", false)]
        {
            job(2, |rank, settings| {
                settings
                    .apply(&format!("symmetric_backend=auto,hca_name=rxe{rank}:1,{change}"))
                    .unwrap();
                let heap = open(rank, 2, settings).unwrap();
                let block = heap.allocate(1).unwrap().as_ptr();
                assert!(
                    heap.backend() == SymmetricBackend::Verbs
                        && heap.translate_remote(block, 1, 1 - rank).is_ok()
                );
                assert_eq!(
                    matches!(heap.translate(block, 1, 1 - rank), Ok(Target::Local(_))),
                    is_attached
                );
            });
        }
        for (change, page_size) in [
            ("use_hugepages=on", Some(2 * MIB)),
            ("symmetric_size=99m", Some(4096)),
            ("symmetric_size=99m,use_hugepages=on", None),
        ] {
            job(1, |rank, settings| {
                settings
                    .apply(&format!("symmetric_backend=sysv,use_hugepages=auto,{change}"))
                    .unwrap();
                assert_eq!(
                    open(rank, 1, settings).ok().map(|heap| heap.page_size().bytes()),
                    page_size
                );
            });
        }
        for wish in ["on", "auto"] {
            job(1, |rank, settings| {
                let exchange = NodeExchange::open(rank, 1, settings).unwrap();
                pindown_tests::forbid(libc::SYS_shmget, libc::ENOSYS);
                settings
                    .apply(&format!(
                        "symmetric_backend=verbs,shm_directory=/dev/null/x,shared_mr={wish}"
                    ))
                    .unwrap();
                assert_eq!(SymmetricHeap::open(exchange, settings).is_ok(), wish == "auto");
            });
        }
        assert!(pindown_tests::in_child(|| {
            // SAFETY: it changes only this child, whose new namespace counts ids from 0.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWIPC) }, 0);
            job(2, |rank, settings| {
                settings.symmetric_backend = SymmetricBackend::Sysv;
                let heap = open(rank, 2, settings).unwrap();
                let table = std::fs::read_to_string("/proc/sysvipc/shm").unwrap();
                assert!(table.lines().any(|line| line.split_whitespace().nth(1) == Some("0")));
                pass_round(&heap);
            });
        }));
        // Both segments have the id 0, the same size and most likely the same age.
        job(2, |rank, settings| {
            // SAFETY: as above.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWIPC) }, 0);
            settings.symmetric_backend = SymmetricBackend::Sysv;
            let heap = open(rank, 2, settings).unwrap();
            assert!(heap.translate(heap.span().start() as _, 1, 1 - rank).is_err());
            assert!(heap.fallbacks().iter().any(|it| it.contains("IPC namespace")));
        });
    });
}

#[test]
fn a_pe_with_no_memory_for_its_metadata_stays_out_of_step() {
    isolated(|| {
        job(2, |rank, settings| {
            settings.apply("allocator=tlsf,timeout=1").unwrap();
            let heap = open(rank, 2, settings).unwrap();
            if rank == 1 {
                forbid(libc::SYS_mmap, libc::ENOMEM);
            }
            let error = (0..10_000).find_map(|_| heap.allocate(64).err()).unwrap();
            assert_eq!(error.to_string().contains("out of step"), rank == 1);
            assert_eq!(heap.barrier(), Err(error));
        });
    });
}

#[test]
fn a_core_dump_has_a_pes_own_heap_and_no_other() {
    let is_dumped = |address: *mut u8| {
        let text = "\n".to_owned() + &std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, rest) = text.split_once(&format!("\n{:x}-", address.addr())).unwrap();
        !rest.lines().find(|line| line.starts_with("VmFlags")).unwrap().contains(" dd")
    };
    isolated(|| {
        for backend in [SymmetricBackend::Sysv, SymmetricBackend::Mmap] {
            job(2, |rank, settings| {
                settings.symmetric_backend = backend;
                let heap = open(rank, 2, settings).unwrap();
                let own = heap.span().start() as *mut u8;
                let Target::Local(peers) = heap.translate(own, 1, 1 - rank).unwrap() else {
                    panic!()
                };
                assert!(is_dumped(own) && !is_dumped(peers));
                heap.barrier().unwrap();
            });
        }
    });
}

#[test]
fn a_sysv_peer_is_mapped_at_its_first_use_unless_attaching_is_required() {
    let mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("/SYSV").count();
    isolated(|| {
        for (wish, at_first, in_the_end) in [(Switch::Auto, 1, 2), (Switch::On, 4, 4)] {
            job(4, |rank, settings| {
                (settings.symmetric_backend, settings.attach_peers) =
                    (SymmetricBackend::Sysv, wish);
                let heap = open(rank, 4, settings).unwrap();
                assert_eq!(mapped(), at_first);
                pass_round(&heap);
                assert_eq!(mapped(), in_the_end);
                drop(heap);
                assert_eq!(mapped(), 0);
            });
        }
    });
}

#[test]
fn a_peer_that_has_gone_before_its_first_use_is_a_fallback() {
    isolated(|| {
        let has_gone = shared_counter();
        job(2, |rank, settings| {
            settings.symmetric_backend = SymmetricBackend::Sysv;
            let heap = open(rank, 2, settings).unwrap();
            if rank == 1 {
                drop(heap);
                return has_gone.store(1, SeqCst);
            }
            pindown_tests::until(|| has_gone.load(SeqCst) == 1);
            assert!(heap.translate(heap.span().start() as _, 1, 1).is_err());
            assert!(heap.fallbacks().iter().any(|it| it.contains("PE 1") && it.contains("gone")));
        });
    });
}

#[test]
fn zero_based_rails_give_offsets_and_a_mixture_is_refused() {
    let rail = |is_zero_based| {
        let mut rail =
            pindown::Rail::from(pindown::Device::custom(pindown_tests::Numbering::new()));
        rail.link.is_zero_based = is_zero_based;
        rail
    };
    isolated(|| {
        job(2, |rank, settings| {
            settings.monitor = Monitor::None;
            let mut heap = open(rank, 2, settings).unwrap();
            let context = pindown::Context::with_rails([rail(rank == 1)], settings).unwrap();
            let block = (heap.span().start() + 640) as *const u8;
            for rails in [1, 2] {
                heap.register(&context).unwrap();
                let found = [0, 1].map(|pe| heap.translate_remote(block, 8, pe).unwrap());
                assert_eq!(
                    found.map(|it| (it.address, it.rkeys.len())),
                    [(block.addr() as u64, rails), (640, rails)]
                );
                context.add_rail(rail(rank == 1 && rails == 1)).unwrap();
            }
            assert!(heap.register(&context).unwrap_err().to_string().contains("offsets"));
        });
    });
}

#[test]
fn a_late_rail_without_atomics_gets_a_key_without_them() {
    struct NoAtomics;
    impl pindown::Registrar for NoAtomics {
        type Key = pindown::Keys;

        fn register(
            &self,
            _: Span,
            access: pindown::Access,
        ) -> Result<Self::Key, pindown::DeviceError> {
            match access.contains(pindown::Access::ATOMIC) {
                true => Err(pindown::DeviceError::Other(libc::EOPNOTSUPP)),
                false => Ok(pindown::Keys::numbered(7)),
            }
        }

        unsafe fn deregister(&self, _: Self::Key, _: Span) -> Result<(), pindown::DeviceError> {
            Ok(())
        }
    }
    isolated(|| {
        job(1, |rank, settings| {
            settings.monitor = Monitor::None;
            let first = pindown::Device::custom(pindown_tests::Numbering::new());
            let context = pindown::Context::with_device(first, settings).unwrap();
            let mut heap = open(rank, 1, settings).unwrap();
            heap.register(&context).unwrap();
            context.add_rail(pindown::Device::custom(NoAtomics)).unwrap();
            heap.register(&context).unwrap();
            assert_eq!(heap.translate_remote(heap.span().start() as _, 8, 0).unwrap().rkeys[1], 7);
            assert!(heap.fallbacks().iter().any(|it| it.contains("atomics")));
        });
    });
}
