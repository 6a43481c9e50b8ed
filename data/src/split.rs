//! Dividing the classes into training, validation and test.

use std::{collections::HashMap, fmt, path::Path};

use kshot_proto::{
    document::nearest,
    v1::{Data, Fractions, NameFiles, NameLists, split::By},
};

use crate::{
    Class, DataError, Rng,
    formats::{names, tree::composed},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Val,
    Test,
}

impl Split {
    pub const ALL: [Self; 3] = [Self::Train, Self::Val, Self::Test];

    /// By any of the names that people give it.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_lowercase().as_str() {
            "train" | "training" => Some(Self::Train),
            "val" | "valid" | "validation" | "dev" => Some(Self::Val),
            "test" | "testing" => Some(Self::Test),
            _ => None,
        }
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["train", "val", "test"][*self as usize])
    }
}

/// Each class with the one split that it is in, so that no two splits can share a class.
#[derive(Clone)]
pub struct Splits(Vec<Set>);

/// The classes of one data set.
#[derive(Clone)]
pub(crate) struct Set {
    /// Its name in the spec.
    pub table: String,
    classes: Vec<(Class, Split)>,
    /// 4 where each quarter turn is a class of its own, and otherwise 1.
    pub turns: u32,
}

impl Set {
    pub fn classes(&self, split: Split) -> impl Iterator<Item = &Class> {
        self.classes.iter().filter(move |(_, own)| *own == split).map(|(class, _)| class)
    }

    pub fn count(&self, split: Split) -> u32 {
        self.classes(split).count() as u32 * self.turns
    }
}

impl Splits {
    /// `table` is the name of `data` in the spec. With no split of any kind, `test_data` is all test, and any other
    /// set takes the usual fractions.
    pub fn new(classes: &[Class], data: &Data, table: &str) -> Result<Self, DataError> {
        let splits = match data.split.as_ref().and_then(|split| split.by.as_ref()) {
            Some(By::Fractions(fractions)) => by_fractions(classes, fractions, data.seed()),
            Some(By::Classes(lists)) => {
                let names: Vec<_> = classes.iter().map(|class| class.name.as_str()).collect();
                by_lists(&names, lists, &format!("{table}.split.classes"), "class")?
            }
            Some(By::Groups(lists)) => {
                let key = format!("{table}.split.groups");
                let names: Option<Vec<_>> = classes.iter().map(|class| class.group.as_deref()).collect();
                by_lists(&names.ok_or_else(|| DataError::no_groups(&key))?, lists, &key, "group")?
            }
            Some(By::Files(files)) => by_files(classes, files, &format!("{table}.split.files"))?,
            None if table != "test_data" && classes.iter().all(|class| class.published.is_none()) => {
                by_fractions(classes, &Fractions::USUAL, data.seed())
            }
            None => classes.iter().map(|class| class.published.or(Some(Split::Test))).collect(),
        };
        let classes = classes.iter().zip(splits).filter_map(|(class, split)| Some((class.clone(), split?))).collect();
        Ok(Self(vec![Set { table: table.to_owned(), classes, turns: if data.rotations() { 4 } else { 1 } }]))
    }

    /// These splits, and the training and validation classes of `other`.
    pub fn trained_also_on(self, other: Self) -> Self {
        self.joined(other.moved(|split| (split != Split::Test).then_some(split)))
    }

    /// These splits, with the test classes of `other` in place of their own.
    pub fn tested_on(self, other: Self) -> Self {
        self.moved(|split| (split != Split::Test).then_some(split))
            .joined(other.moved(|split| (split == Split::Test).then_some(split)))
    }

    /// Trains on the validation classes, and has none.
    pub fn trained_on_validation(self) -> Self {
        self.moved(|split| [None, Some(Split::Train), Some(Split::Test)][split as usize])
    }

    /// Each set on its own, in the order in which they were added.
    pub fn of_each_set(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|set| Self(vec![set.clone()]))
    }

    /// Each split's classes go to the split that `to` gives, if any.
    fn moved(mut self, to: impl Fn(Split) -> Option<Split>) -> Self {
        for set in &mut self.0 {
            set.classes.retain_mut(|(_, split)| to(*split).map(|new| *split = new).is_some());
        }
        self
    }

    fn joined(self, other: Self) -> Self {
        Self([self.0, other.0].concat())
    }

    /// Those that have classes in `split`.
    pub(crate) fn sets(&self, split: Split) -> impl Iterator<Item = &Set> {
        self.0.iter().filter(move |set| set.classes(split).next().is_some())
    }

    pub(crate) fn first_set(&self) -> &Set {
        &self.0[0]
    }

    pub fn classes(&self, split: Split) -> impl Iterator<Item = &Class> {
        self.0.iter().flat_map(move |set| set.classes(split))
    }

    /// Each class, and how many of its quarter turns are classes.
    pub fn turned(&self, split: Split) -> impl Iterator<Item = (&Class, u32)> {
        self.0.iter().flat_map(move |set| set.classes(split).map(|class| (class, set.turns)))
    }

    /// Rotations count as classes.
    pub fn count(&self, split: Split) -> u32 {
        self.0.iter().map(|set| set.count(split)).sum()
    }
}

fn by_fractions(classes: &[Class], fractions: &Fractions, seed: u64) -> Vec<Option<Split>> {
    // Ranking by a draw from each name, and not by a shuffle, moves few classes between splits when one is added.
    let mut order: Vec<_> = (0..classes.len()).collect();
    order.sort_by_cached_key(|&index| Rng::new(seed, &format!("split {}", classes[index].name), 0).bits());
    let count = |fraction: f64| (fraction * classes.len() as f64).round() as usize;
    let (test, val) = (count(fractions.test()), count(fractions.val()));

    let mut splits = vec![Some(Split::Train); classes.len()];
    for (rank, &index) in order.iter().enumerate().take(test + val) {
        splits[index] = Some(if rank < test { Split::Test } else { Split::Val });
    }
    splits
}

/// The files name groups if the first name is that of a group.
fn by_files(classes: &[Class], files: &NameFiles, key: &str) -> Result<Vec<Option<Split>>, DataError> {
    let read = |path: &Option<String>| {
        // Omniglot's lists name each rotation of a class, and all of those go together.
        let unturned = |name: String| {
            name.rsplit_once("/rot")
                .filter(|(_, angle)| ["000", "090", "180", "270"].contains(angle))
                .map_or(name.clone(), |(class, _)| class.to_owned())
        };
        path.as_ref().map_or(Ok(Vec::new()), |path| {
            Ok::<_, DataError>(names::read(Path::new(path))?.into_iter().map(unturned).collect())
        })
    };
    let lists = NameLists { train: read(&files.train)?, val: read(&files.val)?, test: read(&files.test)? };
    let groups: Option<Vec<_>> = classes.iter().map(|class| class.group.as_deref()).collect();
    match groups.filter(|groups| lists.test.first().is_some_and(|name| groups.contains(&name.as_str()))) {
        Some(groups) => by_lists(&groups, &lists, key, "group"),
        None => by_lists(&Vec::from_iter(classes.iter().map(|class| class.name.as_str())), &lists, key, "class"),
    }
}

/// The split of each class, which the lists know by its entry in `names`. They are the names of a `sort`.
fn by_lists(names: &[&str], lists: &NameLists, key: &str, sort: &str) -> Result<Vec<Option<Split>>, DataError> {
    let mut splits: HashMap<_, _> = names.iter().map(|&name| (name, None)).collect();
    for (split, listed) in Split::ALL.into_iter().zip([&lists.train, &lists.val, &lists.test]) {
        let refuse = |problem| Err(DataError::invalid(&format!("{key}.{split}"), problem));
        for name in listed {
            let Some(own) = splits.get_mut(composed(name).as_str()) else {
                let hint = nearest(name, names).map(|known| format!("; did you mean {known:?}?")).unwrap_or_default();
                return refuse(format!("names the {sort} {name:?}, which the data does not have{hint}"));
            };
            if let Some(other) = own.replace(split).filter(|&other| other != split) {
                return refuse(format!(
                    "names the {sort} {name:?}, which is also in `{other}`; splits must not overlap"
                ));
            }
        }
    }
    let rest = lists.train.is_empty().then_some(Split::Train);
    let splits: Vec<_> = names.iter().map(|name| splits[name].or(rest)).collect();
    if let Some(first) = splits.iter().position(Option::is_none) {
        let count = splits.iter().filter(|split| split.is_none()).count();
        tracing::warn!("leaving out {count} classes that are in no list of `{key}`, such as {:?}", names[first]);
    }
    Ok(splits)
}
