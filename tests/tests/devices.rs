//! The built-in registrars, with real pinning.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io::Read, thread};

use pindown::{
    Access, Backend, CacheError, Context, Device, DeviceError, FixedBuffers, Limit, Monitor,
    Registrar,
};
use pindown_core::conformance;
use pindown_hal::{Anonymous, FutexLock, Pages, host};
use pindown_tests::{
    Buffer, forbid, hole, isolated, limit_memlock, needs, on_real_devices, page, settings,
    status_bytes,
};

on_real_devices!(
    the_registrar_conforms,
    an_unreported_release_loses_data_and_a_reported_one_does_not,
    a_revoked_key_fails,
    bad_input_leaves_the_cache_as_it_was,
    an_ordinary_user_stays_within_the_memlock_limit,
);

fn open(backend: Backend) -> Context {
    Context::open(&settings(backend, Monitor::Manual)).unwrap()
}

fn the_registrar_conforms(backend: Backend) {
    conformance::registrar(
        open(backend).device(),
        host::page_size(),
        Buffer::new(4).span(0, 4),
        hole(),
    )
    .unwrap();
}

fn an_unreported_release_loses_data_and_a_reported_one_does_not(backend: Backend) {
    let (context, buffer) = (open(backend), Buffer::new(2));
    let receives = || buffer.receives(&context, buffer.pin(&context).unwrap().keys()).unwrap();
    assert!(receives());
    buffer.replace();
    assert!(!receives());
    context.invalidate(buffer.at(1), 1);
    assert!(receives());
}

fn a_revoked_key_fails(backend: Backend) {
    let (context, buffer) = (open(backend), Buffer::new(1));
    let keys = buffer.pin(&context).unwrap().keys();
    assert!(buffer.receives(&context, keys).unwrap());
    context.revoke(buffer.at(0), 1).unwrap();
    assert!(buffer.receives(&context, keys).is_err());
}

fn bad_input_leaves_the_cache_as_it_was(backend: Backend) {
    let mut settings = settings(backend, Monitor::Manual);
    settings.max_regions = Some(1);
    let (context, buffer) = (Context::open(&settings).unwrap(), Buffer::new(1));
    drop(buffer.pin(&context).unwrap());
    let before = context.statistics();
    let error = |address, len| context.pin(address, len, Access::REMOTE_WRITE).unwrap_err();
    let unmapped = error(hole().start() as _, hole().len());
    assert!(
        matches!(unmapped, CacheError::Register { cause: DeviceError::BadAddress, .. }),
        "{unmapped}"
    );
    assert_eq!(error(buffer.at(0), 0), CacheError::Empty);
    assert!(matches!(error(buffer.at(0), usize::MAX), CacheError::Wraps { .. }));
    assert!(matches!(error(hole().start() as _, usize::MAX / 2), CacheError::TooLarge { .. }));
    assert_eq!(context.statistics(), before);
}

fn an_ordinary_user_stays_within_the_memlock_limit(backend: Backend) {
    limit_memlock(4 << 20);
    let context = open(backend);
    assert_eq!(context.statistics().unwrap().cache.max_bytes, 4 << 20);
    let buffers: Vec<_> = (0..64).map(|_| Buffer::new((256 << 10) / page())).collect();
    for buffer in &buffers {
        // Older kernels refund io_uring's pages late.
        let lease =
            (0..3000).find_map(|_| buffer.pin(&context).inspect_err(|_| host::pause(99)).ok());
        assert!(lease.is_some());
    }
    assert!(context.statistics().unwrap().cache.evictions >= 48);
    let error = Buffer::new((5 << 20) / page()).pin(&context).unwrap_err();
    assert!(error.to_string().contains("ulimit -l"), "{error}");
}

#[test]
fn mlock_the_futex_and_anonymous_memory_conform() {
    the_registrar_conforms(Backend::Mlock);
    conformance::source(&Anonymous, host::page_size()).unwrap();
    conformance::lock::<FutexLock>(|work| {
        thread::scope(|scope| [(); 6].map(|()| scope.spawn(work)).len())
    })
    .unwrap();
}

#[test]
fn mlock_unlocks_a_page_only_when_no_region_covers_it() {
    isolated(|| {
        let (first, second, buffer) = (open(Backend::Mlock), open(Backend::Mlock), Buffer::new(8));
        let locked = || status_bytes("VmLck") / page();
        let low = first.pin_uncached(buffer.at(0), 4 * page(), Access::empty()).unwrap();
        let high = second.pin_uncached(buffer.at(2), 6 * page(), Access::empty()).unwrap();
        assert_eq!(locked(), 8);
        drop(low);
        assert_eq!(locked(), 6);
        // SAFETY: the page is the buffer's, and is not used again.
        unsafe { libc::munmap(buffer.at(4).cast(), page()) };
        drop(high);
        assert_eq!(locked(), 0);
        assert!(buffer.pin(&first).is_err());
        assert_eq!(locked(), 0);
    });
}

#[test]
fn mlock_is_the_last_resort_and_says_why() {
    isolated(|| {
        forbid(libc::SYS_io_uring_setup, libc::EPERM);
        let context = open(Backend::Auto);
        assert_eq!(context.device().backend(), "mlock");
        let fallbacks = context.statistics().unwrap().fallbacks;
        assert!(
            fallbacks.iter().any(|reason| reason.contains("not using io_uring")),
            "{fallbacks:?}"
        );
        assert!(Context::open(&settings(Backend::IoUring, Monitor::Manual)).is_err());

        let buffer = Buffer::new(1);
        buffer.protect(libc::PROT_READ);
        assert!(context.pin(buffer.at(0), 1, Access::REMOTE_READ).is_ok());
    });
}

#[test]
fn a_range_above_the_devices_largest_is_refused_whole() {
    needs!(IoUring);
    let mut settings = settings(Backend::IoUring, Monitor::Manual);
    settings.max_bytes = Some(usize::MAX);
    let context = Context::open(&settings).unwrap();
    let largest = context.device().limits().max_region_bytes;
    let error = context.pin(hole().start() as _, largest + 1, Access::empty()).unwrap_err();
    assert!(
        matches!(error, CacheError::TooLarge { limit: Limit::RegionBytes(most), .. } if most == largest)
    );
}

#[test]
fn an_adopted_ring_submits_with_the_keys() {
    needs!(IoUring);
    let mut ring = ::io_uring::IoUring::new(2).unwrap();
    // SAFETY: the ring is open during the call.
    let buffers = FixedBuffers::adopt(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }).unwrap();
    let context = Context::with_device(Device::IoUring(buffers), &Default::default()).unwrap();
    let (message, (mut reader, writer)) = (b"fixed".to_vec(), std::io::pipe().unwrap());
    let lease = context.pin(message.as_ptr(), 5, Access::empty()).unwrap();
    let pipe = ::io_uring::types::Fd(writer.as_raw_fd());
    let write =
        ::io_uring::opcode::WriteFixed::new(pipe, lease.address(), 5, lease.keys().lkey as u16);
    // SAFETY: the message outlives the wait.
    unsafe { ring.submission().push(&write.build()).unwrap() };
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), 5);
    let mut received = [0; 5];
    reader.read_exact(&mut received).unwrap();
    assert_eq!(&received, b"fixed");
}

#[test]
fn a_reservation_needs_a_length_and_a_real_alignment() {
    assert!(
        [(0, 8192), (1, 8191), (1, 3)]
            .iter()
            .all(|&(len, align)| Pages::reserve(len, align).is_err())
    );
}
