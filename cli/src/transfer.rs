//! Sending a job's inputs to a coordinator, and bringing its outputs back.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use kshot_data::{Spool, formats::tree::tidy, sources};
use kshot_jobs::MODEL_FILE;
use kshot_proto::{
    files,
    spec::{Draft, Spec},
    v1::{Failure, FetchOutputsRequest, FilePart, UploadRequest},
};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use walkdir::WalkDir;

use crate::client::Client;

/// Uploads everything that `spec` names, and gives the spec that names the copies.
pub async fn upload_inputs(client: &Client, spec: &Spec) -> Result<Spec, Failure> {
    let mut draft = Draft::from_message(spec.message());
    for (key, path) in spec.paths() {
        let mut files = list(&path)?;
        let mut message = spec.message().clone();
        let table = message.sets().find(|(own, _)| format!("{own}.images") == key);
        // By default that is the table's own folder, which may hold anything else too.
        if let Some((_, data)) = table.filter(|_| path.is_dir()) {
            let catalog = sources::open(data, &Spool::new(&std::env::temp_dir()))?;
            let named: HashSet<_> = (0..catalog.image_count()).map(|image| tidy(&catalog.image_name(image))).collect();
            files.retain(|(_, name)| named.contains(&tidy(name)));
        }
        kshot_monitor::remark(format!("uploading {} files of {}", files.len(), path.display()));
        let single = path.is_file().then(|| files[0].1.clone());
        let folder = PathBuf::from(upload(client, files).await?);
        let copy = single.map_or(folder.clone(), |name| folder.join(name));
        draft.put(&key, json!(copy), Path::new("/"))?;
    }
    Ok(Spec::resolve(draft.into_message())?)
}

/// Each file at or under `path`, with its name in the upload. Hidden ones stay here, as does the state of a run.
fn list(path: &Path) -> Result<Vec<(PathBuf, String)>, Failure> {
    let root = if path.is_file() { path.parent().unwrap_or(path) } else { path };
    let depth = if path.join(MODEL_FILE).exists() { 1 } else { usize::MAX };
    let entries = WalkDir::new(path).max_depth(depth).follow_links(true).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in
        entries.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.'))
    {
        let entry = entry.map_err(|error| Failure::bad_input(format!("cannot upload {}: {error}", path.display())))?;
        if entry.file_type().is_file() {
            let name = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_string_lossy().into_owned();
            files.push((entry.into_path(), name));
        }
    }
    Ok(files)
}

async fn upload(client: &Client, files: Vec<(PathBuf, String)>) -> Result<String, Failure> {
    let (mut jobs, (sender, receiver)) = (client.jobs(), mpsc::channel(8));
    let feed = async {
        let mut parts = files::read(files);
        while let Some(part) = parts.next().await {
            if sender.send(UploadRequest { part: Some(part?) }).await.is_err() {
                break;
            }
        }
        drop(sender);
        Ok(())
    };
    let call = async { client.answer(jobs.upload(ReceiverStream::new(receiver)).await) };
    Ok(tokio::try_join!(feed, call)?.1.path)
}

/// Copies the outputs that are `wanted` into `folder`, where it replaces no file by a different one. Gives their paths.
pub async fn fetch_outputs(
    client: &Client,
    wanted: FetchOutputsRequest,
    folder: &Path,
) -> Result<Vec<PathBuf>, Failure> {
    let unwritable =
        |error: std::io::Error| Failure::internal(format!("cannot write to {}: {error}", folder.display()));
    let mut parts = client.answer(client.jobs().fetch_outputs(wanted).await)?;
    fs::create_dir_all(folder).map_err(unwritable)?;
    let mut files: Vec<(PathBuf, NamedTempFile)> = Vec::new();
    while let Some(next) = parts.message().await.map_err(|status| client.failure(&status))? {
        let FilePart { name, bytes } = next.part.unwrap_or_default();
        if let Some(name) = Path::new(&name).file_name() {
            let readable = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            files.push((
                folder.join(name),
                tempfile::Builder::new().permissions(readable).tempfile_in(folder).map_err(unwritable)?,
            ));
        }
        files.last_mut().map_or(Ok(()), |(_, file)| file.write_all(&bytes)).map_err(unwritable)?;
    }
    if let Some((path, _)) =
        files.iter().find(|(path, file)| path.exists() && fs::read(path).ok() != fs::read(file).ok())
    {
        return Err(Failure::bad_input(format!(
            "{} exists and is another file; choose another `--out`",
            path.display()
        )));
    }
    files
        .into_iter()
        .map(|(path, file)| file.persist(&path).map(|_| path).map_err(|error| unwritable(error.error)))
        .collect()
}
