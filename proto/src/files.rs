//! Files as a stream of parts.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use tokio::sync::mpsc::{self, Sender};
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    CHUNK_BYTES,
    v1::{Failure, FilePart},
};

/// Reads each file, under the name beside it, only as fast as its parts are taken. A failure ends the stream.
pub fn read(files: Vec<(PathBuf, String)>) -> ReceiverStream<Result<FilePart, Failure>> {
    let (sender, receiver) = mpsc::channel(8);
    tokio::task::spawn_blocking(move || {
        for (path, name) in files {
            if let Err(error) = send(&path, name, &sender) {
                return drop(
                    sender.blocking_send(Err(Failure::bad_input(format!("cannot read {}: {error}", path.display())))),
                );
            }
        }
    });
    ReceiverStream::new(receiver)
}

fn send(path: &Path, mut name: String, sender: &Sender<Result<FilePart, Failure>>) -> io::Result<()> {
    let file = File::open(path)?;
    loop {
        let mut bytes = Vec::new();
        let last = (&file).take(CHUNK_BYTES as u64).read_to_end(&mut bytes)? < CHUNK_BYTES;
        let part = FilePart { name: std::mem::take(&mut name), bytes: bytes.into() };
        sender.blocking_send(Ok(part)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        if last {
            return Ok(());
        }
    }
}
