//! A registrar of the program's own. It calls `sideway`, where yours would call its own library.

use std::error::Error;
use std::sync::Arc;

use pindown::{Access, Context, Device, DeviceError, Keys, PageSize, Registrar, Settings, Span};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::memory_region::{MemoryRegion, RegisterMemoryRegionErrorKind};
use sideway::ibverbs::protection_domain::ProtectionDomain;

struct Card(Arc<ProtectionDomain>);

impl Registrar for Card {
    type Key = Keys;

    fn register(&self, pages: Span, access: Access) -> Result<Keys, DeviceError> {
        // Relaxed ordering is only a permission, so it may be ignored.
        let mut flags = AccessFlags::none();
        for (right, flag) in [
            (Access::LOCAL_WRITE, AccessFlags::LocalWrite),
            (Access::REMOTE_READ, AccessFlags::RemoteRead),
            (Access::REMOTE_WRITE, AccessFlags::RemoteWrite),
            (Access::ATOMIC, AccessFlags::RemoteAtomic),
        ] {
            if access.contains(right) {
                flags |= flag;
            }
        }
        // SAFETY: the kernel checks the range, and this program gives no key to a peer.
        let region = unsafe { self.0.reg_mr(pages.start(), pages.len(), flags) };
        let region = region.map_err(|error| device_error(error.0))?;
        let (lkey, rkey) = (region.lkey().into(), region.rkey().into());
        Ok(Keys { lkey, rkey, handle: Arc::into_raw(region).cast_mut().cast() })
    }

    unsafe fn deregister(&self, keys: Keys, _: Span) -> Result<(), DeviceError> {
        // SAFETY: the handle came from `register`, and pindown passes it here once.
        drop(unsafe { Arc::from_raw(keys.handle.cast::<MemoryRegion>()) });
        Ok(())
    }
}

fn device_error(error: RegisterMemoryRegionErrorKind) -> DeviceError {
    let RegisterMemoryRegionErrorKind::Ibverbs(error) = error else {
        return DeviceError::BadAddress;
    };
    match error.raw_os_error().unwrap_or(libc::EIO) {
        libc::ENOMEM => DeviceError::OutOfResources, // pindown evicts a region and calls again.
        libc::EFAULT => DeviceError::BadAddress,
        code => DeviceError::Other(code),
    }
}

/// Runs pindown's conformance suite, which needs four mapped pages and one that is not mapped.
fn check(card: &Card) -> Result<(), Box<dyn Error>> {
    let (page_size, page) = (PageSize::KIB_4, 4096);
    let mut memory = vec![0_u8; 5 * page];
    let start = memory.as_mut_ptr().expose_provenance().next_multiple_of(page);
    let (pages, hole) = Span::new(start, 4 * page).zip(Span::new(page, page)).ok_or("empty")?;
    Ok(pindown_core::conformance::registrar(card, page_size, pages, hole)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let card = Card(DeviceList::new()?.get(0).ok_or("no RDMA device")?.open()?.alloc_pd()?);
    check(&card)?;

    let cache = Context::with_device(Device::custom(card), &Settings::load()?)?;
    let mut buffer = vec![0_u8; 16 << 10];
    for _ in 0..3 {
        let lease = cache.pin(buffer.as_mut_ptr(), buffer.len(), Access::REMOTE_WRITE)?;
        println!("pinned with rkey {:#x}", lease.keys().rkey);
    }
    println!("registrations: {}", cache.statistics()?.cache.misses.total());
    Ok(cache.close()?)
}
