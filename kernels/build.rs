//! Compiles the shim, and tells the crates above how to link libtorch.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let shims = ["src/shim.cpp", "src/cuda/shim.cpp"];
    shims.iter().for_each(|shim| println!("cargo:rerun-if-changed={shim}"));
    let lib = PathBuf::from(env::var("DEP_TCH_LIBTORCH_LIB")?).canonicalize()?;
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(2).flag("-isystem").flag(lib.join("../include")).files(shims);
    // Where pip puts CUDA's headers. torch brings all but `crt`, which requirements.txt adds.
    let headers = lib.join("../../nvidia/cu13/include");
    if lib.join("libtorch_cuda.so").exists() && headers.exists() {
        build.define("KSHOT_CUDA", None).flag("-isystem").flag(headers);
    } else {
        build.flag("-Wno-unused-parameter");
    }
    build.compile("kshot_shim");

    // The absolute run path serves executables wherever Cargo puts them. The relative one serves `target/release` after
    // the checkout has moved. `--no-as-needed` keeps libtorch_cuda, which registers itself on load and has no caller.
    let run_path = format!("{}:$ORIGIN/../../.venv/libtorch/lib", lib.display());
    let argument = format!("-Wl,-rpath,{run_path},--no-as-needed,-ltorch,--as-needed");
    println!("cargo:rustc-link-arg={argument}");
    println!("cargo:link_arg={argument}");
    Ok(())
}
