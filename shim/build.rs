//! Links the binary for a quick start, since it is the first process of every container.

use std::env;

fn main() {
    let variable = |name| env::var(name).unwrap_or_default();
    // A fixed address spares the loader some 10,000 relocations and the pages that they dirty.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    // The unwinder is linked in, so that libgcc_s need not be loaded.
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    // packaging/order-code says why. Linkers such as mold read no such script.
    if variable("PROFILE") == "release" && !variable("CARGO_ENCODED_RUSTFLAGS").contains("fuse-ld")
    {
        println!("cargo::rustc-link-arg-bins=-T{}/start.ld", variable("CARGO_MANIFEST_DIR"));
    }
    println!("cargo::rerun-if-changed=start.ld");
}
