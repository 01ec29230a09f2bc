//! Regions that pin none of the host's pages: a dma-buf, another vendor's memory, and paging on demand.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use pindown::{
    Access, Backend, CacheError, Context, Device, DeviceError, DeviceMemory, DmaBuf, ErrorKind,
    Hints, Keys, Location, Monitor, Registrar, Request, Span, Switch,
};
use pindown_tests::{Buffer, Numbering, isolated, numbering, page, settings, under};

/// It pages on demand unless a peer may do atomics, and reads the first byte of each dma-buf.
#[derive(Default)]
struct Card {
    numbering: Numbering,
    has_on_demand: bool,
    first_bytes: Arc<Mutex<Vec<u8>>>,
}

impl Registrar for Card {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        self.numbering.register(pages, access)
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<Keys, DeviceError> {
        if let Some(DmaBuf { descriptor, offset, .. }) = dmabuf {
            // SAFETY: the descriptor is open during the call, and the mapping is new.
            unsafe {
                let mut file =
                    File::from(BorrowedFd::borrow_raw(descriptor).try_clone_to_owned().unwrap());
                if offset + pages.len() as u64 > file.seek(SeekFrom::End(0)).unwrap() {
                    return Err(DeviceError::Other(libc::EINVAL));
                }
                let view = libc::mmap(
                    0 as _,
                    1,
                    libc::PROT_READ,
                    libc::MAP_SHARED,
                    descriptor,
                    offset as _,
                );
                self.first_bytes.lock().unwrap().push(view.cast::<u8>().read());
                libc::munmap(view, 1);
            }
        }
        self.register(pages, access)
    }

    fn is_on_demand(&self, access: Access) -> bool {
        self.has_on_demand && !access.contains(Access::ATOMIC)
    }
}

/// A file of four pages, each of which starts with its number.
fn numbered_pages() -> File {
    // SAFETY: the descriptor is new.
    let file = unsafe {
        File::from_raw_fd(libc::memfd_create(c"pages".as_ptr(), libc::MFD_ALLOW_SEALING))
    };
    let bytes: Vec<_> = (0..4 * page()).map(|at| (at / page()) as u8).collect();
    std::io::Write::write_all(&mut &file, &bytes).unwrap();
    file
}

fn reaches_the_registrar_in_whole_pages(dmabuf: &File) {
    let (card, mut settings) = (Card::default(), under(Monitor::None));
    let first_bytes = Arc::clone(&card.first_bytes);
    settings.max_bytes = Some(page());
    let context = Context::with_device(Device::custom(card), &settings).unwrap();
    let pin = |offset: usize, address, len| {
        context.pin_dmabuf(0, (dmabuf.as_fd(), offset as u64), address, len, Access::REMOTE_READ)
    };
    let lease = pin(2 * page() + 5, 5, page()).unwrap();
    assert_eq!(
        (lease.region(), &first_bytes.lock().unwrap()[..]),
        (Span::new(0, 2 * page()).unwrap(), &[2][..])
    );
    assert!(context.lookup(5 as _, 1, Access::REMOTE_READ).unwrap().is_none());
    assert!(pin(5, 6, 1).unwrap_err().to_string().contains("equally far into a page"));
    assert!(matches!(pin(4 * page(), 0, 1), Err(CacheError::Register { .. })));
    drop(lease);
    assert_eq!(context.statistics().unwrap().cache.regions, 0);
}

fn is_refused_as_unsupported(context: &Context, dmabuf: &File) {
    let error = context.pin_dmabuf(0, (dmabuf.as_fd(), 0), 0, 1, Access::empty()).unwrap_err();
    assert!(
        matches!(error, CacheError::Register { cause: DeviceError::Unsupported, .. }),
        "{error}"
    );
}

#[test]
fn a_dmabuf_is_pinned_by_descriptor_and_offset() {
    reaches_the_registrar_in_whole_pages(&numbered_pages());
    is_refused_as_unsupported(&numbering(&under(Monitor::None)), &numbered_pages());
}

#[test]
#[ignore = "needs udmabuf and an RDMA device: tests/run new-kernel"]
fn new_kernel_a_real_dmabuf_reaches_a_registrar_and_soft_roce_refuses_it() {
    const UDMABUF_CREATE: libc::Ioctl = 0x4018_7542;
    let (pages, driver) = (numbered_pages(), File::open("/dev/udmabuf").unwrap());
    // SAFETY: the request is a memfd and flags, an offset and a size. It returns a new descriptor.
    let dmabuf = unsafe {
        assert_eq!(libc::fcntl(pages.as_raw_fd(), libc::F_ADD_SEALS, libc::F_SEAL_SHRINK), 0);
        let request = [pages.as_raw_fd() as u64, 0, 4 * page() as u64];
        File::from_raw_fd(libc::ioctl(driver.as_raw_fd(), UDMABUF_CREATE, &request))
    };
    reaches_the_registrar_in_whole_pages(&dmabuf);
    is_refused_as_unsupported(
        &Context::open(&settings(Backend::Verbs, Monitor::None)).unwrap(),
        &dmabuf,
    );
}

/// Device memory that is one buffer, with an id that the test changes.
struct Vendor(Span, AtomicU64);

impl DeviceMemory for Vendor {
    fn locate(&self, address: usize) -> Location {
        match (self.0.start()..self.0.end()).contains(&address) {
            true => Location::Allocation { span: self.0, id: Some(self.1.load(SeqCst)) },
            false => Location::Host,
        }
    }
}

#[test]
fn a_batch_does_not_merge_the_hosts_memory_with_a_devices() {
    let (buffer, mut settings) = (Buffer::new(2), under(Monitor::Manual));
    settings.add_device_memory(Arc::new(Vendor(buffer.span(1, 1), 1.into())));
    let context = numbering(&settings);
    let batch = [0, 1].map(|it| Request::new(buffer.at(it).addr(), page(), Access::REMOTE_WRITE));
    let leases = context.pin_batch(&batch).unwrap();
    assert!(leases.iter().map(|it| it.region()).eq([buffer.span(0, 1), buffer.span(1, 1)]));
}

#[test]
fn other_vendors_plug_in_and_monitor_none_still_registers_each_use() {
    for (monitor, is_cached) in [(Monitor::Manual, true), (Monitor::None, false)] {
        let (buffer, mut settings) = (Buffer::new(8), under(monitor));
        let vendors = [0, 4].map(|first| Arc::new(Vendor(buffer.span(first, 4), 1.into())));
        vendors.iter().for_each(|it| settings.add_device_memory(it.clone()));
        let context = numbering(&settings);
        let key = |page| context.pin(buffer.at(page), 1, Access::empty()).unwrap().keys();
        let (first, second) = (key(0), key(4));
        assert_eq!([key(3) == first, key(7) == second], [is_cached; 2]);
        let tightest = context.pin_tightest(0, buffer.at(1), 1, Access::empty()).unwrap().lease();
        assert_eq!(tightest.map(|it| it.keys()), is_cached.then_some(first));
        vendors[1].1.store(2, SeqCst);
        assert_eq!([key(0) == first, key(4) == second], [is_cached, false]);
        assert!(context.statistics().unwrap().fallbacks.concat().contains("by its address"));
    }
}

/// It has no memory, and holds the first thread that asks between two meetings.
struct SlowVendor(Barrier, AtomicU64);

impl DeviceMemory for SlowVendor {
    fn locate(&self, _: usize) -> Location {
        if self.1.fetch_add(1, SeqCst) == 0 {
            self.0.wait();
            self.0.wait();
        }
        Location::Host
    }
}

#[test]
fn a_miss_shares_the_region_that_came_while_it_asked_the_vendors() {
    let (buffer, mut settings) = (Buffer::new(1), under(Monitor::Manual));
    let vendor = Arc::new(SlowVendor(Barrier::new(2), 0.into()));
    settings.add_device_memory(vendor.clone());
    let (context, address) = (numbering(&settings), buffer.at(0).addr());
    let key = || context.pin(address as _, 1, Access::empty()).unwrap().keys().lkey;
    std::thread::scope(|scope| {
        let slow = scope.spawn(key);
        vendor.0.wait();
        let first = key();
        vendor.0.wait();
        assert_eq!(slow.join().unwrap(), first);
    });
}

#[test]
fn on_demand_regions_outlast_the_budget_but_not_a_release_or_a_revoke() {
    isolated(|| {
        let (mut settings, buffer) = (under(Monitor::Auto), Buffer::new(64));
        (settings.on_demand, settings.max_bytes) = (Switch::On, Some(2 * page()));
        let card = Card { has_on_demand: true, ..Card::default() };
        let context = Context::with_device(Device::custom(card), &settings).unwrap();
        let keys = || {
            [(64 * page(), Access::REMOTE_WRITE), (1, Access::ATOMIC)]
                .map(|(len, access)| context.pin(buffer.at(0), len, access).unwrap().keys())
        };
        let old = keys();
        assert_eq!(keys(), old);
        buffer.replace();
        let new = keys();
        assert!(new[0] != old[0] && new[1] != old[1]);
        context.revoke(buffer.at(0), 1).unwrap();
        assert_ne!(keys()[0], new[0]);
        context.allocate(1 << 20, &Hints::default()).unwrap();
        assert!(
            context
                .statistics()
                .unwrap()
                .fallbacks
                .concat()
                .contains("still pinning regions that have atomic")
        );
    });
}

#[test]
fn without_on_demand_paging_on_fails_and_auto_says_so() {
    let mut settings = settings(Backend::Mlock, Monitor::None);
    settings.on_demand = Switch::On;
    assert_eq!(Context::open(&settings).unwrap_err().kind(), ErrorKind::Unavailable);
    settings.on_demand = Switch::Auto;
    let fallbacks = Context::open(&settings).unwrap().statistics().unwrap().fallbacks;
    assert!(fallbacks.concat().contains("no on-demand paging"));
}

#[test]
#[ignore = "needs a device with on-demand paging: tests/run new-kernel"]
fn new_kernel_a_key_ends_with_its_buffer_and_nothing_is_pinned() {
    isolated(|| {
        pindown_tests::limit_memlock(64 << 10);
        let (mut settings, buffer) = (settings(Backend::Verbs, Monitor::Auto), Buffer::new(1024));
        settings.on_demand = Switch::On;
        let context = Context::open(&settings).unwrap();
        // Some kernels count nothing, so the control shows that this one does.
        let control = Context::open(&self::settings(Backend::Verbs, Monitor::None)).unwrap();
        let lease = control.pin(buffer.at(0), 1, Access::LOCAL_WRITE).unwrap();
        assert_eq!(pindown_tests::status_bytes("VmPin"), page());
        drop(lease);
        for _ in 0..3 {
            let keys = buffer.pin(&context).unwrap().keys();
            assert!(buffer.receives(&context, keys).unwrap());
            assert_eq!(buffer.pin(&context).unwrap().keys(), keys);
            assert_eq!(pindown_tests::status_bytes("VmPin"), 0);
            buffer.replace();
            context.collect().unwrap();
            assert!(buffer.receives(&context, keys).is_err());
        }
        assert!(context.pin(pindown_tests::hole().start() as _, 1, Access::empty()).is_err());
        // Soft-RoCE pages on demand for no other kind of queue pair.
        settings.apply("transports=rc+xrc").unwrap();
        assert!(Context::open(&settings).unwrap_err().to_string().contains("for rc+xrc"));
    });
}
