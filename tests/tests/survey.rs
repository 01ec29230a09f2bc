//! The survey: what it makes of code, and how its verdict follows the process.

use std::fs::File;
use std::io::{Cursor, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::{env, fs, ptr};

use io_uring::{IoUring, opcode};
use pindown::{Context, Monitor};
use pindown_hal::host::copies_pinned_pages_on_fork;
use pindown_hal::{Hazard, Hooks, RawCode};
use pindown_tests::{
    Buffer, Library, Random, Way, forbid, in_child, is_cached, is_hit_unchecked, isolated, key,
    needs, numbering, page, shared_counter, under, until,
};

fn default() -> Context {
    numbering(&under(Monitor::Auto))
}

fn monitor_of(context: &Context) -> Monitor {
    context.statistics().unwrap().monitor
}

fn says(context: &Context, words: &str) -> bool {
    context.statistics().unwrap().fallbacks.iter().any(|it| it.contains(words))
}

/// Maps `len` bytes of code that has no system call, from a file that has lost its name.
fn map_code(len: usize) -> *mut libc::c_void {
    let path = env::temp_dir().join(format!("pindown-code-{}", std::process::id()));
    let mut file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    file.write_all(&vec![0x90; len]).unwrap();
    // SAFETY: a new mapping, which is never run.
    unsafe { libc::mmap(ptr::null_mut(), len, 5, libc::MAP_PRIVATE, file.as_raw_fd(), 0) }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_call_is_harmless_only_if_every_path_gives_it_a_harmless_number() {
    use Hazard::{Discards, Remaps};
    const CALL: [u8; 3] = [0x0F, 0x05, 0xC3];
    let hazard = |before: &[u8]| {
        let code = [&[0xCC; 100], before, &CALL, &[0xCC; 100]].concat();
        Hooks::survey_file(Cursor::new(code)).unwrap().1
    };
    // mov eax, N
    let load = |number: libc::c_long| [0xB8, number as u8, (number >> 8) as u8, 0, 0];
    let [getpid, mmap, madvise] = [libc::SYS_getpid, libc::SYS_mmap, libc::SYS_madvise].map(load);
    // mov edx, N
    let advise = |advice: i32| [[0xBA, advice as u8, 0, 0, 0], madvise].concat();
    for (before, expected) in [
        (&getpid[..], Hazard::None),
        (&[0x31, 0xC0], Hazard::None), // xor eax, eax
        (&[0x41, 0xB8, 39, 0, 0, 0, 0x44, 0x89, 0xC0], Hazard::None), // by way of r8d
        (&[&mmap[..], &[0xB9, 0]].concat(), Hazard::None), // inside mov ecx, N
        (&advise(libc::MADV_DONTFORK), Hazard::None),
        (&advise(libc::MADV_DONTNEED), Discards),
        (&madvise, Discards),
        (&load(libc::SYS_io_uring_enter), Discards),
        (&mmap, Remaps),
        (&[], Remaps),
        (&[0x48, 0x89, 0xF8], Remaps),                 // mov rax, rdi
        (&[0x41, 0xB8, 39, 0, 0, 0], Remaps),          // only r8d is set
        (&[&getpid[..], &[0xB0, 9]].concat(), Remaps), // mov al, 9
        (&[&getpid[..], &[0xFF, 0xD3]].concat(), Remaps), // call rbx
        (&[&mmap[..], &[0x74, 5], &getpid].concat(), Remaps), // jz past the second
        (&[&getpid[..], &[0x74, 5], &getpid].concat(), Hazard::None),
        (&[&[0x06; 80][..], &mmap].concat(), Remaps), // straight after a table
    ] {
        assert_eq!(hazard(before), expected, "{before:x?}");
    }
}

#[test]
fn a_call_is_found_wherever_it_lies_in_a_large_file() {
    let (filler, call): (&[u8], &[u8]) = match cfg!(target_arch = "x86_64") {
        true => (&[0x90], &[0x0F, 0x05, 0xC3]),
        false => (&[0x1F, 0x20, 0x03, 0xD5], &[1, 0, 0, 0xD4]),
    };
    for before in
        [0, 1].into_iter().chain(((64 << 10) - 8) / filler.len()..((64 << 10) + 8) / filler.len())
    {
        for after in [0, 100] {
            let code = [&filler.repeat(before), call, &filler.repeat(after)].concat();
            assert_eq!(
                Hooks::survey_file(Cursor::new(code)).unwrap(),
                (0, Hazard::Remaps),
                "{before}"
            );
        }
    }
}

#[test]
fn a_damaged_library_gets_a_verdict_or_an_error() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let loader = maps.split_whitespace().find(|it| it.contains("/ld-")).unwrap();
    let (mut bytes, mut random) = (fs::read(loader).unwrap(), Random(1));
    let (hooked, hazard) = Hooks::survey_file(Cursor::new(&bytes)).unwrap();
    assert!(hooked >= 3 && hazard == Hazard::None, "{hooked}, {hazard:?}");
    let mut verdicts = std::collections::BTreeSet::new();
    for _ in 0..60 {
        // The headers are at the two ends.
        let places = [(); 40].map(|()| random.below(2000));
        let places = places.map(|it| if it < 600 { it } else { bytes.len() + 599 - it });
        let old = places.map(|at| (at, std::mem::replace(&mut bytes[at], random.below(256) as u8)));
        verdicts.insert(Hooks::survey_file(Cursor::new(&bytes)).ok());
        old.into_iter().rev().for_each(|(at, byte)| bytes[at] = byte);
    }
    assert!(verdicts.len() > 1);
}

#[test]
fn clean_code_that_comes_later_costs_no_region() {
    isolated(|| {
        let (context, address) = (default(), Way::Libc.map(1));
        let old = key(&context, address);
        Library::load(c"libm.so.6");
        map_code(page());
        assert_eq!((key(&context, address), monitor_of(&context)), (old, Monitor::Hooks));
    });
}

#[test]
fn much_code_is_left_to_a_thread_and_meanwhile_no_region_serves() {
    isolated(|| {
        let (context, address) = (default(), Way::Libc.map(1));
        let (old, pool) = (
            key(&context, address),
            context.pool(&"access=remote_write".parse().unwrap()).unwrap(),
        );
        let block = pool.block(1).unwrap();
        let pooled = key(&context, block.address().addr());
        map_code(100 << 20);
        assert_ne!(key(&context, address), old);
        assert_eq!(key(&context, block.address().addr()), pooled);
        assert!(in_child(|| {
            let context = default();
            until(|| is_cached(&context, address));
        }));
        until(|| is_cached(&context, address));
        assert_eq!(key(&context, address) == old, copies_pinned_pages_on_fork());
        assert!(is_hit_unchecked(&context, address));
    });
}

#[test]
fn code_that_has_come_and_gone_unseen_may_have_released_anything() {
    isolated(|| {
        let (context, address) = (default(), Way::Libc.map(1));
        let old = key(&context, address);
        // SAFETY: nothing uses that mapping.
        unsafe { libc::munmap(map_code(page()), page()) };
        assert!(key(&context, address) != old && is_hit_unchecked(&context, address));
    });
}

#[test]
fn a_plugins_own_calls_are_hooked_each_time_that_it_is_loaded() {
    isolated(|| {
        forbid(libc::SYS_userfaultfd, libc::EPERM);
        let (context, address) = (default(), Way::Libc.map(1));
        for _ in 0..3 {
            let (mut old, plugin) = (key(&context, address), Library::plugin());
            // SAFETY: that is its type.
            let discard = unsafe { plugin.get::<extern "C" fn(usize)>(c"plugin_discard") };
            // The first comes before the survey, as a constructor's would.
            for _ in 0..2 {
                discard(address);
                assert_ne!(key(&context, address), old);
                until(|| is_cached(&context, address));
                old = key(&context, address);
            }
            // SAFETY: nothing of it is used again.
            unsafe { plugin.close() };
        }
        assert_eq!(monitor_of(&context), Monitor::Hooks);
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_hook_in_other_code_keeps_the_flags_and_the_vector_registers() {
    /// Returns the carry flag, and the top of ymm0, after a hooked call.
    #[inline(never)]
    #[target_feature(enable = "avx2")]
    fn after_discarding(address: usize) -> (u8, u64) {
        let (carry, top);
        // SAFETY: the page is the test's.
        unsafe {
            std::arch::asm!(
                "vpcmpeqd ymm0, ymm0, ymm0", "stc", "mov eax, 28", "mov eax, 28", "syscall",
                "setc r8b", "vextracti128 xmm0, ymm0, 1", "vmovq r9, xmm0",
                in("rdi") address, in("rsi") 1, in("rdx") libc::MADV_DONTNEED,
                out("r8b") carry, out("r9") top, out("rax") _, out("rcx") _, out("r11") _, out("ymm0") _,
            );
        }
        (carry, top)
    }
    isolated(|| {
        let (context, address) = (default(), Way::Libc.map(1));
        let old = key(&context, address);
        assert!(is_x86_feature_detected!("avx2"));
        // SAFETY: the processor has that.
        assert_eq!(unsafe { after_discarding(address) }, (1, u64::MAX));
        assert!(key(&context, address) != old && is_hit_unchecked(&context, address));
    });
}

#[test]
fn a_second_libc_is_named() {
    isolated(|| {
        let context = default();
        // SAFETY: it runs only glibc's constructors.
        let second =
            unsafe { libc::dlmopen(libc::LM_ID_NEWLM, c"libm.so.6".as_ptr(), libc::RTLD_NOW) };
        assert!(!second.is_null());
        until(|| monitor_of(&context) != Monitor::Hooks);
        assert!(says(&context, "/libc"));
    });
}

fn discard_through(ring: &mut IoUring, address: usize) {
    let operation = opcode::Madvise::new(address as _, page() as _, libc::MADV_DONTNEED);
    // SAFETY: the page is the test's.
    unsafe { ring.submission().push(&operation.build()).unwrap() };
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), 0);
}

#[test]
fn a_ring_gets_a_watch_or_ends_caching_whenever_it_was_made() {
    needs!(IoUring, Userfaultfd);
    isolated(|| {
        for variant in 0..8 {
            let [is_early, is_polled, is_confined] = [1, 2, 4].map(|bit| variant & bit != 0);
            let check = || {
                is_confined.then(|| forbid(libc::SYS_userfaultfd, libc::EPERM));
                let mut builder = IoUring::builder();
                is_polled.then(|| builder.setup_sqpoll(60_000));
                let early = is_early.then(|| builder.build(1).unwrap());
                let (context, address) = (default(), Way::Libc.map(1));
                assert_eq!(monitor_of(&context) == Monitor::Hooks, !is_early);
                let mut old = key(&context, address);
                let mut ring = early.unwrap_or_else(|| builder.build(1).unwrap());
                assert_eq!(monitor_of(&context) == Monitor::Hooks, !is_early && !is_polled);
                for _ in 0..2 {
                    discard_through(&mut ring, address);
                    assert_ne!(std::mem::replace(&mut old, key(&context, address)), old);
                }
                assert_eq!(is_hit_unchecked(&context, address), !is_confined);
                assert!(says(&context, "io_uring"));
            };
            assert!(
                in_child(check),
                "early {is_early}, polled {is_polled}, confined {is_confined}"
            );
        }
    });
}

#[test]
fn a_polled_ring_that_was_made_before_its_code_had_hooks_is_found() {
    needs!(IoUring);
    isolated(|| {
        let (context, mut parameters) = (default(), [0_u32; 30]);
        parameters[2] = 2;
        // SAFETY: those are the parameters of a polled ring, and nothing uses the code.
        unsafe {
            pindown_hal::raw(libc::SYS_io_uring_setup, [1, parameters.as_mut_ptr().addr()])
                .map(|ring| libc::mmap(ptr::null_mut(), 1, 3, libc::MAP_SHARED, ring as i32, 0))
                .unwrap();
            libc::munmap(map_code(page()), page());
        }
        assert!(says(&context, "io_uring"));
    });
}

#[test]
fn a_release_that_finds_the_record_taken_waits_for_nobody_and_changes_no_monitor() {
    needs!(Userfaultfd);
    isolated(|| {
        let (context, buffer) = (numbering(&under(Monitor::Layered)), Buffer::new(1));
        let old = key(&context, buffer.at(0).addr());
        // As in a signal handler, which the holder waits for.
        let record = pindown_hal::Tracker::current().unwrap().record();
        buffer.replace();
        drop(record);
        assert!(
            key(&context, buffer.at(0).addr()) != old
                && is_hit_unchecked(&context, buffer.at(0).addr())
        );
        assert_eq!(monitor_of(&context), Monitor::Layered);
    });
}

mod anonymous_shared_memory {
    use super::*;

    fn map() -> usize {
        ptr::from_ref(shared_counter()).addr()
    }

    fn punch(address: usize) {
        // SAFETY: the page is the test's.
        assert_eq!(unsafe { libc::madvise(address as _, page(), libc::MADV_REMOVE) }, 0);
    }

    #[test]
    fn outlasts_a_fork_but_not_any_descendants_hole() {
        isolated(|| {
            forbid(libc::SYS_userfaultfd, libc::EPERM);
            let (context, address) = (default(), map());
            let first = key(&context, address);
            assert!(in_child(|| ()));
            assert_eq!(key(&context, address) == first, copies_pinned_pages_on_fork());
            let ways: [&dyn Fn(); 3] = [
                &|| punch(address),
                &|| (drop(default()), assert!(in_child(|| punch(address)))).1,
                &|| {
                    // SAFETY: it maps the page once more.
                    let alias =
                        unsafe { libc::mremap(address as _, 0, page(), libc::MREMAP_MAYMOVE) };
                    punch(alias.addr())
                },
            ];
            for way in ways {
                let old = [(); 3].map(|()| key(&context, address));
                assert!(in_child(way) && old[0] == old[2] && key(&context, address) != old[0]);
            }
            assert!(is_hit_unchecked(&context, address));
        });
    }

    #[test]
    fn is_not_cached_if_a_process_without_the_hooks_may_have_it() {
        isolated(|| {
            let (older, context, newer) = (map(), default(), map());
            assert!(!is_cached(&context, older) && is_cached(&context, newer));
            assert!(in_child(|| assert!(!is_cached(&default(), newer))), "its parent has it");
            assert!(is_cached(&context, newer));
            assert!(in_child(|| _ = RawCode::load()));
            assert!(is_cached(&context, newer), "that child has ended");

            let is_loaded = shared_counter();
            let _child = pindown_tests::Child::fork(|| {
                RawCode::load().unwrap();
                is_loaded.store(1, SeqCst);
                until(|| false);
            });
            until(|| is_loaded.load(SeqCst) == 1);
            let newest = map();
            assert!(!is_cached(&context, newer) && is_cached(&context, newest));
        });
    }

    #[test]
    fn never_has_a_key_from_before_a_hole_that_another_process_has_punched() {
        isolated(|| {
            let (context, address, [turn, punched]) =
                (default(), map(), [(); 2].map(|()| shared_counter()));
            let _child = pindown_tests::Child::fork(|| {
                loop {
                    until(|| turn.load(SeqCst) > punched.load(SeqCst));
                    punch(address);
                    punched.fetch_add(1, SeqCst);
                }
            });
            for round in 1..300 {
                let old = key(&context, address);
                turn.store(round, SeqCst);
                while punched.load(SeqCst) < round {
                    key(&context, address);
                }
                assert!(key(&context, address) != old && is_cached(&context, address));
            }
        });
    }
}
