//! Computes the digest in the worker's numeric class, and links libtorch as `kernels/build.rs` specifies.

fn main() -> std::io::Result<()> {
    // Cargo passes a link argument only to the package that emits it.
    println!("cargo:rustc-link-arg={}", std::env::var("DEP_KSHOT_SHIM_LINK_ARG").expect("kshot-kernels sets it"));
    kshot_digest::emit_build_digest(&["data", "jobs", "kernels", "learn", "proto", "worker"])
}
