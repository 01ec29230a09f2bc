//! How the shared library is linked.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpindown.so.1");
    // Hooks, fork handlers and threads' destructors point into it for good.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
