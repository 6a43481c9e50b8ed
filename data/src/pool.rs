//! A set in which some rows may have no label, and whose order does not depend on the labels.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use kshot_proto::v1::Data;
use unicode_normalization::UnicodeNormalization;

use crate::{
    Catalog, DataError, Spool,
    sources::{self, digits, own},
};

/// Besides an empty cell, and in any case.
const NO_LABEL: [&str; 4] = ["unlabelled", "unlabeled", "?", "nan"];

pub struct Pool {
    /// It knows no classes.
    pub catalog: Catalog,
    pub labels: Vec<Option<String>>,
    /// Those of its labels, and of its empty class folders.
    pub classes: BTreeSet<String>,
}

impl Pool {
    /// `table` is the name of `data` in the spec.
    pub fn open(data: &Data, table: &str, spool: &Spool) -> Result<Self, DataError> {
        let (mut items, content) = match data {
            _ if data.is_own() => own::items(data, spool)?,
            _ if data.is_digits() => digits::items(data, spool)?,
            _ => return sources::open(data, spool).map(Self::of_named_set),
        };
        // By the file's own name, which stays when it is moved into a class folder.
        if own::is_in_folders(data) {
            items.sort_by_cached_key(|item| item.name.rsplit('/').next().map(str::to_owned));
        }
        let is_class = |name: &String| match &data.no_label {
            Some(mark) => !name.is_empty() && name != mark,
            None => !name.is_empty() && !NO_LABEL.iter().any(|mark| name.eq_ignore_ascii_case(mark)),
        };
        let (mut labels, mut classes) = (Vec::new(), BTreeSet::new());
        for item in &mut items {
            let label = Some(std::mem::take(&mut item.class)).filter(is_class);
            classes.extend(label.clone());
            labels.extend(item.row.map(|_| label));
            (item.group, item.split) = (None, None);
        }
        // scikit-learn marks a missing label so, and LIBSVM one of two classes.
        if data.no_label.is_none() && classes.contains("-1") && classes.len() > 2 {
            let cause =
                format!("the label -1 may be a class or mean none; set `{table}.no_label` to \"\" or to \"-1\"");
            return Err(DataError::unreadable(Path::new(data.path()), cause));
        }
        let last = items.last().filter(|_| labels.last() == Some(&None)).map(|item| item.name.to_lowercase());
        if let Some(name @ ("total" | "sum")) = last.as_deref() {
            return Err(DataError::unreadable(
                Path::new(data.path()),
                format!("its last row is a {name}; remove or rename it"),
            ));
        }
        refuse_misspellings(&classes).map_err(|cause| DataError::unreadable(Path::new(data.path()), cause))?;
        Ok(Self { catalog: own::catalog(items, content, Path::new(data.path()))?, labels, classes })
    }

    fn of_named_set(catalog: Catalog) -> Self {
        let labels = catalog.classes.iter().flat_map(|class| class.images.clone().map(|_| Some(class.name.clone())));
        let classes = catalog.classes.iter().map(|class| class.name.clone()).collect();
        Self { labels: labels.collect(), classes, catalog }
    }
}

/// With few labels, one that is typed another way would be a class like any other. Single letters may differ by case.
pub fn refuse_misspellings(classes: &BTreeSet<String>) -> Result<(), String> {
    let mut known = HashMap::new();
    for name in classes.iter().filter(|name| name.chars().count() > 1) {
        let plain = name.nfkc().collect::<String>().trim_end_matches('.').to_lowercase();
        if let Some(other) = known.insert(plain, name) {
            return Err(format!("there are the labels {other:?} and {name:?}; spell them alike, or less alike"));
        }
    }
    Ok(())
}
