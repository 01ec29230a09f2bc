//! Static arrays and mapped files.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use libc::{MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};
use pindown::{Access, Context, Monitor};
use pindown_hal::Mappings;
use pindown_tests::{
    Library, Way, forbid, forbid_mapping_queries, in_child, isolated, needs, numbering, page,
    system_calls_of, under, under_monitors,
};

const PAGES: usize = 4;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;
const MEMORY: &str = "/dev/shm";
const DISK: &str = "/var/tmp";

/// A file with a name, which is removed when this is dropped.
struct Named(PathBuf);

impl Named {
    fn new(directory: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (process, count) = (std::process::id(), COUNT.fetch_add(1, Relaxed));
        let named = Self(format!("{directory}/pindown test\n{process}-{count}").into());
        fs::write(&named.0, vec![1; 2 * PAGES * page()]).unwrap();
        named
    }

    fn open(&self, rights: i32) -> File {
        File::options().read(true).write(rights & PROT_WRITE != 0).open(&self.0).unwrap()
    }

    /// Maps its first half, and keeps no descriptor.
    fn map(&self, rights: i32, sharing: i32) -> usize {
        map(Way::Libc, 0, &self.open(rights), (rights, sharing), 0)
    }

    fn truncate_elsewhere(&self) {
        let file = self.open(WRITABLE);
        elsewhere(|| [0, 2 * PAGES * page()].iter().all(|&len| file.set_len(len as u64).is_ok()));
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Maps `file` from page `first` on: over what is at `address`, unless that is 0.
fn map(
    way: Way,
    address: usize,
    file: &File,
    (rights, sharing): (i32, i32),
    first: usize,
) -> usize {
    let flags = sharing | if address == 0 { 0 } else { libc::MAP_FIXED };
    let (len, number, offset) = (PAGES * page(), file.as_raw_fd(), first * page());
    // SAFETY: whatever is at the address is the test's own.
    unsafe {
        match way {
            Way::Libc => libc::mmap(address as _, len, rights, flags, number, offset as _).addr(),
            _ => pindown_hal::raw(
                libc::SYS_mmap,
                [address, len, rights as _, flags as _, number as _, offset],
            )
            .unwrap(),
        }
    }
}

/// Makes a change in another process, without the fork handlers that could end a region.
fn elsewhere(change: impl FnOnce() -> bool) {
    let mut status = -1;
    // SAFETY: the child makes only system calls.
    unsafe {
        match libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) {
            0 => libc::_exit((!change()).into()),
            child => libc::waitpid(child as _, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}

fn punch(file: &File) -> bool {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the file is the test's own.
    unsafe { libc::fallocate(file.as_raw_fd(), mode, 0, page() as _) == 0 }
}

fn key_of(context: &Context, address: usize, len: usize) -> u64 {
    context.pin(address as _, len, Access::REMOTE_READ).unwrap().keys().rkey
}

fn key(context: &Context, address: usize) -> u64 {
    key_of(context, address, PAGES * page())
}

/// The key of `address`, which has to stay the same over several pins.
#[track_caller]
fn cached_key(context: &Context, address: usize) -> u64 {
    let keys = [(); 4].map(|()| key(context, address));
    assert_eq!(keys, [keys[0]; 4], "it is not cached");
    keys[0]
}

fn is_cached(context: &Context, address: usize) -> bool {
    key(context, address) == key(context, address)
}

/// Whether userfaultfd takes any file, as it does wherever mappings can be queried.
fn is_recent() -> bool {
    Mappings::open().unwrap().has_query()
}

/// The kinds of mapping that `monitor` has to cache on this kernel. Older ones have no disk here.
fn cached_kinds(monitor: Monitor) -> Vec<(&'static str, i32, i32)> {
    let mut kinds = vec![(MEMORY, WRITABLE, MAP_SHARED), (MEMORY, PROT_READ, MAP_SHARED)];
    if is_recent() || monitor == Monitor::Hooks {
        kinds.extend([(MEMORY, WRITABLE, MAP_PRIVATE), (DISK, PROT_READ, MAP_PRIVATE)]);
    }
    let is_overlay =
        Command::new("stat").args(["-fc%T", DISK]).output().unwrap().stdout.starts_with(b"overlay");
    kinds.extend((!is_overlay).then_some((DISK, PROT_READ, MAP_SHARED)));
    kinds
}

fn truncation_and_holes_by_another_process_give_a_new_key(monitor: Monitor) {
    let context = numbering(&under(monitor));
    for kind @ (directory, rights, sharing) in cached_kinds(monitor) {
        let (file, bystander) = (Named::new(directory), Named::new(directory));
        let [address, other] = [&file, &bystander].map(|it| it.map(rights, sharing));
        let (first, untouched) = (cached_key(&context, address), cached_key(&context, other));
        file.truncate_elsewhere();
        let (second, handle) = (cached_key(&context, address), file.open(WRITABLE));
        elsewhere(|| punch(&handle));
        let third = cached_key(&context, address);
        assert!(
            first != second && second != third && key(&context, other) == untouched,
            "{kind:?}"
        );

        // Once it has no name, it is still watched.
        drop(file);
        let fourth = cached_key(&context, address);
        assert!(fourth == third || directory == DISK);
        elsewhere(|| punch(&handle));
        assert_ne!(cached_key(&context, address), fourth);
    }
    assert_eq!(context.statistics().unwrap().cache.misses.shared_mapping, 0);
}

fn another_file_or_another_part_at_the_same_address_gives_a_new_key(monitor: Monitor) {
    for way in [Way::Libc, if monitor == Monitor::Hooks { Way::Libc } else { Way::Unseen }] {
        for (directory, rights, sharing) in cached_kinds(monitor) {
            assert!(in_child(|| {
                let (context, files) =
                    (numbering(&under(monitor)), [(); 2].map(|()| Named::new(directory)));
                let address = files[0].map(rights, sharing);
                let mut old = cached_key(&context, address);
                for (file, first) in [(&files[0], PAGES), (&files[1], PAGES)] {
                    map(way, address, &file.open(rights), (rights, sharing), first);
                    assert_ne!(std::mem::replace(&mut old, key(&context, address)), old);
                }
            }));
        }
    }
}

fn a_persistent_region_outlasts_changes_to_its_file_but_not_an_unmap(monitor: Monitor) {
    let context = numbering(&under(monitor));
    let way = if monitor == Monitor::Hooks || !is_recent() { Way::Libc } else { Way::Unseen };
    for (directory, sharing) in [(MEMORY, MAP_SHARED), (DISK, MAP_SHARED), (DISK, MAP_PRIVATE)] {
        let files = [(); 2].map(|()| Named::new(directory));
        let address = files[0].map(PROT_READ, sharing);
        let pin = || context.pin_persistent(address as _, PAGES * page(), Access::REMOTE_READ);
        let old = pin().unwrap().keys().rkey;
        std::io::Write::write_all(&mut files[0].open(WRITABLE), b"x").unwrap();
        // SAFETY: it only splits the mapping.
        unsafe { libc::madvise(address as _, page(), libc::MADV_SEQUENTIAL) };
        assert_eq!([cached_key(&context, address), pin().unwrap().keys().rkey], [old; 2]);
        map(way, address, &files[1].open(PROT_READ), (PROT_READ, sharing), 0);
        assert!(pin().unwrap().keys().rkey != old && key(&context, address) != old);
    }
}

fn vouched_weights_are_cached_until_they_are_unmapped(monitor: Monitor) {
    let mut settings = under(monitor);
    settings.cache_shared_mappings = true;
    let (context, mut address, mut old) = (numbering(&settings), Way::Libc.map(PAGES), u64::MAX);
    // A disk gives each new file the number of the last.
    for _ in 0..3 {
        // SAFETY: the pages are the test's own.
        unsafe { Way::Libc.map_at(address, PAGES) };
        let file = Named::new(DISK);
        address = map(Way::Libc, address, &file.open(PROT_READ), (PROT_READ, MAP_SHARED), 0);
        assert_ne!(std::mem::replace(&mut old, cached_key(&context, address)), old);
        std::io::Write::write_all(&mut file.open(WRITABLE), b"x").unwrap();
        assert_eq!(key(&context, address), old);
    }

    // SAFETY: a new segment, which replaces the test's own pages and goes when it is detached.
    let attach = |flags| unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, PAGES * page(), 0o600);
        assert_eq!(libc::shmat(id, address as _, flags).addr(), address);
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
    };
    attach(libc::SHM_REMAP);
    let old = cached_key(&context, address);
    // SAFETY: nothing uses it.
    unsafe { libc::shmdt(address as _) };
    attach(0);
    assert_ne!(key(&context, address), old);
}

fn threads_that_reuse_addresses_never_get_an_old_persistent_key(monitor: Monitor) {
    let (context, seen) =
        (numbering(&under(monitor)), std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let race = || {
        for _ in 0..1500 {
            let address = Way::Libc.map(PAGES);
            let keys = context.pin_persistent(address as _, 1, Access::empty()).unwrap().keys();
            assert!(seen.lock().unwrap().insert(keys.rkey));
            // SAFETY: the pages are the test's own.
            unsafe { Way::Libc.unmap(address, PAGES) };
        }
    };
    thread::scope(|scope| [(); 3].map(|()| scope.spawn(race)).len());
}

fn a_static_array_hits_until_its_pages_are_dropped(monitor: Monitor) {
    static mut FILLED: [u8; 1 << 18] = [1; _];
    static mut ZEROED: [u8; 1 << 20] = [0; _];
    let (context, filled) = (numbering(&under(monitor)), (&raw mut FILLED).addr());
    // From one to the other is a file's pages and then anonymous ones.
    let both = || key_of(&context, filled, (&raw mut ZEROED).addr() + (1 << 20) - filled);
    let old = both();
    assert!(both() == old || monitor == Monitor::Userfaultfd && !is_recent());
    // SAFETY: the page lies inside the array, which nothing else uses.
    unsafe { Way::Libc.discard(filled.next_multiple_of(page())) };
    assert_ne!(both(), old);
    if monitor != Monitor::Userfaultfd {
        assert!(pindown_tests::is_hit_unchecked(&context, filled));
    }
}

under_monitors!(layered Layered, userfaultfd Userfaultfd, hooks Hooks: [
    truncation_and_holes_by_another_process_give_a_new_key,
    another_file_or_another_part_at_the_same_address_gives_a_new_key,
    a_persistent_region_outlasts_changes_to_its_file_but_not_an_unmap,
    vouched_weights_are_cached_until_they_are_unmapped,
    threads_that_reuse_addresses_never_get_an_old_persistent_key,
    a_static_array_hits_until_its_pages_are_dropped,
]);

fn default() -> Context {
    numbering(&under(Monitor::Auto))
}

#[test]
fn without_the_query_a_read_only_file_is_still_cached_exactly() {
    needs!(Userfaultfd);
    isolated(|| {
        forbid_mapping_queries();
        pindown_hal::RawCode::load().unwrap();
        let (context, file) = (default(), Named::new(MEMORY));
        let address = file.map(PROT_READ, MAP_SHARED);
        let old = cached_key(&context, address);
        map(Way::Unseen, address, &file.open(PROT_READ), (PROT_READ, MAP_SHARED), 1);
        assert_ne!(cached_key(&context, address), old);

        // In a long list, the look would cost more than a registration.
        let named = Named::new(MEMORY);
        let address = named.map(PROT_READ, MAP_SHARED);
        (0..1500).for_each(|_| _ = file.map(PROT_READ, MAP_SHARED));
        assert!(!is_cached(&context, address));
    });
}

#[test]
fn a_file_that_is_mapped_over_a_static_array_is_watched_like_any_other() {
    static mut ARRAY: [u8; 1 << 20] = [0; _];
    isolated(|| {
        let (context, file) = (default(), Named::new(MEMORY));
        let address = (&raw mut ARRAY).addr().next_multiple_of(page());
        map(Way::Libc, address, &file.open(WRITABLE), (WRITABLE, MAP_SHARED), 0);
        let old = cached_key(&context, address);
        file.truncate_elsewhere();
        assert_ne!(key(&context, address), old);
    });
}

#[test]
fn without_inotify_a_file_is_registered_for_each_use() {
    isolated(|| {
        forbid(libc::SYS_inotify_init1, libc::EMFILE);
        let file = Named::new(MEMORY);
        assert!(!is_cached(&default(), file.map(WRITABLE, MAP_SHARED)));
    });
}

#[test]
fn a_librarys_static_array_hits() {
    isolated(|| {
        let library = Library::plugin();
        // SAFETY: that is its type.
        let address = unsafe { library.get::<*mut u8>(c"PLUGIN_DATA") }.addr();
        cached_key(&default(), address);
    });
}

#[test]
fn a_hit_on_a_tensor_makes_one_system_call() {
    needs!(Userfaultfd, SeccompListener);
    isolated(|| {
        let (context, file) = (default(), Named::new(MEMORY));
        let address = file.map(WRITABLE, MAP_SHARED);
        cached_key(&context, address);
        let calls = system_calls_of(|| _ = key(&context, address));
        // Where userfaultfd cannot watch shared memory, the list of mappings is read too.
        assert!(
            calls == [libc::SYS_ioctl] || !is_recent() && calls[0] == libc::SYS_ioctl,
            "{calls:?}"
        );
    });
}

#[test]
fn a_memfd_is_cached_only_if_it_is_sealed_against_holes() {
    isolated(|| {
        let context = default();
        let sealed = |seals: i32| {
            // SAFETY: the descriptor is new.
            let file = unsafe {
                File::from_raw_fd(libc::syscall(
                    libc::SYS_memfd_create,
                    c"a".as_ptr(),
                    libc::MFD_ALLOW_SEALING,
                ) as _)
            };
            file.set_len((PAGES * page()) as u64).unwrap();
            let address = map(Way::Libc, 0, &file, (WRITABLE, MAP_SHARED), 0);
            // SAFETY: the file is the test's own.
            assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) }, 0);
            (file, address)
        };
        assert!(!is_cached(&context, sealed(libc::F_SEAL_SHRINK).1));
        assert_eq!(context.statistics().unwrap().cache.misses.shared_mapping, 2);
        let (_file, address) = sealed(libc::F_SEAL_FUTURE_WRITE | libc::F_SEAL_SHRINK);
        cached_key(&context, address);
        let (file, address) = sealed(libc::F_SEAL_FUTURE_WRITE);
        let old = cached_key(&context, address);
        elsewhere(|| file.set_len(0).is_ok());
        assert_ne!(key(&context, address), old);
    });
}

#[test]
fn an_ordinary_user_finds_a_nameless_file_through_its_descriptor() {
    isolated(|| {
        pindown_tests::limit_memlock(1 << 20);
        let (context, named) = (default(), [(); 2].map(|()| Named::new(MEMORY)));
        let ([kept, closed], file) =
            (named.each_ref().map(|it| it.map(WRITABLE, MAP_SHARED)), named[0].open(WRITABLE));
        drop(named);
        let old = cached_key(&context, kept);
        elsewhere(|| punch(&file));
        assert!(key(&context, kept) != old && !is_cached(&context, closed));
    });
}

#[test]
fn the_programs_lock_on_the_file_stays() {
    isolated(|| {
        let (context, named) = (default(), Named::new(MEMORY));
        let file = named.open(WRITABLE);
        // SAFETY: the file is the test's own.
        let locks = || unsafe { libc::lockf(file.as_raw_fd(), libc::F_TLOCK, 0) } == 0;
        assert!(locks());
        cached_key(&context, map(Way::Libc, 0, &file, (WRITABLE, MAP_SHARED), 0));
        elsewhere(|| !locks());
    });
}

#[test]
fn a_region_over_two_files_ends_when_either_changes() {
    isolated(|| {
        let (context, files) = (default(), [(); 2].map(|()| Named::new(MEMORY)));
        let start = Way::Libc.map(2 * PAGES);
        for (file, index) in files.iter().zip(0..) {
            map(
                Way::Libc,
                start + index * PAGES * page(),
                &file.open(WRITABLE),
                (WRITABLE, MAP_SHARED),
                0,
            );
        }
        let both = || key_of(&context, start, 2 * PAGES * page());
        for file in &files {
            let old = both();
            assert_eq!(both(), old);
            file.truncate_elsewhere();
            assert_ne!(both(), old);
        }
    });
}

#[test]
fn more_files_than_watches_and_a_closed_queue_leave_no_stale_key() {
    isolated(|| {
        let (context, first) = (default(), Named::new(MEMORY));
        let address = first.map(WRITABLE, MAP_SHARED);
        let old = cached_key(&context, address);
        let others = [(); 1100].map(|()| {
            let other = Named::new(MEMORY).map(WRITABLE, MAP_SHARED);
            (key(&context, other), other).1
        });
        // Linux 5.10 could check the first only in a list of mappings that is too long by now.
        // SAFETY: nothing uses them.
        others.into_iter().for_each(|other| unsafe { Way::Libc.unmap(other, PAGES) });
        first.truncate_elsewhere();
        let newer = cached_key(&context, address);

        let is_queue = |number: &i32| {
            fs::read_link(format!("/proc/self/fd/{number}"))
                .is_ok_and(|it| it.ends_with("anon_inode:inotify"))
        };
        let (empty, number) = (std::io::pipe().unwrap(), (0..1024).find(is_queue).unwrap());
        // SAFETY: pindown has to cope with losing it.
        unsafe { libc::dup2(empty.0.as_raw_fd(), number) };
        first.truncate_elsewhere();
        assert!(old != newer && cached_key(&context, address) != newer);
    });
}

#[test]
fn no_thread_gets_a_key_from_before_a_truncation_that_has_returned() {
    isolated(|| {
        let (context, file) = (default(), Named::new(MEMORY));
        let (address, handle, left) =
            (file.map(WRITABLE, MAP_SHARED), file.open(WRITABLE), AtomicU32::new(500));
        let race = || {
            while left.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)).is_ok() {
                let old = key(&context, address);
                assert!(punch(&handle));
                assert_ne!(key(&context, address), old);
            }
        };
        thread::scope(|scope| [(); 3].map(|()| scope.spawn(race)).len());
    });
}

#[test]
#[ignore = "needs a network file system: tests/run devices"]
fn a_file_that_another_host_could_change_is_not_cached() {
    isolated(|| {
        let file = Named::new(&std::env::var("TEST_NETWORK_DIRECTORY").unwrap());
        let context = numbering(&under(Monitor::Hooks));
        assert!(!is_cached(&context, file.map(PROT_READ, MAP_PRIVATE)));
        assert_eq!(context.statistics().unwrap().cache.misses.shared_mapping, 2);
    });
}

#[test]
fn a_write_through_aio_gives_a_new_key() {
    let context = numbering(&under(Monitor::Auto));
    for (directory, rights, sharing) in
        cached_kinds(Monitor::Hooks).into_iter().filter(|it| it.0 == DISK)
    {
        let (file, data) = (Named::new(directory), pindown_tests::Buffer::new(1));
        let (address, handle) = (file.map(rights, sharing), file.open(WRITABLE));
        for _ in 0..3 {
            let (old, mut queue) = (cached_key(&context, address), 0_u64);
            // A `struct iocb` that writes one page at the start.
            let request =
                [0, 0, 1 | (handle.as_raw_fd() as usize) << 32, data.at(0).addr(), page(), 0, 0, 0];
            // SAFETY: the request and its buffer are alive until the queue has been destroyed.
            unsafe {
                assert_eq!(libc::fcntl(handle.as_raw_fd(), libc::F_SETFL, libc::O_DIRECT), 0);
                assert_eq!(libc::syscall(libc::SYS_io_setup, 1, &mut queue), 0);
                assert_eq!(libc::syscall(libc::SYS_io_submit, queue, 1, &&request), 1);
                assert_eq!(libc::syscall(libc::SYS_io_destroy, queue), 0);
            }
            assert_ne!(key(&context, address), old);
        }
    }
}

#[test]
fn the_report_says_what_a_private_mapping_has_cost() {
    needs!(IoUring);
    let (mut settings, file) = (under(Monitor::Auto), Named::new(MEMORY));
    (settings.backend, settings.profile) = (pindown::Backend::IoUring, true);
    let (handle, len) = (file.open(WRITABLE), 2 << 20);
    handle.set_len(len as u64).unwrap();
    for (sharing, is_copied) in [(MAP_SHARED, false), (MAP_PRIVATE, true)] {
        let context = Context::open(&settings).unwrap();
        // SAFETY: it is a new mapping.
        let address = unsafe { libc::mmap(0 as _, len, WRITABLE, sharing, handle.as_raw_fd(), 0) };
        pindown_tests::patiently(|| {
            context.pin(address.cast(), len, Access::REMOTE_READ).map(drop)
        });
        let advice = context.report().unwrap().advice.concat();
        assert_eq!(
            advice.contains("copy 2") && advice.contains("map it shared"),
            is_copied,
            "{advice}"
        );
    }
}
