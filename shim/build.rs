//! Links the binary for a quick start, since it is the first process of every container.

fn main() {
    // A fixed address spares the loader some 10,000 relocations and the pages that they dirty.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    // The unwinder is linked in, so that libgcc_s need not be loaded.
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    println!("cargo::rerun-if-changed=build.rs");
}
