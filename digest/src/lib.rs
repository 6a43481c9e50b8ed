//! Identifies a build by what can change its results: the sources, the locked dependencies and the compiler.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::Path,
    process::Command,
};

use walkdir::WalkDir;

/// Sets `env!("BUILD_DIGEST")` for the crate whose build script calls this. `crates` are directories of the workspace.
pub fn emit_build_digest(crates: &[&str]) -> io::Result<()> {
    let mut paths: Vec<_> = crates.iter().map(|name| format!("{name}/src")).collect();
    paths.extend(["Cargo.toml".to_owned(), "Cargo.lock".to_owned()]);
    for path in &paths {
        println!("cargo::rerun-if-changed=../{path}");
    }

    let mut hasher = DefaultHasher::new();
    hash_files(Path::new(".."), &paths, &mut hasher)?;
    let compiler = env::var_os("RUSTC").expect("Cargo sets RUSTC for build scripts");
    Command::new(compiler).args(["--version", "--verbose"]).output()?.stdout.hash(&mut hasher);
    ["TARGET", "CARGO_ENCODED_RUSTFLAGS"].map(env::var_os).hash(&mut hasher);
    println!("cargo::rustc-env=BUILD_DIGEST={:016x}", hasher.finish());
    Ok(())
}

/// Hashes the relative name and the content of each file under `paths`. Hidden files, such as an editor's, are skipped.
fn hash_files(root: &Path, paths: &[String], hasher: &mut impl Hasher) -> io::Result<()> {
    for path in paths {
        for entry in WalkDir::new(root.join(path)).sort_by_file_name() {
            let entry = entry?;
            if entry.file_type().is_file() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
                entry.path().strip_prefix(root).expect("the walk starts under the root").hash(hasher);
                fs::read(entry.path())?.hash(hasher);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_digest(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("src/conv")).unwrap();
        for (name, content) in files {
            fs::write(root.path().join(name), content).unwrap();
        }
        let mut hasher = DefaultHasher::new();
        hash_files(root.path(), &["src".to_owned()], &mut hasher).unwrap();
        hasher.finish()
    }

    #[test]
    fn digest_depends_on_the_sources_and_not_on_the_checkout() {
        let kernel = ("src/conv/kernel.cu", "a + b");
        let expected = compute_digest(&[kernel]);
        assert_eq!(compute_digest(&[kernel, ("README.md", "text"), ("src/.lib.rs.swp", "text")]), expected);
        assert_ne!(compute_digest(&[("src/conv/kernel.cu", "b + a")]), expected);
        assert_ne!(compute_digest(&[("src/kernel.cu", "a + b")]), expected);
    }
}
