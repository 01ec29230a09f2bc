//! `include/pindown.h` says what the library does.

use std::{env, fs};

use pindown::{Access, SegmentDescriptor};

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut bytes = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src("src/lib.rs")
        .generate()
        .unwrap()
        .write(&mut bytes);
    let mut header = String::from_utf8(bytes).unwrap();
    // Rust shares a handle by a constant reference, which would mean "unchanged" in C.
    for handle in
        ["pindown", "pindown_pool", "pindown_registration", "pindown_shared", "pindown_symmetric"]
    {
        header = header.replace(&format!("const struct {handle} *"), &format!("struct {handle} *"));
        header = header.replace(&format!("const {handle} *"), &format!("{handle} *"));
    }
    let header = header
        .replace("struct pindown", "pindown")
        .replace("typedef pindown", "typedef struct pindown");
    let foreign = ["ibv_pd", "fi_info", "fid_domain", "fid_ep"].iter();
    let header = foreign
        .fold(header, |all, it| all.replace(&format!(" {it} *"), &format!(" struct {it} *")));
    let header = header.replace("struct struct", "struct");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write("include/pindown.h", &header).unwrap();
    }
    assert!(
        fs::read_to_string("include/pindown.h").unwrap() == header,
        "run this again with UPDATE_HEADER=1"
    );

    let rights = Access::all()
        .iter_names()
        .map(|(name, right)| format!("#define PINDOWN_{name} {}u\n", right.bits()));
    let size =
        format!("#define PINDOWN_DESCRIPTOR_SIZE {}\n", 2 * SegmentDescriptor::MAX_BYTES + 1);
    let version = ["MAJOR", "MINOR", "PATCH"].into_iter().zip(env!("CARGO_PKG_VERSION").split('.'));
    let version =
        version.map(|(part, number)| format!("#define PINDOWN_VERSION_{part} {number}\n"));
    assert!(rights.chain([size]).chain(version).all(|line| header.contains(&line)));
}
