//! The libc hooks alone. `tests/run glibcs` runs this on each C library, and `tests/run cross` on aarch64.

use std::ffi::CStr;
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::thread;

use pindown::{Access, Context, Device, Error, Monitor};
use pindown_tests::{
    Buffer, Library, Numbering, Way, in_child, is_cached, is_monitored, isolated, key, page, under,
    until,
};

fn open(monitor: Monitor) -> Result<Context, Error> {
    Context::with_device(Device::custom(Numbering::new()), &under(monitor))
}

#[test]
fn installing_is_safe_while_threads_allocate_and_sleep() {
    isolated(|| {
        let is_over = AtomicBool::new(false);
        let allocate = || {
            while !is_over.load(Relaxed) {
                let mut block = std::hint::black_box(Vec::<u8>::with_capacity(64 << 20));
                block.reserve(96 << 20);
                // This sleeps in libc's `syscall`.
                thread::park_timeout(std::time::Duration::from_micros(1));
            }
        };
        let context = thread::scope(|scope| {
            let _threads = [(); 3].map(|()| scope.spawn(allocate));
            thread::sleep(std::time::Duration::from_millis(20));
            (open(Monitor::Hooks), is_over.store(true, Relaxed)).0
        });
        let (context, buffer) = (context.unwrap(), Buffer::new(1));
        assert!(is_monitored(&context, &buffer));
    });
}

#[test]
fn errors_pass_through_and_unknown_advice_counts_as_a_release() {
    isolated(|| {
        let (context, buffer) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
        let stays_cached = |advice| {
            drop(buffer.pin(&context).unwrap());
            // SAFETY: the page is ours.
            unsafe { libc::madvise(buffer.at(0).cast(), page(), advice) };
            context.lookup(buffer.at(0), 1, Access::REMOTE_WRITE).unwrap().is_some()
        };
        assert!(stays_cached(libc::MADV_WILLNEED) && !stays_cached(9999));
        // SAFETY: an address inside a page is refused.
        assert_eq!(unsafe { libc::munmap(buffer.at(0).wrapping_add(1).cast(), 1) }, -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EINVAL));
        assert!(is_monitored(&context, &buffer), "the failure has lost its origin");
        // SAFETY: there is no such call.
        assert_eq!(unsafe { libc::syscall(9999) }, -1);
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::ENOSYS));
    });
}

#[test]
fn each_of_libcs_ways_to_release_is_seen() {
    isolated(|| {
        let context = open(Monitor::Hooks).unwrap();
        let is_seen = |address: usize, release: &dyn Fn()| {
            assert!(is_cached(&context, address));
            release();
            context.lookup(address as _, 1, Access::REMOTE_WRITE).unwrap().is_none()
        };
        // SAFETY: all the pages are this test's own, and none is used afterwards.
        unsafe {
            for way in [Way::Libc, Way::Syscall, Way::Inline] {
                let address = way.map(1);
                assert!(is_seen(address, &|| way.discard(address)));
                assert!(is_seen(address, &|| _ = way.map_at(address, 1)));
                assert!(is_seen(address, &|| way.unmap(address, 1)));
            }
            let address = Way::Libc.map(2) + page();
            assert!(
                is_seen(address, &|| _ = libc::mremap((address - page()) as _, 2 * page(), 1, 0))
            );
            let (address, id) = (Way::Libc.map(1), libc::shmget(libc::IPC_PRIVATE, page(), 0o600));
            assert!(is_seen(address, &|| _ = libc::shmat(id, address as _, libc::SHM_REMAP)));
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            let block = std::hint::black_box(libc::malloc(100 << 20));
            assert!(is_seen(block.addr(), &|| libc::free(block)));
            let heap = libc::sbrk(3 * page() as isize).addr() + page();
            assert!(is_seen(heap, &|| _ = libc::sbrk(-3 * page() as isize)));
        }
    });
}

#[test]
fn memory_that_no_hook_saw_being_mapped_is_not_cached() {
    isolated(|| {
        let (older, context) = (Way::Unseen.map(1), open(Monitor::Hooks).unwrap());
        let [newer, reused] = [Way::Unseen.map(1), Way::Libc.map(1)];
        // SAFETY: the page is ours.
        unsafe { (Way::Libc.unmap(reused, 1), Way::Unseen.map_at(reused, 1)) };
        assert_eq!([older, newer, reused].map(|it| is_cached(&context, it)), [true, false, false]);
        assert_eq!(context.statistics().unwrap().cache.misses.unwatchable, 4);
    });
}

#[test]
fn a_plugins_data_goes_with_it_whether_it_came_before_the_hooks_or_after() {
    isolated(|| {
        let (mut plugin, context) = (Library::plugin(), open(Monitor::Hooks).unwrap());
        for _ in 0..2 {
            // SAFETY: it is an array, and nothing of the plugin is used once it is closed.
            unsafe {
                let data = plugin.get::<usize>(c"PLUGIN_DATA") + (1 << 17);
                assert!(is_cached(&context, data));
                plugin.close();
                assert!(context.lookup(data as _, 1, Access::REMOTE_WRITE).unwrap().is_none());
            }
            plugin = Library::plugin();
        }
    });
}

#[test]
fn detaching_a_segment_leaves_its_neighbour_cached() {
    isolated(|| {
        let mut settings = under(Monitor::Hooks);
        settings.cache_shared_mappings = true;
        let (context, low) = (pindown_tests::numbering(&settings), Way::Libc.map(4));
        let attach = |address: usize| {
            // SAFETY: the addresses are ours.
            unsafe {
                let id = libc::shmget(libc::IPC_PRIVATE, 2 * page(), 0o600);
                assert_eq!(libc::shmat(id, address as _, libc::SHM_REMAP).addr(), address);
                libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            }
            key(&context, address + page())
        };
        let keys = [low, low + 2 * page()].map(attach);
        // SAFETY: the segment is not used again.
        assert_eq!(unsafe { libc::shmdt(low as _) }, 0);
        assert!(context.lookup((low + page()) as _, 1, Access::REMOTE_WRITE).unwrap().is_none());
        assert_eq!(key(&context, low + 3 * page()), keys[1]);
    });
}

#[test]
fn a_thread_that_is_stopped_inside_a_hook_leaves_no_stale_key_and_all_memory_cached() {
    isolated(|| {
        let (context, [kept, replaced]) =
            (open(Monitor::Hooks).unwrap(), [(); 2].map(|()| Buffer::new(1)));
        // SAFETY: no other thread moves the break.
        let heap = unsafe { libc::sbrk(2 * page() as isize) }.addr() + page();
        // The second is more than the record can take in afterwards.
        for calls in [100, 5000] {
            let old = key(&context, replaced.at(0).addr());
            let fallbacks = context.statistics().unwrap().fallbacks;
            let record = pindown_hal::Tracker::current().unwrap().record();
            thread::scope(|scope| _ = scope.spawn(|| (0..calls).for_each(|_| replaced.replace())));
            drop(record);
            assert_ne!(key(&context, replaced.at(0).addr()), old);
            assert!([&kept, &replaced].iter().all(|it| is_cached(&context, it.at(0).addr())));
            assert_eq!(context.statistics().unwrap().fallbacks, fallbacks);
        }
        assert!(is_cached(&context, heap));
    });
}

#[test]
fn a_signal_handler_may_map_and_unmap_in_the_middle_of_a_hook() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    static VICTIM: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn replace_victim(_: i32) {
        // SAFETY: the page is the test's, which only pins it.
        unsafe { Way::Libc.map_at(VICTIM.load(Relaxed), 1) };
        HANDLED.fetch_add(1, Relaxed);
    }
    isolated(|| {
        let (context, other) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
        VICTIM.store(Way::Libc.map(1), Relaxed);
        // SAFETY: the handler makes one system call, and the thread outlives the signals.
        let us = unsafe {
            libc::signal(libc::SIGUSR1, replace_victim as *const () as usize);
            libc::pthread_self()
        };
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                for sent in 0..3000 {
                    // SAFETY: as above.
                    unsafe { libc::pthread_kill(us, libc::SIGUSR1) };
                    pindown_tests::until(|| HANDLED.load(Relaxed) > sent);
                }
                is_over.store(true, Relaxed);
            });
            let mut interrupted = 0;
            while !is_over.load(Relaxed) {
                let (old, handled) = (key(&context, VICTIM.load(Relaxed)), HANDLED.load(Relaxed));
                other.replace();
                if HANDLED.load(Relaxed) != handled {
                    assert_ne!(key(&context, VICTIM.load(Relaxed)), old);
                    interrupted += 1;
                }
            }
            assert!(interrupted > 0, "no signal arrived during a hooked call");
            assert!(is_cached(&context, VICTIM.load(Relaxed)));
        });
    });
}

#[test]
fn a_forked_child_gets_hooks_of_its_own_and_clone_still_works() {
    isolated(|| {
        // qemu-user 7.2 aborts if a child starts a thread where its parent had one.
        let mut settings = under(Monitor::Hooks);
        settings.set("collector", "off").unwrap();
        let (_context, buffer) = (pindown_tests::numbering(&settings), Buffer::new(1));
        let is_watched = || is_monitored(&pindown_tests::numbering(&settings), &buffer);
        assert!(in_child(|| assert!(is_watched())));
        // SAFETY: the child only exits.
        unsafe {
            let (child, mut status) =
                (libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0), 0);
            if child == 0 {
                libc::_exit(7);
            }
            libc::waitpid(child as i32, &mut status, 0);
            assert_eq!(libc::WEXITSTATUS(status), 7);
        }
    });
}

#[cfg(target_arch = "x86_64")]
fn overwrite(function: *const (), code: &[u8]) {
    use std::os::unix::fs::FileExt;
    let memory = std::fs::OpenOptions::new().write(true).open("/proc/self/mem").unwrap();
    memory.write_all_at(code, function as u64).unwrap();
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_patch_that_goes_round_mprotect_is_noticed_before_the_next_hit() {
    isolated(|| {
        let (context, buffer) = (open(Monitor::Hooks).unwrap(), Buffer::new(1));
        let keys = [(); 3].map(|()| buffer.pin(&context).unwrap().keys());
        // mov eax, 11; syscall; ret. That can be hooked in its turn.
        overwrite(libc::munmap as _, &[0xB8, 11, 0, 0, 0, 0x0F, 0x05, 0xC3, 0xCC]);
        assert_ne!(buffer.pin(&context).unwrap().keys(), keys[2]);
        let keys = [(); 3].map(|()| buffer.pin(&context).unwrap().keys());
        assert_eq!((context.statistics().unwrap().monitor, keys[0]), (Monitor::Hooks, keys[2]));

        // push 11; pop rax; syscall; ret. That cannot.
        overwrite(libc::munmap as _, &[0x6A, 11, 0x58, 0x0F, 0x05, 0xC3, 0xCC]);
        pindown_tests::forbid(libc::SYS_userfaultfd, libc::EPERM);
        assert_ne!(buffer.pin(&context).unwrap().keys(), keys[2]);
        let statistics = context.statistics().unwrap();
        assert_eq!((statistics.monitor, statistics.cache.regions), (Monitor::None, 0));
        assert!(
            !statistics.leave_pinned
                && statistics.fallbacks.iter().any(|it| it.contains("overwritten"))
        );
        assert!(open(Monitor::Hooks).unwrap_err().to_string().contains("overwritten"));
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_patch_of_another_function_is_noticed_by_the_next_miss() {
    isolated(|| {
        let (context, address) = (open(Monitor::Hooks).unwrap(), Way::Libc.map(4));
        key(&context, address);
        // mov eax, 28; syscall; ret.
        overwrite(libc::madvise as _, &[0xB8, 28, 0, 0, 0, 0x0F, 0x05, 0xC3, 0xCC]);
        let other = address + 2 * page();
        let old = [(); 2].map(|()| key(&context, other));
        // SAFETY: the page is ours.
        unsafe { Way::Libc.discard(other) };
        assert!(!old.contains(&key(&context, other)));
    });
}

/// Open MPI and UCX overwrite the start of a function, whoever is inside. That may be a thread of ours.
#[test]
fn a_thread_in_a_hooked_call_survives_another_librarys_patch_of_it() {
    const LEN: usize = 256 << 20;
    // Nothing but traps, as many as those libraries write.
    const TRAPS: &[u8] = if cfg!(target_arch = "x86_64") { &[0xCC; 13] } else { &[0; 24] };
    isolated(|| {
        let (_context, address) = (open(Monitor::Hooks).unwrap(), Way::Libc.map(LEN / page()));
        let (code, is_restored) = (libc::madvise as *mut u8, AtomicBool::new(false));
        let first_page = code.map_addr(|it| it & !(page() - 1)).cast();
        // SAFETY: the memory is ours. No call of that function starts while it is overwritten.
        unsafe {
            let original = std::slice::from_raw_parts(code, TRAPS.len()).to_vec();
            (address as *mut u8).write_bytes(1, LEN);
            let rights = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
            assert_eq!(libc::mprotect(first_page, 2 * page(), rights), 0);
            let has_returned = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| {
                    let result = libc::madvise(address as _, LEN, libc::MADV_DONTNEED);
                    has_returned.store(true, SeqCst);
                    until(|| is_restored.load(SeqCst));
                    assert_eq!(result, 0);
                });
                let mut is_resident = 1;
                until(|| libc::mincore(address as _, 1, &mut is_resident) == 0 && is_resident == 0);
                code.copy_from(TRAPS.as_ptr(), TRAPS.len());
                until(|| has_returned.load(SeqCst));
                code.copy_from(original.as_ptr(), original.len());
                is_restored.store(true, SeqCst);
            });
        }
    });
}

/// Has another copy of pindown open a context with `settings`, and unloads it, which its hooks
/// have to prevent. Returns its `plugin_key`.
fn another_copy(settings: &CStr) -> extern "C" fn(usize) -> u32 {
    let (plugin, their_key) = Library::plugin_with(settings);
    // SAFETY: its hooks keep it loaded.
    unsafe { plugin.close() };
    their_key
}

fn both_copies_hit_and_hear(context: &Context, their_key: extern "C" fn(usize) -> u32) {
    let buffer = Buffer::new(1);
    let keys = || [key(context, buffer.at(0).addr()), their_key(buffer.at(0).addr())];
    let old = keys();
    assert_eq!(keys(), old);
    buffer.replace();
    assert_eq!(keys(), old.map(|key| key + 1));
}

#[test]
fn another_copy_first() {
    isolated(|| {
        let their_key = another_copy(c"monitor=hooks");
        both_copies_hit_and_hear(&open(Monitor::Hooks).unwrap(), their_key);
    });
}

#[test]
fn another_copy_second() {
    isolated(|| {
        both_copies_hit_and_hear(&open(Monitor::Hooks).unwrap(), another_copy(c"monitor=hooks"))
    });
}

#[test]
fn another_copy_at_the_same_moment() {
    isolated(|| {
        let race = || {
            let theirs = thread::spawn(|| another_copy(c"monitor=hooks"));
            both_copies_hit_and_hear(&open(Monitor::Hooks).unwrap(), theirs.join().unwrap());
        };
        // Loaded beforehand, so that the two start level.
        Library::plugin();
        assert!((0..10).all(|_| in_child(race)));
    });
}
