//! `pindown verify`, as an administrator runs it.

#[path = "../../../tests/src/needs.rs"]
#[allow(dead_code, unreachable_pub, reason = "it is shared with other crates' tests")]
mod needs;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, ptr};

use needs::Need;
use serde_json::Value;

const MONITORS: [&str; 6] = ["auto", "layered", "userfaultfd", "hooks", "both", "none"];

/// How many cases there are at least, so that none drops out of the list unnoticed.
const CASES: usize = 104;

/// The cases whose memory is a System V segment or a memfd, which only the manual monitor caches.
const NEVER_CACHED: [&str; 5] = [
    "shmdt",
    "MADV_REMOVE",
    "punching a hole in the file",
    "truncating a shared file",
    "truncating a private file",
];

/// The cases that the kernel refuses for locked pages, as the `mlock` back end's are while cached.
const REFUSED_WHEN_LOCKED: [&str; 10] = [
    "madvise by code that was loaded since",
    "MADV_DONTNEED on a static array",
    "MADV_DONTNEED",
    "MADV_FREE",
    "MADV_GUARD_INSTALL",
    "MADV_PAGEOUT",
    "MADV_REMOVE",
    "process_madvise",
    "madvise by io_uring",
    "a merge racing MADV_DONTNEED",
];

fn verify_with(arguments: &[&str], prepare: impl FnOnce(&mut Command)) -> (bool, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pindown"));
    prepare(command.args(["verify", "--json"]).args(arguments));
    let output = command.output().unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

fn verify(arguments: &[&str]) -> (bool, Value) {
    verify_with(arguments, |_| ())
}

fn cases<'r>(report: &'r Value, monitor: &str, outcome: &str) -> Vec<&'r str> {
    let cases = report["cases"].as_array().unwrap().iter();
    cases
        .filter(|case| case["results"][monitor] == outcome)
        .map(|case| case["case"].as_str().unwrap())
        .collect()
}

/// What a case does, without the way in which it makes the call.
fn title(case: &str) -> &str {
    case.trim_start_matches("raw ")
        .trim_start_matches("inline ")
        .trim_end_matches(" through syscall()")
}

/// Whether this kernel or libc lacks the call that `case` makes, by the test's own trial.
fn host_lacks(case: &str) -> bool {
    const MADV_GUARD_INSTALL: i32 = 102;
    // SAFETY: advice about no bytes changes nothing, though the kernel still checks its number.
    let knows = |advice| unsafe { libc::madvise(ptr::null_mut(), 0, advice) } == 0;
    match title(case) {
        "MADV_DONTNEED_LOCKED" | "posix_madvise" => !knows(libc::MADV_DONTNEED_LOCKED),
        "MADV_GUARD_INSTALL" => !knows(MADV_GUARD_INSTALL),
        "madvise by io_uring" => Need::IoUring.probe().is_err(),
        "process_madvise" => {
            // SAFETY: the name is a C string.
            let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"process_madvise".as_ptr()) };
            !can_discard_by_process_madvise() || case == "process_madvise" && function.is_null()
        }
        _ => false,
    }
}

fn is_old_kernel() -> bool {
    !pindown_hal::Mappings::open().unwrap().has_query()
}

fn can_discard_by_process_madvise() -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page and the descriptor are new, and nothing else uses them.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), 1, libc::PROT_READ, flags, -1, 0);
        let process = libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0);
        let range = libc::iovec { iov_base: page, iov_len: 1 };
        let advised = libc::syscall(
            libc::SYS_process_madvise,
            process,
            &range,
            1_usize,
            libc::MADV_DONTNEED,
            0,
        );
        libc::close(process as i32);
        libc::munmap(page, 1);
        advised > 0
    }
}

/// The outcomes that `case` may have. It may be `unsupported` only for a reason that is known here.
fn expected(backend: &str, monitor: &str, case: &str) -> &'static [&'static str] {
    let (title, is_raw) = (title(case), case.starts_with("raw "));
    let is_cached = monitor == "manual" || monitor != "none" && !NEVER_CACHED.contains(&title);
    if host_lacks(case) || backend == "mlock" && is_cached && REFUSED_WHEN_LOCKED.contains(&title) {
        return &["unsupported"];
    }
    // An alias of locked pages is locked too.
    if backend == "mlock"
        && title.starts_with("a hole in an alias")
        && is_cached
        && monitor != "userfaultfd"
    {
        return &["unsupported"];
    }
    let raises_no_event = ["MADV_GUARD_INSTALL", "shmat with SHM_REMAP"].contains(&title);
    match (monitor, title) {
        // Nothing reports the segment that a raw `shmat` put over memory of known origin.
        ("hooks", "shmdt") if is_raw => &["blind"],
        _ if !is_cached => &["per_use"],
        ("manual", _) => &["ok"],
        ("userfaultfd", _) if title.ends_with("anonymous shared memory") => &["per_use"],
        // The hooks have seen the ring being used, or the code arrive.
        (_, "madvise by io_uring" | "madvise by code that was loaded since") => &["ok"],
        // Before Linux 6.7, userfaultfd cannot watch these.
        ("userfaultfd", "MADV_DONTNEED on a static array") if is_old_kernel() => &["per_use"],
        ("auto" | "layered" | "both" | "userfaultfd", _)
            if title.ends_with("on a disk") && is_old_kernel() =>
        {
            &["per_use", "ok"]
        }
        // The hooks did not see that file being mapped.
        ("hooks", "munmap of a file in /dev/shm") if is_raw => &["ok"],
        ("hooks", "munmap of a file on a disk") if is_raw => &["per_use"],
        ("userfaultfd", _) if raises_no_event => &["blind"],
        (_, _) if is_raw && raises_no_event => &["blind"],
        // Whether these lose data depends on the kernel, and on how the threads happen to run.
        ("userfaultfd", "mprotect and back" | "PROT_NONE and back") => &["ok", "blind"],
        (_, "mprotect and back") if is_raw => &["ok", "blind"],
        ("hooks", "a merge racing MADV_DONTNEED") if is_raw => &["ok", "blind"],
        ("hooks", "three threads reusing addresses") if is_raw => &["ok", "blind", "per_use"],
        ("hooks", _) if is_raw => &["blind"],
        _ => &["ok"],
    }
}

/// Checks the outcome of every case under each of `monitors`.
fn assert_outcomes(report: &Value, backend: &str, monitors: &[&str]) {
    assert_eq!(report["backend"], backend);
    let rows = report["cases"].as_array().unwrap();
    assert!(rows.len() >= CASES, "there are only {} cases", rows.len());
    let mut wrong = Vec::new();
    for row in rows {
        for monitor in monitors {
            let (case, found) = (row["case"].as_str().unwrap(), &row["results"][monitor]);
            let expected = expected(backend, monitor, case);
            if !expected.iter().any(|outcome| found == outcome) {
                wrong.push(format!(
                    "{case} under {monitor} is {found}, and not one of {expected:?}"
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{}\n{:#}", wrong.join("\n"), report["notes"]);
}

fn no_monitor_is_stale_outside_its_blind_spots(backend: &str) {
    let (has_passed, report) = verify(&["--backend", backend, "--monitor", "manual"]);
    assert_outcomes(&report, backend, &[&MONITORS[..], &["manual"]].concat());
    assert!(has_passed);
}

#[test]
fn every_case_holds_on_io_uring() {
    needs!(IoUring, Userfaultfd);
    no_monitor_is_stale_outside_its_blind_spots("io_uring");
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device: tests/run devices"]
fn every_case_holds_on_verbs() {
    no_monitor_is_stale_outside_its_blind_spots("verbs");
}

#[test]
fn the_monitors_that_a_container_allows_hold_on_mlock() {
    let (has_passed, report) = verify(&["--backend", "mlock", "--monitor", "manual"]);
    assert_outcomes(&report, "mlock", &["hooks", "none", "manual"]);
    assert!(has_passed);
}

#[test]
fn the_default_passes_on_mlock_and_in_64_kib() {
    needs!(Userfaultfd);
    let limit = || {
        const CAP_IPC_LOCK: libc::c_ulong = 14;
        let limit = libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 };
        // SAFETY: they change only attributes of the child. Only root has the capability to drop.
        let is_limited = unsafe {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) == 0
                && (libc::geteuid() != 0 || libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK) == 0)
        };
        if is_limited { Ok(()) } else { Err(io::Error::last_os_error()) }
    };
    // Not io_uring, which charges this user's other tests to the same limit.
    let arguments = ["--backend", "mlock"];
    // SAFETY: the closure makes only system calls.
    let limited = verify_with(&arguments, |command| _ = unsafe { command.pre_exec(limit) });
    for (has_passed, report) in [verify(&arguments), limited] {
        assert_outcomes(&report, "mlock", &MONITORS);
        assert!(has_passed && report["monitor"] == "auto", "{report:#}");
    }
}

#[test]
fn withheld_invalidation_is_reported_as_lost_data() {
    needs!(IoUring);
    let (has_passed, report) = verify(&["--backend", "io_uring", "--withhold-invalidation"]);
    assert!(!has_passed && report["passed"] == false);
    assert!(cases(&report, "manual", "stale").len() > 20);
    assert!(
        report["notes"].as_array().unwrap().contains(&"munmap under manual: data was lost".into())
    );
}

#[test]
fn the_settings_in_force_are_checked() {
    let arguments = |set| ["--backend", "mlock", "--monitor", "hooks", "--set", set];
    let (has_passed, report) = verify(&arguments("cache_shared_mappings=on,disable_sbrk=on"));
    assert!(
        has_passed && cases(&report, "hooks", "blind").contains(&"truncating a file in /dev/shm")
    );
    assert!(report["notes"].to_string().contains("promises that nobody"));
    let (has_passed, report) = verify(&arguments("leave_pinned=off"));
    assert!(has_passed && cases(&report, "hooks", "per_use").contains(&"munmap"));
}
