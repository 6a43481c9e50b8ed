//! Making secrets, and writing them where only this user can read them.

use std::{io::Write, path::Path};

use kshot_proto::v1::Failure;

use crate::Error;

/// That many bytes from the system's generator, in hexadecimal.
pub fn random(bytes: usize) -> Result<String, Error> {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).map_err(Failure::internal)?;
    Ok(hex::encode(buffer))
}

/// Whole or not at all. A temporary file has the mode 600 from the start.
pub fn write(path: &Path, secret: &str) -> Result<(), Error> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        writeln!(file, "{}", secret.trim_end())?;
        file.persist(path)?.sync_all()
    };
    write().map_err(Error::file(path))
}
