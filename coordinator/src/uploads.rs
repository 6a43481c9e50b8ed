//! Folders that users send, kept under the hash of their contents. Only plain files are ever made.

use std::{
    fs::{self, File},
    io::Write,
    path::{Component, Path, PathBuf},
};

use kshot_proto::v1::{Failure, FilePart};
use tempfile::TempDir;
use tonic::Code;

use crate::Error;

const MAX_BYTES: u64 = 64 << 30;
const MAX_FILES: u64 = 2_000_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DEPTH: usize = 16;

pub fn folder_of(state: &Path, user: &str) -> PathBuf {
    state.join("uploads").join(user)
}

/// No user's name starts with a dot.
fn unfinished(state: &Path) -> PathBuf {
    folder_of(state, ".unfinished")
}

pub fn clear_unfinished(state: &Path) {
    let _ = fs::remove_dir_all(unfinished(state));
}

/// Dropping it removes what has arrived.
pub struct Upload {
    folder: TempDir,
    file: Option<File>,
    hash: blake3::Hasher,
    bytes: u64,
    files: u64,
}

impl Upload {
    pub fn new(state: &Path) -> Result<Self, Error> {
        let parent = unfinished(state);
        let folder =
            fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent)).map_err(Error::file(&parent))?;
        Ok(Self { folder, file: None, hash: blake3::Hasher::new(), bytes: 0, files: 0 })
    }

    pub fn add(&mut self, FilePart { name, bytes }: &FilePart) -> Result<(), Error> {
        (self.bytes, self.files) = (self.bytes + bytes.len() as u64, self.files + u64::from(!name.is_empty()));
        if self.bytes > MAX_BYTES || self.files > MAX_FILES {
            return Err(Error::Refused(
                Code::ResourceExhausted,
                format!("an upload holds at most {} GiB and {MAX_FILES} files", MAX_BYTES >> 30),
            ));
        }
        if !name.is_empty() {
            self.file = Some(self.create(name)?);
        }
        let file = self.file.as_mut().ok_or_else(|| Failure::bad_input("an upload starts with the name of a file"))?;
        self.hash
            .update(&[name.len(), bytes.len()].map(|len| (len as u64).to_le_bytes()).concat())
            .update(name.as_bytes())
            .update(bytes);
        file.write_all(bytes).map_err(Error::file(self.folder.path()))
    }

    fn create(&self, name: &str) -> Result<File, Error> {
        let refuse =
            |problem: String| Failure::bad_input(format!("cannot upload a file called {name:.200?}: {problem}"));
        let parts: Vec<_> = Path::new(name).components().collect();
        if name.len() > MAX_NAME_BYTES
            || parts.len() > MAX_DEPTH
            || !parts.iter().all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(refuse(format!(
                "a name is a path within the folder, of up to {MAX_DEPTH} parts and {MAX_NAME_BYTES} bytes"
            ))
            .into());
        }
        let path = self.folder.path().join(name);
        let created = fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| File::create_new(&path));
        Ok(created.map_err(|error| refuse(error.to_string()))?)
    }

    /// Gives the folder, which is on the disk by then.
    pub fn finish(self, state: &Path, user: &str) -> Result<PathBuf, Error> {
        let parent = folder_of(state, user);
        let path = parent.join(&self.hash.finalize().to_hex()[..32]);
        let keep = || {
            fs::create_dir_all(&parent)?;
            // One call for the whole file system, where one for each of many small files would take minutes.
            rustix::fs::syncfs(File::open(&parent)?)?;
            fs::rename(self.folder.path(), &path).or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
            File::open(&parent)?.sync_all()
        };
        keep().map_err(Error::file(&parent))?;
        Ok(path)
    }
}
