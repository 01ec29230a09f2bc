//! Names two properties of the build.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_hooks, thread_sanitizer)");
    let has =
        |key: &str, value: &str| var(key).is_ok_and(|list| list.split(',').any(|it| it == value));
    let is_known_processor =
        ["x86_64", "aarch64"].iter().any(|it| has("CARGO_CFG_TARGET_ARCH", it));
    if is_known_processor && has("CARGO_CFG_TARGET_ENV", "gnu") {
        println!("cargo::rustc-cfg=has_hooks");
    }
    // Stable Rust has no `cfg` of its own for this.
    if has("CARGO_CFG_SANITIZE", "thread") {
        println!("cargo::rustc-cfg=thread_sanitizer");
    }
}
