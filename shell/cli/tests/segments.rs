//! `pindown segments`, as a user runs it.

use std::process::Command;

use pindown::{Settings, SharedPool};
use serde_json::Value;

#[test]
#[ignore = "cleans all of this user's dead segments: tests/run devices"]
fn segments_are_listed_and_only_dead_ones_are_cleaned() {
    let directory =
        std::env::temp_dir().join(format!("pindown \"segments\" {}", std::process::id()));
    std::fs::create_dir(&directory).unwrap();
    let mut settings = Settings::default();
    (settings.shm_directory, settings.shared_size) = (Some(directory.clone()), Some(1 << 20));
    let pool = SharedPool::open("alive", &settings).unwrap();
    pool.allocate(128 << 10).unwrap();
    // A copy has no attachment, like the file that a killed job leaves.
    let path = str::from_utf8(pool.descriptor().path()).unwrap().to_owned();
    std::fs::copy(&path, path.replace("/alive.", "/dead.")).unwrap();

    let run = |arguments: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pindown"));
        String::from_utf8(
            command
                .args(["segments", "--directory"])
                .arg(&directory)
                .args(arguments)
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    };
    let states = |arguments| {
        let report: Value = serde_json::from_str(&run(arguments)).unwrap();
        let all = report["segments"].as_array().unwrap().iter();
        let ours =
            all.filter(|it| it["path"].as_str().unwrap().starts_with(directory.to_str().unwrap()));
        ours.inspect(|it| assert_eq!([&it["used"], &it["owners"][0]["bytes"]], [128 << 10; 2]))
            .inspect(|it| assert_eq!(it["owners"][0]["state"] == "alive", it["state"] == "alive"))
            .map(|it| it["state"].clone())
            .collect::<Vec<_>>()
    };
    assert!(run(&[]).lines().any(|line| line.contains("alive.")
        && line.contains("1 MiB")
        && line.ends_with("128 KiB")));
    assert_eq!(states(&["--json"]), ["alive", "dead"]);
    assert_eq!(states(&["--json", "--clean"]), ["alive", "removed"]);
    assert_eq!(states(&["--json"]), ["alive"]);
    drop(pool);
    std::fs::remove_dir(directory).unwrap();
}
