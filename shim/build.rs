//! Links the unwinder in, because the binary is mounted into images that may have no `libgcc_s`.

fn main() {
    println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    println!("cargo::rerun-if-changed=build.rs");
}
