//! The functions of `cache.h`, whose comments are their contracts.

#![no_std]

use core::mem::MaybeUninit;

use pindown_core::cache::{Cache, Config, Environment, Lease, Reader};
use pindown_core::{Access, DeviceError, PageSize, Registrar, Span, Storage};

unsafe extern "C" {
    safe fn card_register(start: usize, length: usize, access: u32) -> u32;
    safe fn card_deregister(key: u32);
    safe fn kernel_panic() -> !;
}

struct Card;

impl Registrar for Card {
    type Key = u32;

    fn register(&self, pages: Span, access: Access) -> Result<u32, DeviceError> {
        let key = card_register(pages.start(), pages.len(), access.bits());
        (key != 0).then_some(key).ok_or(DeviceError::OutOfResources)
    }

    unsafe fn deregister(&self, key: u32, _: Span) -> Result<(), DeviceError> {
        card_deregister(key);
        Ok(())
    }
}

const CONFIG: Config = Config::new(PageSize::KIB_4, 32, 1 << 20);
static mut METADATA: [MaybeUninit<u8>; CONFIG.storage_bytes::<u32>()] = [MaybeUninit::uninit(); _];
static mut CACHE: MaybeUninit<Cache<'static, Card>> = MaybeUninit::uninit();
const _: () = assert!(size_of::<Lease<'_, u32>>() <= size_of::<[usize; 4]>());

fn cache() -> &'static Cache<'static, Card> {
    // SAFETY: `cache_start` has written it.
    unsafe { &*(&raw const CACHE).cast() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cache_start() -> bool {
    // SAFETY: nothing else uses either static yet.
    let (metadata, place) =
        unsafe { (&raw mut METADATA).as_mut().zip((&raw mut CACHE).as_mut()).unwrap_unchecked() };
    Cache::new(Card, CONFIG, Environment::BARE, Storage::new(metadata))
        .map(|it| place.write(it))
        .is_ok()
}

#[unsafe(no_mangle)]
extern "C" fn cache_pin(
    address: usize,
    length: usize,
    access: u32,
    lease: &mut MaybeUninit<Lease<'static, u32>>,
    key: &mut MaybeUninit<u32>,
) -> bool {
    let pinned = cache().pin(Reader::SHARED, address, length, Access::from_bits_truncate(access));
    pinned.map(|it| key.write(lease.write(it).key())).is_ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cache_unpin(lease: *mut Lease<'static, u32>) {
    // SAFETY: `cache_pin` wrote it, and it is not used again.
    unsafe { lease.drop_in_place() }
}

#[unsafe(no_mangle)]
extern "C" fn cache_invalidate(address: usize, length: usize) {
    Span::new(address, length).inspect(|&span| cache().invalidate(span));
}

#[unsafe(no_mangle)]
extern "C" fn cache_reclaim(address: usize, length: usize) -> bool {
    Span::new(address, length).is_none_or(|span| cache().reclaim(span))
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    kernel_panic()
}
