//! `pindown transfer`, as a user runs it.

#[path = "../../../tests/src/needs.rs"]
#[allow(dead_code, unreachable_pub, reason = "it is shared with other crates' tests")]
mod needs;

use std::process::{Command, Output};

use serde_json::Value;

fn transfer(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pindown")).arg("transfer").args(arguments).output().unwrap()
}

fn caching_registers_once(backend: &str, monitor: &str) {
    let output =
        transfer(&["--json", "--backend", backend, "--monitor", monitor, "--sizes", "1,70001"]);
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["backend"], &report["verified"]), (&backend.into(), &true.into()));
    for size in [1, 70_001] {
        let row = |mode: &str| {
            let rows = report["rows"].as_array().unwrap();
            let row = rows.iter().find(|row| row["mode"] == mode && row["size"] == size).unwrap();
            assert!(row["bytes_per_second"].as_f64().unwrap() > 0.0);
            [&row["transfers"], &row["registrations"]].map(|count| count.as_u64().unwrap())
        };
        let [transfers, registrations] = row("uncached");
        assert_eq!(registrations, 2 * transfers);
        let [transfers, registrations] = row("cached");
        assert!(transfers > 1 && registrations == 2, "{report:#}");
        assert!((1..=2).contains(&row("pool")[1]));
    }
}

#[test]
fn data_moves_on_io_uring() {
    needs!(IoUring, Userfaultfd);
    caching_registers_once("io_uring", "auto");
}

#[test]
fn data_moves_on_mlock() {
    caching_registers_once("mlock", "auto");
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs an RDMA device: tests/run devices"]
fn data_moves_on_verbs() {
    caching_registers_once("verbs", "auto");
}

/// The one row of a message that only the pipeline can move.
fn pipeline_row(backend: &str, size: &str, more: &[&str]) -> Value {
    let mut command = Command::new("sh");
    // As an ordinary user, since root has no memlock limit.
    let is_root = Command::new("id").arg("-u").output().unwrap().stdout == b"0\n";
    let as_user = if is_root { "setpriv --bounding-set -ipc_lock" } else { "" };
    command.args([
        "-c",
        &format!("ulimit -l 8192; exec {as_user} \"$@\""),
        "-",
        env!("CARGO_BIN_EXE_pindown"),
    ]);
    let output = command
        .args(["transfer", "--json", "--backend", backend, "--sizes", size])
        .args(more)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["verified"], true);
    report["rows"].as_array().unwrap().last().unwrap().clone()
}

fn the_pipeline_works_under_8_mib(backend: &str, mebibytes: u64) {
    let row = pipeline_row(backend, &format!("{mebibytes}m"), &["--rails", "2"]);
    let total = row["transfers"].as_u64().unwrap() * (mebibytes << 20);
    let [first, second] = [0, 1].map(|rail| row["bytes_by_rail"][rail].as_u64().unwrap());
    assert!(
        row["mode"] == "pipeline" && first + second == total && first.min(second) > total / 4,
        "{row}"
    );

    let row = pipeline_row(backend, "1m", &["--set", "leave_pinned_pipeline=on,fragment_size=64k"]);
    assert!(
        row["transfers"].as_u64().unwrap() >= 2 && row["registrations"].as_u64().unwrap() <= 2 * 17,
        "{row}"
    );
}

#[test]
fn the_pipeline_works_under_8_mib_on_mlock() {
    the_pipeline_works_under_8_mib("mlock", 64);
}

#[test]
#[cfg(feature = "verbs")]
#[ignore = "needs two RDMA devices: tests/run devices"]
fn the_pipeline_works_under_8_mib_on_verbs_and_io_uring() {
    the_pipeline_works_under_8_mib("verbs", 64);
    // Here no other process of this user takes from io_uring's limit.
    the_pipeline_works_under_8_mib("io_uring", 12);
}

#[test]
fn the_table_and_the_plot_name_each_size() {
    let path = std::env::temp_dir().join(format!("pindown <plot> {}.svg", std::process::id()));
    let output = transfer(&["--sizes", "8k,24k", "--plot", path.to_str().unwrap()]);
    let plot = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("Every byte arrived."), "{table}");
    assert!(plot.starts_with("<svg") && plot.contains("uncached"));
    for size in ["8 KiB", "24 KiB"] {
        assert!(table.contains(size) && plot.contains(size), "{size}: {table}");
    }
}

#[test]
fn bad_arguments_are_named() {
    let cases = [
        (["--sizes", "0"], "not a size"),
        (["--sizes", "1000t"], "lower --sizes"),
        (["--rails", "33"], "1 to 32"),
        (["--backend", "pigeon"], "io_uring"),
        (["--device", "no_such_0"], "RDMA"),
    ];
    for (arguments, expected) in cases {
        let output = transfer(&arguments);
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}
