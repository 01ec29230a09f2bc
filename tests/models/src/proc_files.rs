//! The parsers of `/proc/self/maps` and of the cgroup files, on what the kernel writes and on damaged copies.

use std::path::PathBuf;

use pindown_hal::{MemoryLimits, parse_mapping};

use crate::Script;

/// `text`, with a few stretches replaced.
fn damaged(text: &[u8], script: &mut Script<'_>) -> Vec<u8> {
    let mut text = text.to_vec();
    for _ in 0..script.below(6) {
        let (start, any) = (script.below(256) % (text.len() + 1), [script.byte()]);
        let end = text.len().min(start + script.below(12));
        let words: [&[u8]; 8] = [b"", b" ", b"\n", b":", b"-", b"18446744073709551615", &any, &any];
        text.splice(start..end, script.one_of(&words).iter().copied());
    }
    text
}

fn check_mapping(script: &mut Script<'_>) {
    let (start, len) = (script.below(256) << script.below(40) << 12, (1 + script.below(256)) << 12);
    let (rights, inode) =
        (script.one_of(&["rw-p", "r--s", "---p", "r-xp"]), script.one_of(&[0, 7, u64::MAX]));
    let name: &[u8] = script.one_of(&[&b""[..], b"[heap]", b"/a b (deleted)", b"/\xff-1 rw-p"]);
    let head =
        format!("{start:x}-{:x} {rights} 00001000 00:{:02x} {inode}    ", start + len, inode % 5);
    let line = [head.as_bytes(), name, b"\n"].concat();
    let (mapping, found) = parse_mapping(&line).unwrap();
    assert_eq!((mapping.span.start(), mapping.span.len(), found), (start, len, name));
    assert_eq!(mapping.is_private, inode == 0 && rights.ends_with('p'));
    assert_eq!(mapping.is_accessible, rights != "---p");
    let _ = parse_mapping(&damaged(&line, script));
}

fn check_cgroups(script: &mut Script<'_>) {
    let (group, system, field) = script.one_of(&[
        ("0::/job/step\n", "cgroup2 cgroup2 rw", "active_file"),
        ("3:cpu,memory:/job/step\n0::/other\n", "cgroup cgroup rw,cpu,memory", "total_active_file"),
    ]);
    let (root, below) =
        script.one_of(&[("/", &["job/step", "job", ""][..]), ("/job", &["step", ""])]);
    let mounts = format!(
        "20 1 0:5 / /tmp rw - tmpfs tmpfs rw\n30 20 0:26 {root} /groups rw shared:4 - {system}\n"
    );
    let statistics = format!("anon 1\n{field} 4096\n{field} 100\n");
    let files = [group, &mounts, &statistics].map(str::as_bytes);
    let directories = below.iter().map(|it| PathBuf::from("/groups").join(it)).collect();
    assert_eq!(MemoryLimits::parse(files), Some((directories, 4196)));
    let files = files.map(|it| damaged(it, script));
    let _ = MemoryLimits::parse(files.each_ref().map(Vec::as_slice));
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let _ = (
        parse_mapping(bytes),
        MemoryLimits::parse([b"0::/", bytes, bytes]),
        MemoryLimits::parse([bytes; 3]),
    );
    let mut script = Script(bytes);
    check_mapping(&mut script);
    check_cgroups(&mut script);
}
