//! Settings, `doctor` and the manners of the command, as a user meets them.

use std::process::{Command, Output, Stdio};
use std::{env, fs, io};

use serde_json::Value;

fn pindown(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_pindown"))
        .args(arguments)
        .env_clear()
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

/// Runs `pindown settings --json` with a file of `bytes`.
fn settings(bytes: &[u8], arguments: &[&str], variables: &[(&str, &str)]) -> Result<Value, String> {
    let path = env::temp_dir().join(format!(
        "pindown {} {:?}.toml",
        std::process::id(),
        std::thread::current().id()
    ));
    fs::write(&path, bytes).unwrap();
    let variables = [&[("PINDOWN_CONFIG", path.to_str().unwrap())], variables].concat();
    let output = pindown(&[&["settings", "--json"], arguments].concat(), &variables);
    fs::remove_file(&path).unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

/// The value and the origin of `name`.
fn of<'r>(report: &'r Value, name: &str) -> [&'r str; 2] {
    let setting =
        report["settings"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    ["value", "origin"].map(|field| setting[field].as_str().unwrap())
}

#[test]
fn code_overrides_variables_which_override_the_file() {
    let file = b"min_size = 1\nmax_size = 1\nper_peer_size = 1";
    let variables =
        [("PINDOWN_MAX_SIZE", "2"), ("PINDOWN_PER_PEER_SIZE", "2"), ("PINDOWN_MIN_SIZE", " ")];
    let report = settings(file, &["--set", "per_peer_size=3"], &variables).unwrap();
    let found = ["timeout", "min_size", "max_size", "per_peer_size"].map(|name| of(&report, name));
    assert_eq!(found, [["auto", "default"], ["1", "file"], ["2", "variable"], ["3", "code"]]);
    assert_eq!(
        of(&settings(file, &["--config", "/dev/null"], &[]).unwrap(), "min_size"),
        ["128 MiB", "default"]
    );
}

#[test]
fn flags_before_and_after_the_command_both_count() {
    let output =
        pindown(&["--set", "min_size=1", "settings", "--json", "--set", "max_size=2"], &[]);
    let report = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(["min_size", "max_size"].map(|name| of(&report, name)[0]), ["1", "2"]);
}

#[test]
fn values_and_files_are_read_as_people_write_them() {
    let text = "\u{FEFF}# Tuning\r\nmax_bytes = ' 512 MiB '\r\nMIN-SIZE = '1.5G'\r\nmax_size = 'Unlimited'\r\n\
        fragment_size = 0x1000\r\nwiden_rights = 'TRUE'\r\nuse_mem_hooks = -1\r\ncheck_leases = 'yes'\r\ntimeout = 0.5";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        let report = settings(bytes, &["--set", "device=a, b ,job=j"], &[]).unwrap();
        let names = "max_bytes min_size max_size fragment_size widen_rights use_mem_hooks check_leases timeout device";
        let values: Vec<_> = names.split(' ').map(|name| of(&report, name)[0]).collect();
        assert_eq!(
            values,
            ["512 MiB", "1536 MiB", "unlimited", "4 KiB", "on", "auto", "on", "0.5 s", "a, b"]
        );
    }
}

#[test]
fn every_open_mpi_name_works_and_our_own_wins() {
    let aliases = [
        ("mpi_leave_pinned", "leave_pinned"),
        ("mpi_leave_pinned_pipeline", "leave_pinned_pipeline"),
        ("pml_ob1_leave_pinned_pipeline", "leave_pinned_pipeline"),
        ("mpool_base_use_mem_hooks", "use_mem_hooks"),
        ("mpool_base_disable_sbrk", "disable_sbrk"),
        ("mpool_sm_allocator", "allocator"),
        ("mpool_sm_min_size", "min_size"),
        ("mpool_sm_max_size", "max_size"),
        ("mpool_sm_per_peer_size", "per_peer_size"),
        ("opal_verbs_want_fork_support", "fork_support"),
        ("sshmem_base_start_address", "start_address"),
        ("sshmem_sysv_use_hp", "use_hugepages"),
        ("sshmem_verbs_shared_mr", "shared_mr"),
        ("sshmem_verbs_hca_name", "hca_name"),
        ("mpi_show_mpi_alloc_mem_leaks", "show_leaks"),
        ("mpool_use_mem_hooks", "use_mem_hooks"),
        ("mpool_disable_sbrk", "disable_sbrk"),
        ("btl_openib_want_fork_support", "fork_support"),
    ];
    for (index, (alias, name)) in aliases.into_iter().enumerate() {
        let report =
            settings(b"", &[], &[(&format!("PINDOWN_{}", alias.to_uppercase()), "1")]).unwrap();
        assert!(matches!(of(&report, name), ["on" | "1" | "0x1", "variable"]), "{alias}");
        assert_eq!(report["warnings"].to_string().contains("deprecated"), index >= 15, "{alias}");
        let report = settings(b"", &["--set", &format!("{name}=0,{alias}=1")], &[]).unwrap();
        assert!(matches!(of(&report, name)[0], "off" | "0" | "0x0"), "{alias}");
    }
}

#[test]
fn openshmem_gives_the_symmetric_size() {
    let variables = [
        ("SMA_SYMMETRIC_SIZE", "20kk"),
        ("SHMEM_SYMMETRIC_SIZE", ".5M"),
        ("PINDOWN_SYMMETRIC_SIZE", "1g"),
    ];
    let size = |count: usize| {
        of(&settings(b"", &[], &variables[..count]).unwrap(), "symmetric_size")[0].to_owned()
    };
    assert_eq!([0, 1, 2, 3].map(size), ["256 MiB", "20 KiB", "512 KiB", "1 GiB"]);
    assert!(
        settings(b"", &[], &[("SHMEM_SYMMETRIC_SIZE", "big")])
            .unwrap_err()
            .contains("SHMEM_SYMMETRIC_SIZE")
    );
}

#[test]
fn a_mistake_is_named_with_its_source_and_its_remedy() {
    let cases: [(&[u8], &[&str]); 11] = [
        (b"leave_pined = 1", &["did you mean leave_pinned", ".toml"]),
        (b"monitor = 'radar'", &["monitor cannot be \"radar\"", ".toml", "userfaultfd, hooks"]),
        (b"colour = 1", &["no setting is named", "pindown settings lists them"]),
        (b"\nmax_bytes 512m", &["line 2", "name = value"]),
        (b"rails = 1\nrails = 2", &["line 2", "each name once"]),
        (b"job = \"open", &["line 1"]),
        (b"max_bytes = 5.0", &["max_bytes cannot be", "at least 4096"]),
        (b"max_bytes = 0", &["at least 4096"]),
        (b"[pindown]\nrails = 2", &["no section"]),
        (b"rails = 1.5", &["whole number"]),
        (&[b'#'; (1 << 20) + 1], &["over 1 MiB"]),
    ];
    for (file, expected) in cases {
        let error = settings(file, &[], &[]).unwrap_err();
        assert!(expected.iter().all(|words| error.contains(words)), "{error}");
    }
    assert!(settings(b"", &["--config", "/dev/zero"], &[]).unwrap_err().contains("over 1 MiB"));
    assert!(
        settings(b"", &[], &[("PINDOWN_MAX_BYTES", "-3")])
            .unwrap_err()
            .contains("variable PINDOWN_MAX_BYTES")
    );
    assert!(
        settings(b"", &[], &[("PINDOWN_MONITR", "x")]).unwrap()["warnings"]
            .to_string()
            .contains("did you mean monitor")
    );
}

#[test]
fn a_value_needs_no_quotes() {
    let file = "# The cluster's nodes\r\nmonitor = hooks\r\nmax_bytes=1.5 GiB  # it's enough\r\n\
                device = mlx5_0:1,mlx5_1\nPINDOWN_REPORT = ./a=b/%p.json\nwiden_rights = y\njob =\n\
                max_regions = 0x1_0\nlog_file = \"a\\u00e9 # b\"\nfragment_size = 1e6\ntimeout = 2 min";
    let report = settings(file.as_bytes(), &[], &[]).unwrap();
    let expected = [
        ("monitor", "hooks"),
        ("max_bytes", "1536 MiB"),
        ("device", "mlx5_0:1,mlx5_1"),
        ("report", "./a=b/%p.json"),
        ("widen_rights", "on"),
        ("job", "auto"),
        ("max_regions", "16"),
        ("log_file", "aé # b"),
        ("fragment_size", "1000000"),
        ("timeout", "120 s"),
    ];
    assert_eq!(expected.map(|(name, _)| (name, of(&report, name)[0])), expected);
}

#[test]
fn the_reference_page_is_current() {
    let table = String::from_utf8(pindown(&["settings", "--reference"], &[]).stdout).unwrap();
    let page =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md")).unwrap();
    assert!(
        table.len() > 1000 && page.ends_with(&table),
        "end docs/settings.md with `pindown settings --reference`"
    );
}

#[test]
fn the_doctor_covers_each_topic_and_has_a_fix_for_all_that_is_wrong() {
    let output = pindown(
        &["doctor", "--json", "--set", "monitor=none,shared_size=99t"],
        &[("RDMAV_FORK_SAFE", "1")],
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().all(|it| (it["status"] == "ok") == it["fix"].is_null()));
    let status = |topic: &str| {
        findings.iter().find(|it| it["topic"].as_str().unwrap().starts_with(topic)).unwrap()["status"].clone()
    };
    for topic in [
        "device",
        "backend verbs",
        "backend io_uring",
        "monitor layered",
        "monitor hooks",
        "selected monitor",
        "memlock",
        "huge",
        "SysV",
        "vm.max_map_count",
    ] {
        assert!(status(topic).is_string());
    }
    assert_eq!(
        ["settings", "shm space", "fork", "shared pools"].map(status),
        ["problem", "problem", "note", "ok"]
    );
}

#[test]
fn colour_gives_way_to_no_color_and_a_closed_pipe_is_no_failure() {
    let is_coloured = |variables| pindown(&["doctor"], variables).stdout.contains(&0x1B);
    assert!(
        is_coloured(&[("CLICOLOR_FORCE", "1")])
            && !is_coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")])
    );
    assert!(
        String::from_utf8(pindown(&["completions", "bash"], &[]).stdout)
            .unwrap()
            .contains("--clean")
    );
    for arguments in
        [&["doctor"][..], &["settings"], &["segments"], &["completions", "zsh"], &["--help"]]
    {
        let closed = io::pipe().unwrap().1;
        let output = Command::new(env!("CARGO_BIN_EXE_pindown"))
            .args(arguments)
            .stdout(closed)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments:?}: {output:?}");
    }
}
