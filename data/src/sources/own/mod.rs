//! The user's own images or feature vectors, in whatever form they are kept.

mod arrays;
mod class_folders;
mod examples;
mod items;
mod tables;

use std::{
    collections::HashMap,
    fs::DirEntry,
    path::{Path, PathBuf},
};

use kshot_proto::v1::{Data, Source};

pub use examples::Examples;
pub use items::{Content, Item, catalog};
pub use tables::class_name;

use crate::{
    Catalog, DataError, Spool,
    formats::{Format, names, tree::Store},
};

/// The files that an embedding job writes.
pub const VECTORS_FILE: &str = "embeddings.npy";
pub const ITEMS_FILE: &str = "items.jsonl";

/// Fills in the keys of `data` that only its files can tell. What cannot be read here is left for [`open`] to report.
pub fn identify(data: &mut Data) {
    let whole = data.clone();
    *data = in_domain(&whole);
    identify_files(data);
    (data.path, data.domain) = (whole.path, whole.domain);
}

fn identify_files(data: &mut Data) {
    let (None | Some(Source::Folder | Source::Embeddings), Some(path)) =
        (data.source.map(|_| data.source()), &data.path)
    else {
        return;
    };
    let (path, text) = (PathBuf::from(path), |path: PathBuf| path.to_string_lossy().into_owned());
    let holds_vectors = match form(&path) {
        Form::Images => Some(false),
        Form::Embedded => Some(true),
        Form::Arrays(_) => {
            // MNIST's labels are in a file of their own.
            let labels = path.with_file_name(
                path.file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .replace("images", "labels")
                    .replace("idx3", "idx1"),
            );
            data.labels = data
                .labels
                .take()
                .or((Format::of(&path) == Format::Idx && labels != path && labels.exists()).then(|| text(labels)));
            arrays::holds_vectors(data)
        }
        Form::Tables(files) => tables::sort_of(&files[0], data).map(|sort| {
            let sort = if data.source() == Source::Embeddings { tables::Sort::Features } else { sort };
            if sort == tables::Sort::Manifest {
                data.images = data.images.take().or(path.parent().map(|folder| text(folder.to_owned())));
            }
            sort == tables::Sort::Features
        }),
    };
    data.source = data.source.or(holds_vectors.filter(|&vectors| vectors).map(|_| Source::Embeddings.into()));
}

/// With its domain's own file or folder as its path, if there is one whose name is the domain or starts with it.
fn in_domain(data: &Data) -> Data {
    let Some(domain) = data.domain.as_ref().map(|domain| domain.to_lowercase()) else { return data.clone() };
    let entries = || std::fs::read_dir(data.path()).into_iter().flatten().flatten();
    let rest =
        |entry: &DirEntry| Some(entry.file_name().to_string_lossy().to_lowercase().strip_prefix(&domain)?.to_owned());
    let only = |test: fn(String) -> bool| {
        <[_; 1]>::try_from(Vec::from_iter(entries().filter(|entry| rest(entry).is_some_and(test)))).ok()
    };
    match only(|rest| rest.is_empty()).or_else(|| only(|rest| rest.starts_with(['.', '_', '-']))) {
        Some([entry]) => Data { path: Some(entry.path().to_string_lossy().into_owned()), domain: None, ..data.clone() },
        None => data.clone(),
    }
}

pub(crate) fn is_in_folders(data: &Data) -> bool {
    matches!(form(Path::new(in_domain(data).path())), Form::Images)
}

pub fn open(data: &Data, spool: &Spool) -> Result<Catalog, DataError> {
    items(data, spool).and_then(|(items, content)| catalog(items, content, Path::new(data.path())))
}

/// In the order of its file.
pub(crate) fn items(data: &Data, spool: &Spool) -> Result<(Vec<Item>, Content), DataError> {
    let data = &in_domain(data);
    let path = Path::new(data.path());
    let (mut items, content) = match form(path) {
        Form::Images if let Some(domain) = &data.domain => {
            return Err(DataError::unreadable(path, format!("it has no one file or folder for the domain {domain:?}")));
        }
        Form::Images => class_folders::open(Store::new(path, spool))?,
        Form::Embedded => arrays::open_embedded(path)?,
        Form::Arrays(format) => arrays::open(path, format, data)?,
        Form::Tables(files) => tables::open(&files, data, spool)?,
    };
    if data.domain.is_some() && items.iter().all(|item| item.domain.is_none()) {
        return Err(DataError::unreadable(path, "it has no column `domain`"));
    }
    data.class_names.iter().try_for_each(|names| name_classes(&mut items, Path::new(names), data.no_label()))?;
    items.truncate(data.first.map_or(usize::MAX, |first| first as usize));
    match (matches!(content, Content::Vectors(..)), data.source() == Source::Embeddings) {
        (true, false) => {
            Err(DataError::unreadable(path, "it holds feature vectors, so its `source` must be \"embeddings\""))
        }
        (false, true) => {
            Err(DataError::unreadable(path, "it holds images, so its `source` must not be \"embeddings\""))
        }
        _ => Ok((items, content)),
    }
}

/// Each line of the `file` is a number and its name. If they have no numbers, they count from the lowest label, 0 or 1.
fn name_classes(items: &mut [Item], file: &Path, no_label: &str) -> Result<(), DataError> {
    let lines = names::read(file)?;
    let names: HashMap<u64, _> = match names::numbered(&lines) {
        Some(names) => names.into_iter().collect(),
        None if items.iter().any(|item| item.class == "0") => (0..).zip(lines).collect(),
        None if items.iter().any(|item| item.class == lines.len().to_string()) => (1..).zip(lines).collect(),
        None => {
            return Err(DataError::unreadable(
                file,
                "the labels may count from 0 or from 1; start each line with its number",
            ));
        }
    };
    for item in items.iter_mut().filter(|item| !item.class.is_empty() && item.class != no_label) {
        let name = item.class.parse().ok().and_then(|number| names.get(&number));
        item.class = name
            .cloned()
            .ok_or_else(|| DataError::unreadable(file, format!("it has no name for the label {:?}", item.class)))?;
    }
    Ok(())
}

enum Form {
    /// In class folders, loose or in an archive.
    Images,
    /// The output folder of an embedding job.
    Embedded,
    Arrays(Format),
    Tables(Vec<PathBuf>),
}

fn form(path: &Path) -> Form {
    match Format::of(path) {
        Format::Folder if path.join(VECTORS_FILE).exists() => Form::Embedded,
        Format::Folder => tables::parts(path).map_or(Form::Images, Form::Tables),
        Format::Image | Format::Zip | Format::Tar => Form::Images,
        Format::Parquet | Format::Text => Form::Tables(vec![path.to_owned()]),
        format => Form::Arrays(format),
    }
}
