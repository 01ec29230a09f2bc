//! What only libibverbs does.
#![cfg(feature = "verbs")]

use std::ptr;

use ibverbs_sys as sys;
use pindown::{
    Access, Backend, CacheError, Context, Device, ErrorKind, ForkSafety, Monitor, Switch, Verbs,
};
use pindown_hal::host;
use pindown_tests::{Buffer, arrives, forbid, isolated, isolated_with, settings};

fn open() -> Context {
    Context::open(&settings(Backend::Verbs, Monitor::Manual)).unwrap()
}

/// libibverbs asks over netlink whether the kernel copies on fork, and without an answer it
/// behaves as on a kernel that does not.
fn pretend_the_kernel_is_old() {
    forbid(libc::SYS_socket, libc::EPROTONOSUPPORT);
}

#[test]
fn without_the_sysfs_directory_there_is_no_device() {
    isolated_with(&[("SYSFS_PATH", "/dev/null")], || {
        let error = Verbs::open(None, Switch::Auto).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("/dev/null/class/infiniband"), "{error}");
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn devices_are_found_by_name_and_port() {
    let open = |name| Verbs::open(name, Switch::On);
    let first = open(None).unwrap();
    let (name, port) = first.port().unwrap();
    assert_eq!(first.fork_safety(), &ForkSafety::Copied);
    let rate =
        std::fs::read_to_string(format!("/sys/class/infiniband/{name}/ports/{port}/rate")).unwrap();
    let link = Device::Verbs(open(None).unwrap()).link();
    assert!(
        rate.starts_with(&format!("{} Gb/sec", f64::from(link.bandwidth) / 1000.0)),
        "{rate} {link:?}"
    );
    assert_ne!(link.max_piece, pindown::Link::UNKNOWN.max_piece);
    let (with_port, bad_port) = (format!("{name}:{port}"), format!("{name}:99"));
    for wanted in [name, &with_port] {
        assert_eq!(open(Some(wanted)).unwrap().port(), Some((name, port)));
    }
    for wrong in ["no_such_0", "", &bad_port] {
        let error = open(Some(wrong)).unwrap_err();
        assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains(name), "{error}");
    }
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn an_adopted_domain_gives_keys_and_stays_the_programs() {
    // SAFETY: each object is used while it lives, and the domain outlives the context.
    unsafe {
        let domain =
            sys::ibv_alloc_pd(sys::ibv_open_device(*sys::ibv_get_device_list(ptr::null_mut())));
        let verbs = Verbs::adopt(domain.cast(), Switch::Auto).unwrap();
        let context = Context::with_device(Device::Verbs(verbs), &Default::default()).unwrap();
        let buffer = Buffer::new(2);
        let lease = buffer.pin(&context).unwrap();
        let region = &*lease.keys().handle.cast::<sys::ibv_mr>();
        assert_eq!(
            (region.pd, region.rkey.into(), region.length),
            (domain, lease.keys().rkey, lease.len())
        );
        drop(lease);
        context.close().unwrap();
        assert_eq!(sys::ibv_dealloc_pd(domain), 0);
        assert!(Verbs::adopt(ptr::null_mut(), Switch::Auto).is_err());
    }
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn a_key_carries_only_the_rights_that_were_asked_for() {
    let (context, buffer) = (open(), Buffer::new(1));
    let keys = |access| context.pin(buffer.at(0), 1, access).map(|lease| lease.keys());
    assert!(
        buffer
            .receives(&context, keys(Access::REMOTE_WRITE | Access::RELAXED_ORDERING).unwrap())
            .unwrap()
    );
    assert!(buffer.receives(&context, keys(Access::REMOTE_READ).unwrap()).is_err());
    assert!(buffer.receives(&context, keys(Access::LOCAL_WRITE).unwrap()).is_err());

    context.flush().unwrap();
    buffer.protect(libc::PROT_READ);
    assert!(keys(Access::REMOTE_READ).is_ok() && keys(Access::empty()).is_ok());
    assert!(matches!(keys(Access::LOCAL_WRITE), Err(CacheError::Register { .. })));
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn the_last_byte_of_4_gib_and_one_is_reached() {
    const PIECE: usize = 16 << 20;
    const LEN: usize = (4 << 30) + 1;
    let mut settings = settings(Backend::Verbs, Monitor::Manual);
    settings.max_bytes = Some(usize::MAX);
    let (context, buffer) =
        (Context::open(&settings).unwrap(), Buffer::new((LEN + PIECE) / host::page_size().bytes()));
    // SAFETY: one small file is mapped over and over inside the buffer, which nothing else uses.
    unsafe {
        let file = libc::memfd_create(c"alias".as_ptr(), 0);
        assert_eq!(libc::ftruncate(file, PIECE as _), 0);
        for offset in (0..LEN - 1).step_by(PIECE) {
            let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
            assert_ne!(
                libc::mmap(buffer.at(0).add(offset).cast(), PIECE, 3, flags, file, 0),
                libc::MAP_FAILED
            );
        }
        let lease = context.pin(buffer.at(0), LEN, Access::REMOTE_WRITE).unwrap();
        assert!(arrives(&context, buffer.at(0).add(LEN - 1), lease.keys()).unwrap());
    }
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn an_old_kernel_gets_fork_protection_once() {
    isolated(|| {
        pretend_the_kernel_is_old();
        assert!(matches!(ForkSafety::init(Switch::Off), Ok(ForkSafety::Unprotected(_))));
        let (context, buffer) = (open(), Buffer::new(1));
        assert!(buffer.receives(&context, buffer.pin(&context).unwrap().keys()).unwrap());
        assert_eq!(ForkSafety::init(Switch::On), Ok(ForkSafety::Hidden));
    });
}

#[test]
#[ignore = "needs an RDMA device: tests/run devices"]
fn fork_protection_that_comes_too_late_is_an_error_only_under_on() {
    isolated(|| {
        pretend_the_kernel_is_old();
        let mut settings = settings(Backend::Auto, Monitor::Manual);
        settings.fork_support = Switch::Off;
        drop(Buffer::new(1).pin(&Context::open(&settings).unwrap()).unwrap());

        settings.fork_support = Switch::On;
        let error = Context::open(&settings).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::System(libc::EINVAL));
        assert!(error.to_string().contains(&host::name()), "{error}");
        let fallbacks = open().statistics().unwrap().fallbacks;
        assert!(
            fallbacks.iter().any(|reason| reason.contains("first registration")),
            "{fallbacks:?}"
        );
    });
}
