//! The program's own calls do what they would if nothing were watched.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{fs, thread};

use pindown::{Context, Monitor};
use pindown_tests::{
    Buffer, Way, forbid_mapping_queries, is_cached, isolated, isolated_with, key, mapping_count,
    needs, numbering, page, under, under_monitors,
};

under_monitors!(layered Layered, userfaultfd Userfaultfd, both Both: [
    a_watch_ends_with_the_last_region_of_any_context,
    a_watch_that_grew_with_its_mapping_ends_whole,
    a_mapping_that_had_a_guard_page_can_grow,
    a_threads_growing_heap_stays_a_few_mappings,
    so_it_does_without_queries,
    the_heap_of_brk_stays_a_few_mappings,
]);

/// Whether a userfaultfd watches `address`, by the kernel's account.
fn is_watched(address: usize) -> bool {
    let (text, mut is_inside) = (fs::read_to_string("/proc/self/smaps").unwrap(), false);
    text.lines().any(|line| {
        let range = line.split(' ').next().and_then(|it| it.split_once('-'));
        if let Some([Ok(start), Ok(end)]) =
            range.map(|(a, b)| [a, b].map(|it| usize::from_str_radix(it, 16)))
        {
            is_inside = (start..end).contains(&address);
        }
        is_inside && line.starts_with("VmFlags:") && line.contains(" uw")
    })
}

/// Writes to each page, which keeps mappings apart that were apart at the time.
fn touch(address: usize, pages: usize) {
    // SAFETY: each test passes pages of its own.
    (0..pages)
        .for_each(|index| unsafe { ((address + index * page()) as *mut u8).write_volatile(1) });
}

/// Where `pages` at `address` are after they have been doubled.
fn doubled(address: usize, pages: usize) -> usize {
    let len = pages * page();
    // SAFETY: each test passes pages of its own.
    let moved = unsafe { libc::mremap(address as _, len, 2 * len, libc::MREMAP_MAYMOVE) };
    assert_ne!(moved, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    moved.addr()
}

/// `pages` with room for as many more above, far from any other mapping.
fn alone(pages: usize) -> usize {
    // SAFETY: nothing else is mapped so low.
    unsafe { Way::Libc.map_at(1 << 36, pages) }
}

fn a_watch_ends_with_the_last_region_of_any_context(monitor: Monitor) {
    let ([first, second], address) = ([(); 2].map(|()| numbering(&under(monitor))), alone(4));
    let last = address + 3 * page();
    let ends: [fn(&Context, usize); 2] =
        [|it, _| it.flush().unwrap(), |it, at| it.revoke(at as _, 1).unwrap()];
    for end in ends {
        assert!(is_cached(&first, address) && is_cached(&second, last));
        end(&first, address);
        assert!(is_watched(last) && is_cached(&second, last));
        end(&second, last);
        assert!(!is_watched(address) && !is_watched(last));
    }
    key(&first, address);
    assert!(is_watched(address));
    drop(first);
    assert!(!is_watched(address));
}

fn a_watch_that_grew_with_its_mapping_ends_whole(monitor: Monitor) {
    let (context, address) = (numbering(&under(monitor)), alone(4));
    touch(address, 4);
    key(&context, address);
    assert!(is_watched(address));
    assert_eq!(doubled(address, 4), address);
    // The hooks end a watch before its mapping is resized. Without them the kernel extends it.
    assert_eq!(is_watched(address + 7 * page()), monitor == Monitor::Userfaultfd);
    context.flush().unwrap();
    assert!(!is_watched(address) && !is_watched(address + 7 * page()));
    doubled(address, 8);
}

fn a_mapping_that_had_a_guard_page_can_grow(monitor: Monitor) {
    let (context, address) = (numbering(&under(monitor)), alone(5));
    let set_guard = |rights| {
        // SAFETY: the page is ours.
        assert_eq!(unsafe { libc::mprotect((address + 4 * page()) as _, page(), rights) }, 0)
    };
    set_guard(libc::PROT_NONE);
    touch(address, 4);
    assert!(is_cached(&context, address));
    set_guard(libc::PROT_READ | libc::PROT_WRITE);
    touch(address, 5);
    doubled(address, 5);
}

/// Allocates, touches and pins many blocks of `len` bytes, and checks the count of mappings.
fn grow_heap(context: &Context, len: usize) {
    let (before, mut blocks) = (mapping_count(), Vec::with_capacity(2000));
    for _ in 0..blocks.capacity() {
        let mut block = std::hint::black_box(Vec::<u8>::with_capacity(len));
        block.push(1);
        drop(context.pin(block.as_ptr(), len, Default::default()).unwrap());
        blocks.push(block);
    }
    assert!(mapping_count() < before + 20, "{before} mappings have become {}", mapping_count());
    assert!(
        blocks
            .iter()
            .all(|it| context.lookup(it.as_ptr(), len, Default::default()).unwrap().is_some())
    );
}

fn a_threads_growing_heap_stays_a_few_mappings(monitor: Monitor) {
    let context = numbering(&under(monitor));
    thread::scope(|scope| scope.spawn(|| grow_heap(&context, 8192)).join().unwrap());
}

fn so_it_does_without_queries(monitor: Monitor) {
    forbid_mapping_queries();
    a_threads_growing_heap_stays_a_few_mappings(monitor);
}

fn the_heap_of_brk_stays_a_few_mappings(monitor: Monitor) {
    let (context, before) = (numbering(&under(monitor)), mapping_count());
    grow_break(&context);
    // The same with a buffer on the very last page, which with hooks stays cached too.
    let grow = |_| {
        // SAFETY: no other thread moves the break.
        let last = unsafe { libc::sbrk(4 * page() as isize) }.addr() + 4 * page() - 1;
        touch(last - 3 * page(), 4);
        (last, key(&context, last))
    };
    let keys: Vec<_> = (0..500).map(grow).collect();
    assert!(mapping_count() < before + 40);
    assert!(
        monitor == Monitor::Userfaultfd
            || keys.into_iter().all(|(at, old)| key(&context, at) == old)
    );
}

fn grow_break(context: &Context) {
    let before = mapping_count();
    for _ in 0..500 {
        // SAFETY: no other thread moves the break.
        let address = unsafe { libc::sbrk(4 * page() as isize) }.addr();
        touch(address, 4);
        assert!(is_cached(context, address));
    }
    assert!(mapping_count() < before + 20);
}

#[test]
fn the_default_watches_nothing_and_starts_only_the_collector() {
    isolated(|| {
        let threads = pindown_tests::entries("/proc/self/task");
        let (context, address) = (numbering(&under(Monitor::Auto)), alone(4));
        assert!(is_cached(&context, address) && !is_watched(address));
        assert_eq!(pindown_tests::entries("/proc/self/task"), threads + 1);
    });
}

#[test]
fn blocks_with_mappings_of_their_own_still_merge() {
    needs!(Userfaultfd);
    isolated_with(&[("MALLOC_MMAP_THRESHOLD_", "65536")], || {
        grow_heap(&numbering(&under(Monitor::Layered)), 200_000);
    });
}

#[test]
#[ignore = "needs root, or no memlock limit"]
fn heaps_stay_a_few_mappings_under_mlockall() {
    needs!(Userfaultfd);
    isolated(|| {
        let context = numbering(&under(Monitor::Layered));
        // SAFETY: it changes no contents.
        assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
        grow_break(&context);
        thread::scope(|scope| scope.spawn(|| grow_heap(&context, 8192)).join().unwrap());
    });
}

#[test]
fn a_mapping_that_was_extended_or_partly_replaced_can_grow() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, address) = (numbering(&under(Monitor::Layered)), alone(4));
        touch(address, 4);
        assert!(is_cached(&context, address));
        for (first, way) in [(4, Way::Libc), (5, Way::Syscall), (2, Way::Libc)] {
            // SAFETY: the addresses are ours.
            touch(unsafe { way.map_at(address + first * page(), 1) }, 1);
        }
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_POPULATE;
        // SAFETY: as above.
        unsafe {
            libc::mmap((address + 6 * page()) as _, page(), 3, flags, -1, 0);
            Way::Libc.discard(address + page());
        }
        assert!(is_watched(address + page()) && is_watched(address + 6 * page()));
        doubled(address, 7);
    });
}

#[test]
fn the_programs_own_userfaultfd_gets_what_it_asks_for() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Layered)), Buffer::new(3));
        let [kept, taken] = [0, 2].map(|index| buffer.at(index).addr());
        touch(kept, 3);
        let old = [kept, taken].map(|address| key(&context, address));
        // SAFETY: the descriptor is new, and each request is given its words. The pages are
        // in memory, so no fault arrives.
        let _own = unsafe {
            let opened = [1, 0].map(|flags| libc::syscall(libc::SYS_userfaultfd, flags));
            let own = OwnedFd::from_raw_fd(opened[0].max(opened[1]) as i32);
            assert_eq!(
                libc::ioctl(
                    own.as_raw_fd(),
                    libc::_IOWR::<[u64; 3]>(0xAA, 0x3F),
                    &mut [0xAA_u64, 0, 0]
                ),
                0
            );
            let mut pages = [buffer.at(1).addr(), 2 * page(), 1, 0];
            assert_eq!(
                libc::ioctl(own.as_raw_fd(), libc::_IOWR::<[u64; 4]>(0xAA, 0), &mut pages),
                0
            );
            own
        };
        assert_eq!(key(&context, kept), old[0]);
        assert!(key(&context, taken) != old[1] && !is_cached(&context, taken));
    });
}
