//! Links for the host's target, but with no C runtime and at a fixed address.

fn main() {
    let script = concat!("-T", env!("CARGO_MANIFEST_DIR"), "/kernel.ld");
    for argument in [
        "-nostartfiles",
        "-nostdlib",
        "-static",
        "-no-pie",
        "-Wl,--build-id=none,-z,norelro",
        script,
    ] {
        println!("cargo::rustc-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=kernel.ld");
}
