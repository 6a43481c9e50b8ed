//! The folder that a finished job leaves.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use kshot_jobs::{JOB_FILE, RESULT_FILE};
use kshot_proto::{document::to_json, spec::Spec, v1::JobResult};

use crate::{Error, INSPECTION_FILE};

pub const REPORT_FILE: &str = "report.html";

/// Writes each file whole or not at all, and the result last: where that exists, the rest belongs to it.
pub fn write(folder: &Path, spec: &Spec, result: &JobResult, files: &[(String, Vec<u8>)]) -> Result<(), Error> {
    let last = [
        (JOB_FILE.into(), spec.to_toml().into_bytes()),
        (RESULT_FILE.into(), format!("{:#}\n", to_json(result)).into_bytes()),
    ];
    let files = Vec::from_iter(files.iter().chain(&last));
    let partial = |name: &str| folder.join(format!(".{name}.partial"));
    let write_all = || {
        fs::create_dir_all(folder)?;
        for (name, bytes) in &files {
            let mut file = File::create(partial(name))?;
            file.write_all(bytes)?;
            file.sync_all()?;
        }
        if let Some(name) = result.few_label.as_ref().and_then(|summary| summary.to_label.as_ref()) {
            set_aside(&folder.join(name), &partial(name))?;
        }
        // An inspection is of the model that is about to go.
        [RESULT_FILE, INSPECTION_FILE]
            .map(|name| folder.join(name))
            .iter()
            .filter(|old| old.exists())
            .try_for_each(fs::remove_file)?;
        files.iter().try_for_each(|(name, _)| fs::rename(partial(name), folder.join(name)))?;
        File::open(folder)?.sync_all()
    };
    write_all().map_err(Error::file(folder))
}

/// Writes one more file, whole or not at all.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let partial = path.with_file_name(".replacement.partial");
    fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path)).map_err(Error::file(path))
}

/// A list that is to be filled in may have been, even while the job ran. So it is kept unless the `new` one is the same.
fn set_aside(old: &Path, new: &Path) -> io::Result<()> {
    if !old.exists() || fs::read(old)? == fs::read(new)? {
        return Ok(());
    }
    let mut copies = (1..).map(|number| old.with_extension(format!("earlier-{number}.csv")));
    fs::rename(old, copies.find(|copy| !copy.exists()).expect("some number is free"))
}

/// The names of the files in a job's `folder`, with the result last.
pub fn list(folder: &Path) -> Result<Vec<String>, Error> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let names = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect());
    let mut names: Vec<String> = names.map_err(Error::file(folder))?;
    names.retain(|name| !name.starts_with('.') && folder.join(name).is_file());
    names.sort_by_key(|name| (name == RESULT_FILE, name.clone()));
    Ok(names)
}
