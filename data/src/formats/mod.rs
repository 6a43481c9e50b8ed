//! The kinds of file that users keep data in. Nothing here knows of classes or jobs.

pub mod array;
pub mod array_files;
mod matlab;
pub mod names;
pub mod parquet;
pub mod table;
pub mod text;
pub(crate) mod tiff;
pub mod tree;
pub mod words;

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::Path,
};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;

/// Why a file cannot be read. Its caller adds the file's name.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A table or a file of arrays is held in memory.
pub const MAX_TABLE_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folder,
    Image,
    Zip,
    Tar,
    Parquet,
    Npy,
    Npz,
    Safetensors,
    Matlab,
    Idx,
    Text,
}

impl Format {
    /// By its name, less any `.gz`. Text has too many extensions to list.
    pub fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = name.trim_end_matches(".gz");
        match name.rsplit('.').next().unwrap_or_default() {
            _ if path.is_dir() => Self::Folder,
            _ if tree::is_image(name) => Self::Image,
            "zip" => Self::Zip,
            "tar" | "tgz" => Self::Tar,
            "parquet" | "pq" => Self::Parquet,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "safetensors" => Self::Safetensors,
            "mat" => Self::Matlab,
            last if last == "idx" || last.ends_with("-ubyte") => Self::Idx,
            _ => Self::Text,
        }
    }
}

/// The most that `packed` bytes may expand to. Real data stays far below it, and a decompression bomb reaches it soon.
pub fn most_expanded(packed: u64) -> u64 {
    packed.saturating_mul(200).max(256 << 20)
}

pub fn too_large(limit: u64) -> Cause {
    format!("it holds more than its limit of {} MiB; unpack it or split it", limit >> 20).into()
}

/// All of `reader`, unless that is more than `limit`.
pub fn read_at_most(reader: impl Read, limit: u64) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    reader.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { Err(too_large(limit)) } else { Ok(bytes) }
}

/// The same for a stream that can `start` again. A long one is measured before it is kept, so refusing it takes little memory.
pub fn expand<R: Read>(mut start: impl FnMut() -> Result<R, Cause>, limit: u64) -> Result<Vec<u8>, Cause> {
    const UNMEASURED: u64 = 64 << 20;
    let (mut reader, mut bytes) = (start()?.take(limit + 1), Vec::new());
    (&mut reader).take(UNMEASURED).read_to_end(&mut bytes)?;
    let size = bytes.len() as u64 + io::copy(&mut reader, &mut io::sink())?;
    if size > limit {
        return Err(too_large(limit));
    }
    if size > UNMEASURED {
        bytes.clear();
        bytes.try_reserve_exact(size as usize)?;
        start()?.take(size).read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// The file, through gzip if its name says so, and the most bytes that it may give.
pub fn open(path: &Path) -> Result<(Box<dyn Read>, u64), Cause> {
    let file = File::open(path)?;
    let (size, file) = (file.metadata()?.len(), BufReader::new(file));
    let gzipped = path.extension().is_some_and(|end| ["gz", "tgz"].iter().any(|known| end.eq_ignore_ascii_case(known)));
    Ok(if gzipped { (Box::new(MultiGzDecoder::new(file)), most_expanded(size)) } else { (Box::new(file), size) })
}

/// The whole of a table or of a file of arrays.
pub fn read(path: &Path) -> Result<Bytes, Cause> {
    let ((_, limit), size) = (open(path)?, path.metadata()?.len());
    if size > MAX_TABLE_BYTES {
        return Err(too_large(MAX_TABLE_BYTES));
    }
    let expanded = || expand(|| Ok(open(path)?.0), limit.min(MAX_TABLE_BYTES));
    Ok(if limit == size { std::fs::read(path)? } else { expanded()? }.into())
}
