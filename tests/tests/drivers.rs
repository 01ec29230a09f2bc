//! Other cards' drivers, as `tests/c/imitation.c` imitates them on Soft-RoCE.
#![cfg(feature = "verbs")]

use std::env;
use std::process::Command;

use pindown::{
    Access, Backend, CacheError, Context, Monitor, NodeExchange, Route, SymmetricBackend,
    SymmetricHeap,
};
use pindown_tests::{Buffer, isolated_with, limit_memlock, own_job, page, settings};

const MIB: usize = 1 << 20;

/// Runs the calling test's `body` under each of `drivers`.
fn imitating(drivers: &[&str], body: impl Fn() + Copy) {
    let library = env::var("TEST_IMITATION").expect("tests/run devices builds it");
    for driver in drivers {
        isolated_with(&[("LD_PRELOAD", &library), ("TEST_DRIVER", driver)], body);
    }
}

fn open() -> Context {
    Context::open(&settings(Backend::Verbs, Monitor::Manual)).unwrap()
}

/// Whether the command succeeds, and all that it prints.
fn pindown(arguments: &str) -> (bool, String) {
    let program = env::current_exe().unwrap().with_file_name("../pindown");
    let output = Command::new(program).args(arguments.split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn without_atomics_the_symmetric_heap_still_gets_keys() {
    imitating(&["efa", "mana"], || {
        let mut settings = own_job(0);
        (settings.symmetric_size, settings.symmetric_backend) = (MIB, SymmetricBackend::Verbs);
        let exchange = NodeExchange::open(0, 1, &settings).unwrap();
        let heap = SymmetricHeap::open(exchange, &settings).unwrap();
        assert!(heap.keys().len() == 1 && heap.fallbacks().concat().contains("atomic"));
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn efas_mtu_does_not_cut_a_message_up() {
    imitating(&["efa"], || {
        let (context, buffer) = (open(), Buffer::new(4 * MIB / page()));
        let route = context.route(buffer.at(0), 4 * MIB, Access::REMOTE_READ).unwrap();
        assert!(matches!(route, Route::Direct(plan) if plan.pieces().count() == 1));
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn a_self_test_that_cannot_run_says_so() {
    imitating(&["efa", "iwarp"], || {
        for command in ["transfer --sizes 4k --backend verbs", "verify --backend verbs"] {
            let (passes, text) = pindown(command);
            assert!(!passes && text.contains("cannot run") && !text.contains("STALE"), "{text}");
        }
        let (passes, text) = pindown("transfer --sizes 4k");
        assert!(passes && text.contains("not using verbs"), "{text}");
        assert!(pindown("doctor").1.contains("self-test cannot run"));
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn efault_at_the_memlock_limit_leads_to_eviction_and_a_bad_address_does_not() {
    imitating(&["bnxt_re"], || {
        limit_memlock(2 * MIB);
        let mut settings = settings(Backend::Verbs, Monitor::Manual);
        settings.max_bytes = Some(usize::MAX);
        let context = Context::open(&settings).unwrap();
        let buffers = [(); 6].map(|()| Buffer::new(MIB / 2 / page()));
        buffers.iter().for_each(|buffer| drop(buffer.pin(&context).unwrap()));
        let (evictions, read_only) =
            (|| context.statistics().unwrap().cache.evictions, Buffer::new(1));
        assert!(evictions() >= 2);
        context.revoke(buffers[5].at(0), 1).unwrap();
        let before = evictions();
        read_only.protect(libc::PROT_READ);
        assert!(matches!(read_only.pin(&context), Err(CacheError::Register { .. })));
        assert_eq!(evictions(), before);
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn four_lanes_of_xdr_carry_800_gbit() {
    imitating(&["xdr"], || assert_eq!(open().device().link().bandwidth, 800_000));
}

/// Soft-RoCE itself refuses any other.
#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn the_loopback_takes_a_path_that_the_port_accepts() {
    imitating(&["grh", "roce_v1"], || {
        let (context, buffer) = (open(), Buffer::new(1));
        assert!(buffer.receives(&context, buffer.pin(&context).unwrap().keys()).unwrap());
    });
}

#[test]
#[ignore = "needs a device with on-demand paging: tests/run new-kernel"]
fn new_kernel_local_pins_share_the_implicit_region_and_are_prefetched() {
    imitating(&["mlx5"], || {
        let mut settings = settings(Backend::Verbs, Monitor::Auto);
        settings.on_demand = pindown::Switch::On;
        let (context, buffers) =
            (Context::open(&settings).unwrap(), [(); 2].map(|()| Buffer::new(2)));
        let keys = |access| {
            buffers.each_ref().map(|it| context.pin(it.at(0), 2 * page(), access).unwrap().keys())
        };
        for (access, purpose) in [(Access::empty(), "reading"), (Access::LOCAL_WRITE, "writing")] {
            let [first, second] = keys(access);
            assert_eq!(
                env::var("TEST_PREFETCHED").unwrap(),
                format!("{} for {purpose}", 2 * page())
            );
            context.flush().unwrap();
            assert!(first == second && keys(access) == [first; 2]);
        }
        let [first, second] = keys(Access::REMOTE_WRITE);
        assert_ne!(first, second);
        context.close().unwrap();
    });
}
