//! `pindown verify`, as an administrator runs it.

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
    for monitor in ["userfaultfd", "hooks", "both", "manual", "none"] {
        let wrong = [cases(&report, monitor, "stale"), cases(&report, monitor, "error")].concat();
        assert!(wrong.is_empty(), "{monitor}: {wrong:?} {}", report["notes"]);
        let sound = cases(&report, monitor, if monitor == "none" { "per_use" } else { "ok" });
        for case in [
            "munmap",
            "brk shrinking the heap",
            "free of a large block",
            "three threads reusing addresses",
        ] {
            assert!(sound.contains(&case), "{monitor}: {case} {}", report["notes"]);
        }
    }
    assert!(cases(&report, "hooks", "blind").contains(&"raw munmap"));
    assert!(cases(&report, "both", "blind").iter().all(|case| case.starts_with("raw ")));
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
fn withheld_invalidation_is_reported_as_lost_data() {
    let (has_passed, report) = verify(&["--backend", "io_uring", "--withhold-invalidation"]);
    assert!(!has_passed && report["passed"] == false);
    assert!(cases(&report, "manual", "stale").len() > 20);
    assert!(
        report["notes"].as_array().unwrap().contains(&"munmap under manual: data was lost".into())
    );
}
