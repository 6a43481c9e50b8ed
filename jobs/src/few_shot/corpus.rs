//! The images of a few-shot job, and which split each class is in.

use std::{collections::HashMap, ops::Range, sync::Arc};

use kshot_data::{Catalog, Class, Pack, Preprocessing, Split, Splits, Spool, sources};
use kshot_proto::{
    spec::{FewShotSpec, SpecError},
    v1::{ClassCounts, Data, DataSummary, Failure, Sample},
};

use crate::{driver::summarise, extraction::BATCH};

/// What is known before any image is decoded.
pub struct Listing {
    pub catalog: Catalog,
    pub splits: Splits,
    /// The images of each set that is the user's own.
    own: Vec<Range<usize>>,
}

pub struct Corpus {
    pub splits: Splits,
    pub pack: Arc<Pack>,
    /// Hashes of the pixels of the test classes, by which a later job can tell that they were held out.
    pub test_fingerprints: Vec<String>,
}

impl Listing {
    /// `data` is that of `spec`, with its preprocessing filled in.
    pub fn open(spec: &FewShotSpec, data: &Data, spool: &Spool) -> Result<Self, Failure> {
        let mut catalog = self::catalog(data, "data", spool)?;
        let mut splits = Splits::new(&catalog.classes, data, "data")?;
        let mut own = Vec::from_iter(data.is_own().then_some(0..catalog.image_count()));
        for (table, set) in spec.other_sets() {
            let (other, known) = (self::catalog(set, &table, spool)?, catalog.classes.len());
            if let Some((width, others)) = catalog.width().zip(other.width()).filter(|(width, others)| width != others)
            {
                let problem = format!("has vectors of length {others}, and those of `data` have {width}");
                return Err(SpecError::invalid(&format!("{table}.path"), problem).into());
            }
            own.extend(set.is_own().then_some(catalog.image_count()..catalog.image_count() + other.image_count()));
            other.require_columns(&catalog.columns, set.path())?;
            catalog = catalog.followed_by(other, set.invert.is_some_and(|invert| invert != data.invert()));
            let other = Splits::new(&catalog.classes[known..], set, &table)?;
            splits = if table == "test_data" { splits.tested_on(other) } else { splits.trained_also_on(other) };
        }
        Ok(Self { catalog, splits, own })
    }

    /// Refuses a class that has the very images of one in another split, and in the user's own data a single such
    /// image. A published set is taken as it is: CIFAR-100 has a few copies.
    pub fn decode(self, data: &Data, spool: &Spool) -> Result<(Corpus, DataSummary), Failure> {
        let Self { catalog, splits, own } = self;
        let (pack, hashes) = Pack::build(&catalog, Preprocessing::of(data), spool)?;

        let mut seen = HashMap::new();
        for split in Split::ALL {
            for class in splits.classes(split).filter(|class| !class.images.is_empty()) {
                if let Some((name, other)) = seen
                    .insert(fingerprint(&class.images, &hashes), (&class.name, split))
                    .filter(|seen| seen.1 != split)
                {
                    return Err(Failure::bad_input(format!(
                        "the {split} class {:?} has the same images as the {other} class {name:?}; splits must not overlap",
                        class.name
                    )));
                }
            }
        }
        if !own.is_empty() {
            refuse_copies(&catalog, &splits, &hashes, |image| own.iter().any(|set| set.contains(&image)))?;
        }
        let test_fingerprints = splits.classes(Split::Test).map(|class| fingerprint(&class.images, &hashes)).collect();
        let [train, val, test] = Split::ALL.map(|split| splits.count(split));
        let summary =
            DataSummary { classes: Some(ClassCounts { train, val, test }), ..summarise(data, &catalog, &pack) };
        Ok((Corpus { splits, pack: Arc::new(pack), test_fingerprints }, summary))
    }
}

fn catalog(data: &Data, table: &str, spool: &Spool) -> Result<Catalog, Failure> {
    let catalog = sources::open(data, spool)?;
    catalog.require_classes(data, table)?;
    Ok(catalog)
}

/// Identifies a class by the `hashes` of its `images`, in whatever order.
pub fn fingerprint(images: &Range<u32>, hashes: &[u64]) -> String {
    format!("{:016x}", images.clone().fold(0_u64, |sum, image| sum.wrapping_add(hashes[image as usize])))
}

/// `hashes` are those of the images of `catalog`. Two images may be the same if neither `is_own`.
fn refuse_copies(
    catalog: &Catalog,
    splits: &Splits,
    hashes: &[u64],
    is_own: impl Fn(usize) -> bool,
) -> Result<(), Failure> {
    let mut seen = HashMap::new();
    for split in Split::ALL {
        for image in splits.classes(split).flat_map(|class| class.images.start as usize..class.images.end as usize) {
            if let (first, other) = *seen.entry(hashes[image]).or_insert((image, split))
                && other != split
                && (is_own(first) || is_own(image))
            {
                let [first, image] = [first, image].map(|image| catalog.image_name(image));
                return Err(Failure::bad_input(format!(
                    "{image:?} in {split} is the same as {first:?} in {other}; splits must not overlap, so remove one. \
                     `kshot data` lists every copy"
                )));
            }
        }
    }
    Ok(())
}

impl Corpus {
    /// Every image of the `wanted` splits in each of its rotations. No batch spans two splits, so a job that wants only
    /// some of them finds those in the cache.
    pub fn batches(&self, wanted: impl Iterator<Item = Split>) -> Vec<Vec<Sample>> {
        let turned = |(class, turns): (&Class, u32)| {
            let of_image =
                move |image| (0..turns).map(move |quarter_turns| Sample { image, quarter_turns, ..Sample::default() });
            class.images.clone().flat_map(of_image)
        };
        let of_split = |split| {
            Vec::from_iter(self.splits.turned(split).flat_map(turned)).chunks(BATCH).map(Vec::from).collect::<Vec<_>>()
        };
        wanted.flat_map(of_split).collect()
    }

    pub fn class_of(&self, image: u32) -> &Class {
        let mut classes = Split::ALL.into_iter().flat_map(|split| self.splits.classes(split));
        classes.find(|class| class.images.contains(&image)).expect("only the images of a split are used")
    }

    pub fn describe(&self, image: u32) -> String {
        let class = self.class_of(image);
        format!("image {} of the class {:?}", image - class.images.start + 1, class.name)
    }
}
