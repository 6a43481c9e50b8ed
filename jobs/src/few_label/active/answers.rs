//! The files `round-NNN.csv`, which go out with their labels blank and come back filled in.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use kshot_data::{
    formats::{self, table::Role, text, tree::composed},
    refuse_misspellings,
    sources::own::class_name,
};
use kshot_proto::v1::Failure;

use crate::{few_label::set::Set, pretrained::unusable, script::Result};

pub fn file_name(round: u32) -> String {
    format!("round-{round:03}.csv")
}

pub fn blank(pool: &Set, rows: &[u32]) -> String {
    let line = |&row: &u32| [pool.catalog.image_name(row as usize), String::new()];
    text::write([["input", "label"].map(str::to_owned)].into_iter().chain(rows.iter().map(line)))
}

/// Gives `pool` the labels in `folder`, and gives the number of the next round. That follows every round of which
/// some row has got a label, there or in the data itself.
pub fn take(pool: &mut Set, folder: Option<&str>) -> Result<u32> {
    let mut rows = HashMap::new();
    for row in 0..pool.labels.len() {
        if rows.insert(key(pool, row), row).is_some() {
            let name = pool.catalog.image_name(row);
            return Err(pool.refuse(format!("has two rows called {name:?}, so a label could not say which is meant")));
        }
    }
    let mut labels =
        Vec::from_iter(pool.labels.iter().map(|label| label.map(|own| pool.classes[own as usize].clone())));
    let mut classes = BTreeSet::from_iter(pool.classes.iter().cloned());
    let mut last = 0;
    for (path, round) in folder.map(files).unwrap_or_default() {
        for (input, label) in read(&path)? {
            let refuse = |problem: String| Err(unusable(&path, problem));
            let row = rows.get(&text::inert(input.clone()));
            if label.is_some() || row.is_none_or(|&row| labels[row].is_some()) {
                last = round.max(last);
            }
            let Some(label) = label else { continue };
            let Some(&row) = row else {
                return refuse(format!(
                    "it labels {input:?}, which `data` does not have; if that has moved, delete its line"
                ));
            };
            if classes.insert(label.clone()) {
                refuse_misspellings(&classes).map_err(|cause| unusable(&path, cause))?;
            }
            if let Some(other) = labels[row].replace(label.clone()).filter(|other| *other != label) {
                return refuse(format!("it labels {input:?} as {label:?}, which elsewhere is {other:?}"));
            }
        }
    }
    pool.classes = classes.into_iter().collect();
    pool.labels = labels.iter().map(|label| Some(pool.classes.binary_search(label.as_ref()?).ok()? as u32)).collect();
    Ok(last.saturating_add(1))
}

/// The rows of `pool` that the last round in `folder` lists.
pub fn picks(pool: &Set, folder: &str) -> Result<Vec<u32>> {
    let last = files(folder).into_iter().map(|(_, round)| round).max();
    let listed = last.map(|round| Path::new(folder).join(file_name(round))).filter(|path| path.exists());
    let lines = listed.map(|path| read(&path)).transpose()?.unwrap_or_default();
    let inputs = HashSet::<_>::from_iter(lines.into_iter().map(|(input, _)| text::inert(input)));
    Ok((0..pool.labels.len() as u32).filter(|&row| inputs.contains(&key(pool, row as usize))).collect())
}

/// What a file calls the `row`.
fn key(pool: &Set, row: usize) -> String {
    text::inert(composed(pool.catalog.image_name(row).trim()))
}

/// Copies count too, such as `round-002 (1).csv`. Each has the number of its round.
fn files(folder: &str) -> BTreeSet<(PathBuf, u32)> {
    let round = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let number =
            name.strip_prefix("round-")?.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()?;
        Some((entry.path(), number))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(round).collect()
}

/// Each input, and its label if it has one.
fn read(path: &Path) -> std::result::Result<Vec<(String, Option<String>)>, Failure> {
    let table = formats::read(path)
        .and_then(|file| text::read(&file, None, usize::MAX))
        .map_err(|cause| unusable(path, cause))?;
    let Some((inputs, labels)) = table.texts.get(&Role::Id).zip(table.texts.get(&Role::Label)) else {
        return Err(unusable(path, "it must have the columns `input` and `label`"));
    };
    let answer = |label: &String| (!["", "?"].contains(&label.as_str())).then(|| class_name(label));
    Ok(inputs.iter().map(|input| composed(input)).zip(labels.iter().map(answer)).collect())
}
