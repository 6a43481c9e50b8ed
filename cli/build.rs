//! Builds the job files of `presets/` into the program.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=../presets");
    let mut presets = Vec::new();
    for entry in fs::read_dir("../presets")? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".toml") {
            presets.push((name.to_owned(), fs::read_to_string(entry.path())?));
        }
    }
    presets.sort();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("presets.rs"), format!("&{presets:?}"))?)
}
