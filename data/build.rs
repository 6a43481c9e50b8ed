//! Computes the digest that keys the cache of decoded images.

fn main() -> std::io::Result<()> {
    kshot_digest::emit_build_digest(&["data"])
}
