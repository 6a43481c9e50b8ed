//! Decoded rows with their names, and the labels that some of them have.

use std::collections::{BTreeSet, HashMap};

use kshot_data::{Catalog, Pack, Pool, Preprocessing, Spool};
use kshot_proto::{
    MAX_ROWS,
    document::nearest,
    spec::SpecError,
    v1::{Data, Failure},
};

use crate::script::{Result, Table};

/// Sums of squares of such values still fit in float32.
const LARGEST: f32 = 1e15;

pub struct Set {
    /// Its table in the spec.
    pub key: &'static str,
    /// With its preprocessing filled in.
    pub data: Data,
    pub catalog: Catalog,
    pub table: Table,
    pub hashes: Vec<u64>,
    pub classes: Vec<String>,
    /// Places in `classes`.
    pub labels: Vec<Option<u32>>,
}

impl Set {
    pub fn read(key: &'static str, data: Data, spool: &Spool) -> Result<Self> {
        let Pool { catalog, labels, classes } = Pool::open(&data, key, spool)?;
        let (count, preprocessing) = (labels.len(), Preprocessing::of(&data));
        if count > MAX_ROWS {
            return Err(SpecError::invalid(key, format!("has {count} rows, and the limit is {MAX_ROWS}")).into());
        }
        let (pack, hashes) = Pack::build(&catalog, preprocessing, spool)?;
        let table = Table::decoded(pack, count, catalog.width(), preprocessing);
        if let Some(name) = table.first_beyond(LARGEST).map(|row| catalog.image_name(row)) {
            let problem = format!(
                "has a value beyond {LARGEST:e} in {name:?}; scale it down, or if it marks a gap remove the row"
            );
            return Err(SpecError::invalid(key, problem).into());
        }
        let places: HashMap<_, _> = classes.iter().zip(0..).collect();
        let labels = labels.iter().map(|label| label.as_ref().map(|name| places[name])).collect();
        Ok(Self { key, data, catalog, table, hashes, classes: classes.into_iter().collect(), labels })
    }

    /// As an error would call it.
    pub fn name(&self) -> String {
        self.data.domain.as_ref().map_or_else(|| format!("`{}`", self.key), |domain| format!("the domain {domain:?}"))
    }

    pub fn refuse(&self, problem: impl std::fmt::Display) -> Failure {
        Failure::bad_input(format!("{} {problem}", self.name()))
    }

    /// Each row that has a label, with it.
    pub fn labelled(&self) -> Vec<(u32, u32)> {
        (0..).zip(&self.labels).filter_map(|(row, label)| Some((row, (*label)?))).collect()
    }

    pub fn by_class(&self) -> Vec<Vec<u32>> {
        let mut members = vec![Vec::new(); self.classes.len()];
        self.labelled().into_iter().for_each(|(row, label)| members[label as usize].push(row));
        members
    }

    /// Numbers its labels by `classes`, which are those of `owner`.
    pub fn take_classes(&mut self, classes: &[String], owner: &str) -> Result<()> {
        let places: HashMap<_, _> = classes.iter().zip(0..).collect();
        let place = |name: &String| {
            places.get(name).copied().ok_or_else(|| {
                let hint = nearest(name, classes).map(|known| format!("; did you mean {known:?}?")).unwrap_or_default();
                self.refuse(format!("has the class {name:?}, which has no label in {owner}{hint}"))
            })
        };
        let places: Vec<u32> = self.classes.iter().map(place).collect::<Result<_>>()?;
        self.labels.iter_mut().flatten().for_each(|label| *label = places[*label as usize]);
        self.classes = classes.to_vec();
        Ok(())
    }

    /// Both get the classes of either.
    pub fn share_classes(&mut self, other: &mut Self) -> Result<()> {
        let all = Vec::from_iter(BTreeSet::from_iter(self.classes.iter().chain(&other.classes).cloned()));
        self.take_classes(&all, "").and_then(|()| other.take_classes(&all, ""))
    }

    /// Refuses fewer than two classes, and one that has no label.
    pub fn require_labels(&self) -> Result<()> {
        match self.by_class().iter().position(Vec::is_empty) {
            Some(class) => Err(self.refuse(format!("has no labelled row of the class {:?}", self.classes[class]))),
            None if self.classes.len() < 2 => {
                let advice = format!("if its labels are in a column of another name, set `{}.label`", self.key);
                Err(self.refuse(format!("needs labels of two classes or more, and has {:?}; {advice}", self.classes)))
            }
            None => Ok(()),
        }
    }

    /// Refuses vectors of another length than those of `other`, or with other columns.
    pub fn require_like(&self, other: &Self) -> Result<()> {
        if self.table.width != other.table.width {
            let (own, others) = (self.table.width, other.table.width);
            return Err(self.refuse(format!("has {own} features in a row, and {} has {others}", other.name())));
        }
        Ok(self.catalog.require_columns(&other.catalog.columns, self.data.path())?)
    }

    /// Refuses to test on what is in `other` too. Vectors and published images may agree by chance, but not mostly.
    pub fn require_apart(&self, other: &Self) -> Result<()> {
        let known: HashMap<_, _> = other.hashes.iter().zip(0..).collect();
        let copies =
            Vec::from_iter(self.hashes.iter().enumerate().filter_map(|(row, hash)| Some((row, *known.get(hash)?))));
        let allowed = if self.table.image.is_some() && self.data.is_own() { 0 } else { self.hashes.len() / 2 };
        match copies.first().filter(|_| copies.len() > allowed) {
            Some(&(own, theirs)) => {
                let (own, theirs) = (self.catalog.image_name(own), other.catalog.image_name(theirs));
                Err(self.refuse(format!(
                    "shares {} rows with {}, such as {own:?} and {theirs:?}",
                    copies.len(),
                    other.name()
                )))
            }
            None => Ok(()),
        }
    }
}
