//! A callback that panics leaves nothing locked, and nothing to be released twice.

use std::alloc::Layout;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::OnceLock;

use pindown_core::cache::{Cache, Config, Environment, Reader};
use pindown_core::heap::{Heap, Strategy};
use pindown_core::journal::{Entry, Journal};
use pindown_core::{Access, DeviceError, OutOfMemory, PageSize, Registrar, Source, Span, sim};
use pindown_models::heap::Counted;
use pindown_models::rig;

const PAGE: usize = 4096;
const CONFIG: Config = Config::new(PageSize::KIB_4, 4, 1 << 20);

fn fail() -> ! {
    resume_unwind(Box::new(()))
}

fn panics<T>(work: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

#[test]
fn an_event_that_is_never_fetched_empties_the_cache() {
    static JOURNAL: Journal<[Entry; 4]> = Journal::new();
    let (mut environment, mut bytes) = (Environment::BARE, Vec::new());
    environment.journal = &JOURNAL;
    let device = sim::Device::<4, 4>::new(PAGE, PageSize::KIB_4);
    let cache = rig::cache(device, CONFIG, environment, &mut bytes);
    let key = || cache.pin(Reader::SHARED, PAGE, 1, Access::empty()).unwrap().key();
    let old = key();
    assert!(panics(|| environment.journal.record_with(|| fail())));
    assert_ne!(key(), old);
}

#[test]
fn a_deregistration_at_the_end_of_a_miss_does_not_deadlock() {
    struct Card;
    static CACHE: OnceLock<Cache<'static, Card>> = OnceLock::new();
    impl Registrar for Card {
        type Key = ();

        fn register(&self, pages: Span, _: Access) -> Result<(), DeviceError> {
            if pages.start() != PAGE {
                CACHE.wait().invalidate(Span::new(PAGE, 1).unwrap());
            }
            Ok(())
        }

        unsafe fn deregister(&self, (): (), _: Span) -> Result<(), DeviceError> {
            fail()
        }
    }
    let cache = CACHE.get_or_init(|| rig::lasting_cache(Card, CONFIG));
    drop(cache.pin(Reader::SHARED, PAGE, 1, Access::empty()));
    assert!(panics(|| cache.pin_uncached(9 * PAGE, 1, Access::empty())));
    assert!(cache.statistics().is_ok());
}

#[test]
fn a_segment_is_not_released_twice() {
    struct Once<'s>(&'s Counted);
    // SAFETY: every call goes to a source that keeps the promise.
    unsafe impl Source for Once<'_> {
        fn acquire(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
            self.0.acquire(layout)
        }

        unsafe fn release(&self, piece: NonNull<u8>, layout: Layout) {
            // SAFETY: the caller's promise, which the source checks too.
            unsafe { self.0.release(piece, layout) };
            fail()
        }
    }
    let [source, metadata] = [(); 2].map(|()| Counted::new(usize::MAX));
    let mut heap = Heap::new(Strategy::Tlsf, Once(&source), &metadata, 0);
    heap.grow(PAGE, 1).unwrap();
    assert!(panics(|| heap.trim()) && !panics(|| drop(heap)));
}
