//! Which monitor each setting gets, and what the default does with memory of each origin.
//!
//! The tests in `checked` need a kernel whose userfaultfd is exact by itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use pindown::{
    Access, Context, Device, Monitor, Notice, Settings, Span, Switch, Unwatched, Watcher,
};
use pindown_tests::{
    Buffer, Library, Numbering, Way, confine, in_child, is_cached, is_hit_unchecked, is_monitored,
    isolated, isolated_with, key, needs, numbering, page, system_calls_of, under,
};

fn parsed(text: &str) -> Settings {
    let mut settings = Settings::default();
    settings.apply(text).unwrap();
    settings
}

/// Opens a context in a fresh child, and checks its monitor and whether libc's code has changed.
fn assert_gets(settings: &Settings, monitor: Monitor, patches: bool) {
    // SAFETY: libc's code is readable.
    let code = || unsafe { (libc::munmap as *const [u8; 16]).read_volatile() };
    let check = || {
        let (before, context) = (code(), numbering(settings));
        assert_eq!((context.statistics().unwrap().monitor, code() != before), (monitor, patches));
        if monitor != Monitor::Manual {
            let buffer = Buffer::new(1);
            assert_eq!(is_monitored(&context, &buffer), monitor != Monitor::None);
            let is_fast = matches!(monitor, Monitor::Layered | Monitor::Hooks);
            assert_eq!(is_hit_unchecked(&context, buffer.at(0).addr()), is_fast);
        }
    };
    assert!(in_child(check), "{} with {:?}", settings.monitor, settings.use_mem_hooks);
}

#[test]
fn with_no_settings_every_kind_of_memory_hits_with_no_system_call() {
    needs!(SeccompListener);
    isolated(|| {
        static mut STATIC: [u8; 1 << 18] = [0; _];
        let (older, on_stack) = (Buffer::new(1), [1_u8; 100]);
        let context = numbering(&Settings::default());
        let [small, large] =
            [100, 100 << 20].map(|len| std::hint::black_box(Vec::<u8>::with_capacity(len)));
        for address in [
            older.at(0).addr(),
            Way::Libc.map(1),
            Way::Syscall.map(1),
            Way::Inline.map(1),
            std::ptr::from_ref(pindown_tests::shared_counter()).addr(),
            small.as_ptr().addr(),
            large.as_ptr().addr(),
            on_stack.as_ptr().addr(),
            (&raw const STATIC).addr() + (1 << 17),
        ] {
            let first = key(&context, address);
            assert_eq!(system_calls_of(|| assert_eq!(key(&context, address), first)), []);
        }
        assert_eq!(context.statistics().unwrap().monitor, Monitor::Hooks);
    });
}

#[test]
fn in_a_container_the_default_takes_hooks_alone() {
    isolated(|| {
        confine();
        assert_gets(&Settings::default(), Monitor::Hooks, true);
        assert_gets(&parsed("monitor=fastest"), Monitor::Hooks, true);
        assert_gets(&parsed("use_mem_hooks=auto"), Monitor::Hooks, true);
        assert_gets(&parsed("use_mem_hooks=off"), Monitor::None, false);
        assert!(in_child(|| {
            let fallbacks = numbering(&Settings::default()).statistics().unwrap().fallbacks;
            // An old kernel has one about forks, in a container or not.
            assert!(fallbacks.iter().all(|it| it.contains("fork")), "{fallbacks:?}");
        }));
        assert!(
            Context::with_device(Device::custom(Numbering::new()), &parsed("monitor=layered"))
                .is_err()
        );
        pindown_tests::forbid(libc::SYS_membarrier, libc::EPERM);
        assert_gets(&Settings::default(), Monitor::None, false);
    });
}

#[test]
fn two_copies_of_pindown_cache_the_same_page_and_neither_goes_stale() {
    isolated(|| {
        let (context, address) = (numbering(&Settings::default()), Way::Libc.map(1));
        let (_, their_key) = Library::plugin_with(c"");
        let keys = || [key(&context, address), their_key(address)];
        let old = keys();
        assert_eq!((keys(), context.statistics().unwrap().monitor), (old, Monitor::Hooks));
        // SAFETY: the page is ours.
        unsafe { Way::Inline.discard(address) };
        assert!(keys().iter().zip(old).all(|(&new, old)| new != old));
    });
}

/// Vouches for one range, and reports its release only when it is asked to catch up.
struct Arena {
    range: Span,
    context: OnceLock<Context>,
    released: Mutex<Option<Span>>,
    was_asked: AtomicBool,
}

impl Watcher for Arena {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        self.was_asked.store(true, Relaxed);
        if self.range.covers(pages) { Ok(Notice::Lagging) } else { Err(Unwatched::NoMonitor) }
    }

    fn catch_up(&self) -> bool {
        if let Some((span, context)) = self.released.lock().unwrap().take().zip(self.context.get())
        {
            context.invalidate(span.start() as _, span.len());
        }
        true
    }
}

#[test]
fn the_programs_own_watcher_comes_first_and_the_monitor_takes_the_rest() {
    isolated(|| {
        for (monitor, at_work) in
            [(Monitor::None, Monitor::Manual), (Monitor::Auto, Monitor::Hooks)]
        {
            // No monitor of pindown's would cache this.
            let (own, other, mut settings) = (Buffer::new(1), Buffer::new(1), under(monitor));
            own.protect(libc::PROT_NONE);
            let range = own.span(0, 1);
            let arena = Arc::new(Arena {
                range,
                context: OnceLock::new(),
                released: Mutex::default(),
                was_asked: false.into(),
            });
            settings.leave_pinned = Switch::On;
            settings.add_watcher(arena.clone());
            let context = arena.context.get_or_init(|| numbering(&settings));
            assert_eq!(is_monitored(context, &other), monitor == Monitor::Auto);
            assert!(arena.was_asked.load(Relaxed) && is_cached(context, range.start()));
            *arena.released.lock().unwrap() = Some(range);
            assert!(context.lookup(own.at(0), 1, Access::REMOTE_WRITE).unwrap().is_none());
            assert_eq!(context.statistics().unwrap().monitor, at_work);
        }
    });
}

#[test]
#[ignore = "needs GCC's libasan.so.8"]
fn an_allocator_that_goes_round_libc_never_gets_an_old_key() {
    needs!(Userfaultfd);
    // With no quarantine, a freed block's address is reused at once.
    let variables =
        [("LD_PRELOAD", "libasan.so.8"), ("ASAN_OPTIONS", "detect_leaks=0:quarantine_size_mb=0")];
    isolated_with(&variables, || {
        let mut older = Some(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
        for (monitor, caches) in [(Monitor::Hooks, false), (Monitor::Auto, true)] {
            let (context, mut newest) = (numbering(&under(monitor)), None);
            let fallbacks = context.statistics().unwrap().fallbacks;
            assert!(!caches || fallbacks[0].contains("libasan"), "{fallbacks:?}");
            for _ in 0..50 {
                let block = older
                    .take()
                    .unwrap_or_else(|| std::hint::black_box(Vec::with_capacity(8 << 20)));
                let address = block.as_ptr().addr();
                assert!(Some(key(&context, address)) > newest);
                assert_eq!(is_cached(&context, address), caches);
                newest = Some(key(&context, address));
            }
        }
    });
}

mod checked {
    use super::*;

    #[test]
    fn the_settings_of_1_0_keep_their_meaning() {
        needs!(Userfaultfd);
        isolated(|| {
            for (text, monitor, patches) in [
                ("", Monitor::Hooks, true),
                ("use_mem_hooks=off,use_mem_hooks=default", Monitor::Hooks, true),
                ("monitor=fastest", Monitor::Hooks, true),
                ("use_mem_hooks=off", Monitor::Userfaultfd, false),
                ("mpool_base_use_mem_hooks=0", Monitor::Userfaultfd, false),
                ("monitor=userfaultfd", Monitor::Userfaultfd, false),
                ("monitor=manual", Monitor::Manual, false),
                ("monitor=none", Monitor::None, false),
                ("monitor=layered", Monitor::Layered, true),
                ("monitor=both", Monitor::Both, true),
                ("use_mem_hooks=on", Monitor::Both, true),
                ("use_mem_hooks=auto", Monitor::Both, true),
                ("monitor=userfaultfd,use_mem_hooks=auto", Monitor::Both, true),
                ("monitor=manual,use_mem_hooks=auto", Monitor::Hooks, true),
                ("monitor=hooks,use_mem_hooks=off", Monitor::Hooks, true),
            ] {
                let mut copy = Settings::default();
                parsed(text).describe().iter().for_each(|it| copy.set(it.name, &it.value).unwrap());
                [parsed(text), copy].iter().for_each(|it| assert_gets(it, monitor, patches));
            }
            let mut settings = Settings::default();
            settings.use_mem_hooks = Switch::Off;
            assert_gets(&settings, Monitor::Userfaultfd, false);
            pindown_tests::forbid(libc::SYS_membarrier, libc::EPERM);
            assert_gets(&Settings::default(), Monitor::Userfaultfd, false);
        });
    }

    #[test]
    fn memory_of_unknown_origin_is_checked_and_leaves_the_rest_unchecked() {
        needs!(Userfaultfd);
        isolated(|| {
            let context = numbering(&under(Monitor::Layered));
            let [known, unknown] = [Way::Libc.map(1), Way::Unseen.map(1)];
            assert!(is_cached(&context, unknown) && !is_hit_unchecked(&context, unknown));
            let old = key(&context, unknown);
            // SAFETY: the page is ours.
            unsafe { (Way::Unseen.unmap(unknown, 1), Way::Unseen.map_at(unknown, 1)) };
            assert!(key(&context, unknown) != old && is_hit_unchecked(&context, known));
        });
    }

    #[test]
    fn with_code_that_cannot_be_hooked_everything_is_cached_and_checked() {
        needs!(Userfaultfd);
        isolated(|| {
            let releases: [fn(usize); 2] = [
                // SAFETY: the page is the test's.
                |address| unsafe { Way::Raw.discard(address) },
                // SAFETY: as above.
                |address| unsafe { (Way::Raw.unmap(address, 1), Way::Raw.map_at(address, 1)).0 },
            ];
            // The first release comes before anyone has looked at that code.
            let context = numbering(&Settings::default());
            for release in releases.into_iter().cycle().take(3) {
                let address = Way::Libc.map(1);
                let old = key(&context, address);
                release(address);
                assert_ne!(key(&context, address), old);
                assert!(is_cached(&context, address) && !is_hit_unchecked(&context, address));
            }
            let statistics = context.statistics().unwrap();
            assert!(
                statistics.monitor == Monitor::Both && statistics.fallbacks[0].contains("raw-code")
            );

            let (address, flags) =
                (Way::Libc.map(1), libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
            let arguments = [address, page(), 3, flags as usize, usize::MAX, 0];
            // SAFETY: the page is ours.
            unsafe { pindown_hal::RawCode::load().unwrap().call(libc::SYS_mmap, arguments) };
            assert!(
                !is_cached(&context, address),
                "shared memory is taken for what it has replaced"
            );
        });
    }
}

mod linux_5_10 {
    use super::*;

    #[test]
    #[ignore = "needs Linux 5.10: tests/run kernels"]
    fn mprotect_ends_a_region_and_code_that_cannot_be_hooked_ends_caching() {
        isolated(|| {
            assert_gets(&parsed("monitor=userfaultfd"), Monitor::None, false);
            let (context, buffer) = (numbering(&Settings::default()), Buffer::new(1));
            assert!(is_monitored(&context, &buffer));
            let old = key(&context, buffer.at(0).addr());
            buffer.protect(libc::PROT_READ);
            assert_ne!(key(&context, buffer.at(0).addr()), old);
            assert!(
                !is_cached(&context, Way::Raw.map(1)) && !is_cached(&context, Way::Libc.map(1))
            );
            assert!(
                context
                    .statistics()
                    .unwrap()
                    .fallbacks
                    .iter()
                    .any(|it| it.contains("pending unmap"))
            );
        });
    }

    #[test]
    #[ignore = "needs Linux 5.10: tests/run kernels"]
    fn a_block_of_private_pages_gets_a_new_key_after_mprotect() {
        isolated(|| {
            let context = numbering(&Settings::default());
            let pool = context.pool(&"access=remote_write".parse().unwrap()).unwrap();
            let block = pool.allocate_aligned(page(), page()).unwrap().as_ptr();
            let keys =
                || [key(&context, block.addr()), context.find(block).unwrap().keys[0].lkey as u32];
            let old = keys();
            // SAFETY: the page is the block.
            assert_eq!(unsafe { libc::mprotect(block.cast(), page(), libc::PROT_READ) }, 0);
            assert!(keys().iter().all(|key| !old.contains(key)));
        });
    }

    #[test]
    #[cfg(feature = "verbs")]
    #[ignore = "needs Linux 5.10: tests/run kernels"]
    fn a_pools_key_still_reaches_its_pages_after_mprotect() {
        use pindown_hal::{Endpoint, Loopback};
        isolated(|| {
            let context = Context::open(&parsed("backend=verbs")).unwrap();
            let block = context.pool(&Default::default()).unwrap().block(2 * page()).unwrap();
            let first = block.address().map_addr(|address| address.next_multiple_of(page()));
            // SAFETY: the page is inside the block, and writable when it is written.
            unsafe {
                for rights in [libc::PROT_READ, libc::PROT_READ | libc::PROT_WRITE] {
                    assert_eq!(libc::mprotect(first.cast(), page(), rights), 0);
                }
                first.write_volatile(7);
                let lease = context.pin(first, 1, Access::empty()).unwrap();
                let (target, mut loopback) =
                    (Buffer::new(1), Loopback::new(context.device()).unwrap());
                let received = target.pin(&context).unwrap();
                let ends = [&lease, &received]
                    .map(|it| Endpoint { address: it.address(), keys: it.keys() });
                loopback.copy(ends[0], ends[1], 1).unwrap();
                assert_eq!(target.at(0).read_volatile(), 7);
            }
        });
    }
}
