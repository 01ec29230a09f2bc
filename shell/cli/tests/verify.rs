//! `pindown verify`, as an administrator runs it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

fn verify(arguments: &[&str]) -> (bool, Value) {
    let output = Command::new(env!("CARGO_BIN_EXE_pindown"))
        .args(["verify", "--json"])
        .args(arguments)
        .output()
        .unwrap();
    (output.status.success(), serde_json::from_slice(&output.stdout).unwrap())
}

fn cases<'r>(report: &'r Value, monitor: &str, outcome: &str) -> Vec<&'r str> {
    let cases = report["cases"].as_array().unwrap().iter();
    cases
        .filter(|case| case["results"][monitor] == outcome)
        .map(|case| case["case"].as_str().unwrap())
        .collect()
}

fn no_monitor_is_stale_outside_its_blind_spots(backend: &str) {
    let (has_passed, report) = verify(&["--backend", backend, "--monitor", "manual"]);
    assert!(has_passed && report["backend"] == backend, "{report:#}");
    for monitor in ["layered", "userfaultfd", "hooks", "both", "manual", "none"] {
        let wrong = [cases(&report, monitor, "stale"), cases(&report, monitor, "error")].concat();
        assert!(wrong.is_empty(), "{monitor}: {wrong:?} {}", report["notes"]);
        let sound = cases(&report, monitor, if monitor == "none" { "per_use" } else { "ok" });
        for case in [
            "munmap",
            "brk shrinking the heap",
            "free of a large block",
            "dlclose",
            "munmap through syscall()",
            "three threads reusing addresses",
        ] {
            assert!(sound.contains(&case), "{monitor}: {case} {}", report["notes"]);
        }
    }
    assert!(cases(&report, "hooks", "blind").contains(&"raw munmap"));
    for case in ["raw munmap", "raw mremap away", "raw three threads reusing addresses"] {
        assert!(cases(&report, "layered", "ok").contains(&case), "{case}");
    }
    for monitor in ["layered", "hooks", "both"] {
        assert!(cases(&report, monitor, "blind").iter().all(|case| case.starts_with("raw ")));
    }
}

#[test]
fn every_case_holds_on_io_uring() {
    no_monitor_is_stale_outside_its_blind_spots("io_uring");
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device: run it under tests/softroce-run"]
fn every_case_holds_on_verbs() {
    no_monitor_is_stale_outside_its_blind_spots("verbs");
}

#[test]
fn the_default_passes_on_mlock_and_in_64_kib() {
    let (has_passed, report) = verify(&["--backend", "mlock"]);
    assert!(has_passed && report["monitor"] == "layered", "{report:#}");

    let mut command = Command::new(env!("CARGO_BIN_EXE_pindown"));
    let limit = || {
        const CAP_IPC_LOCK: libc::c_ulong = 14;
        let limit = libc::rlimit { rlim_cur: 64 << 10, rlim_max: 64 << 10 };
        // SAFETY: they change only attributes of the child. Only root has the capability to drop.
        unsafe {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit);
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(limit) };
    // Not io_uring, which charges this user's other tests to the same limit.
    let output = command.args(["verify", "--json", "--backend", "mlock"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success(), "{report:#}");
    assert!(cases(&report, "layered", "ok").contains(&"three threads reusing addresses"));
}

#[test]
fn withheld_invalidation_is_reported_as_lost_data() {
    let (has_passed, report) = verify(&["--backend", "io_uring", "--withhold-invalidation"]);
    assert!(!has_passed && report["passed"] == false);
    assert!(cases(&report, "manual", "stale").len() > 20);
    assert!(
        report["notes"].as_array().unwrap().contains(&"munmap under manual: data was lost".into())
    );
}
