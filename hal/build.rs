//! Tells the crate whether ThreadSanitizer instruments it, which stable Rust has no `cfg` for.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(thread_sanitizer)");
    if std::env::var("CARGO_CFG_SANITIZE").is_ok_and(|list| list.contains("thread")) {
        println!("cargo::rustc-cfg=thread_sanitizer");
    }
}
