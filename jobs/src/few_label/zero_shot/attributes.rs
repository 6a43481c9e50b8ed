//! Which classes are seen and which unseen, and the vector that describes each.

use std::{collections::HashMap, path::Path};

use kshot_data::{
    Pool, Preprocessing, Spool,
    formats::{names, tree::composed, words},
};
use kshot_proto::{
    document::nearest,
    spec::SpecError,
    v1::{Data, Failure, ZeroShot},
};

use crate::{few_label::set::Set, script::Result};

/// Puts the seen classes of `set` first and then the unseen. Gives how many are seen, and each one's vector, centred and
/// of length 1.
pub fn read(options: &ZeroShot, set: &mut Set, spool: &Spool) -> Result<(usize, Vec<Vec<f32>>)> {
    let table = options.attributes.as_ref().map(|data| table(data, &set.data, spool)).transpose()?;
    let listed = options
        .unseen_file
        .iter()
        .map(|file| names::read(Path::new(file)))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let mut unseen = Vec::from_iter(options.unseen.iter().map(|name| composed(name)).chain(listed.concat()));
    let members = set.by_class();
    let with_rows = || set.classes.iter().zip(&members).filter(|(_, rows)| !rows.is_empty()).map(|(name, _)| name);
    if unseen.is_empty() {
        unseen.extend(table.iter().flat_map(HashMap::keys).chain(&set.classes).cloned());
        unseen.retain(|name| with_rows().all(|own| own != name));
    }
    unseen.sort();
    unseen.dedup();
    let seen = Vec::from_iter(with_rows().filter(|name| !unseen.contains(name)).cloned());
    if unseen.is_empty() {
        return Err(SpecError::invalid(
            "zero_shot.unseen",
            "is required, since every class that is described has labels",
        )
        .into());
    }
    let classes = [seen.as_slice(), &unseen].concat();
    set.take_classes(&classes, "`data`, and is not in `zero_shot.unseen`")?;

    let vectors = match &table {
        None => words::read(Path::new(options.words()), &classes)?,
        Some(table) => {
            let vector = |name: &String| {
                table.get(name).cloned().ok_or_else(|| {
                    let hint =
                        nearest(name, Vec::from_iter(table.keys())).map(|known| format!("; did you mean {known:?}?"));
                    SpecError::invalid(
                        "zero_shot.attributes",
                        format!("has no row for the class {name:?}{}", hint.unwrap_or_default()),
                    )
                })
            };
            classes.iter().map(vector).collect::<std::result::Result<_, _>>()?
        }
    };
    Ok((seen.len(), normalise(vectors, &classes, options.clip())?))
}

/// `rows` is the job's own data, whose `class_names` name the rows of a table that has no labels.
fn table(data: &Data, rows: &Data, spool: &Spool) -> Result<HashMap<String, Vec<f32>>> {
    let refuse = |problem: String| Failure::from(SpecError::invalid("zero_shot.attributes", problem));
    let pool = Pool::open(data, "zero_shot.attributes", spool)?;
    let names: Vec<String> =
        match (pool.labels.iter().cloned().collect(), data.class_names.as_ref().or(rows.class_names.as_ref())) {
            (Some(names), _) => names,
            // As pandas saves a frame whose index is the classes.
            _ if pool.catalog.image_name(0).parse::<u64>().is_err() && pool.catalog.image_name(0) != "row 1" => {
                (0..pool.labels.len()).map(|row| composed(&pool.catalog.image_name(row))).collect()
            }
            (None, Some(file)) => {
                let lines = names::read(Path::new(file))?;
                names::numbered(&lines).map_or(lines, |numbered| numbered.into_iter().map(|(_, name)| name).collect())
            }
            (None, None) => {
                return Err(refuse(
                    "needs each row's class, in a column `label` or from `data.class_names`".to_owned(),
                ));
            }
        };
    if names.len() != pool.labels.len() {
        return Err(refuse(format!("has {} rows, and there are {} names of classes", pool.labels.len(), names.len())));
    }
    let mut table = HashMap::new();
    for (row, name) in names.into_iter().enumerate() {
        let vector = bytemuck::pod_collect_to_vec(&pool.catalog.pixels(row, Preprocessing::default())?);
        if table.insert(name.clone(), vector).is_some() {
            return Err(refuse(format!("has two rows for the class {name:?}")));
        }
    }
    Ok(table)
}

fn normalise(mut vectors: Vec<Vec<f32>>, classes: &[String], clip: bool) -> Result<Vec<Vec<f32>>> {
    vectors.iter_mut().flatten().filter(|_| clip).for_each(|value| *value = value.max(0.0));
    let mut known = HashMap::new();
    for (vector, name) in vectors.iter().zip(classes) {
        let problem = match known.insert(Vec::from_iter(vector.iter().map(|value| value.to_bits())), name) {
            _ if vector.iter().all(|&value| value == 0.0) => format!("the class {name:?} has no attributes but zeros"),
            Some(other) => {
                format!("the classes {other:?} and {name:?} have the same attributes, so nothing tells them apart")
            }
            None => continue,
        };
        return Err(Failure::bad_input(problem));
    }
    let mean =
        |column: usize| vectors.iter().map(|vector| f64::from(vector[column])).sum::<f64>() / vectors.len() as f64;
    let means = Vec::from_iter((0..vectors[0].len()).map(mean));
    let unit = |vector: &Vec<f32>| {
        let centred = || vector.iter().zip(&means).map(|(&value, mean)| f64::from(value) - mean);
        let length = centred().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        centred().map(|value| (value / length) as f32).collect()
    };
    Ok(vectors.iter().map(unit).collect())
}
