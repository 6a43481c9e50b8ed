//! Checks and settings of the libtorch that the program has loaded.

unsafe extern "C" {
    safe fn kshot_built_against() -> u64;
    safe fn kshot_exact_cudnn();
    safe fn aoti_torch_abi_version() -> u64;
}

/// The release of the loaded libtorch, or what to do if it is not the one that kshot was built against.
pub fn version() -> Result<String, String> {
    let [built, loaded] = [kshot_built_against(), aoti_torch_abi_version()].map(|version| {
        let [major, minor, patch, ..] = version.to_be_bytes();
        format!("{major}.{minor}.{patch}")
    });
    if built == loaded {
        return Ok(loaded);
    }
    Err(format!(
        "this program needs libtorch {built} and has loaded {loaded}; \
         point LD_LIBRARY_PATH at the torch/lib folder of `pip install torch=={built}`"
    ))
}

/// Makes cuDNN repeatable, and keeps it from rounding float32 to TF32 as it does by default.
pub fn use_exact_cudnn() {
    kshot_exact_cudnn();
}
