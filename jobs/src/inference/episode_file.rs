//! Episodes as JSON Lines, which name their images so that any program can replay them.

use std::{
    collections::{HashMap, HashSet},
    io::{Cursor, Read},
    path::Path,
};

use kshot_data::{
    Catalog,
    formats::{self, Cause, Format, tree::composed},
};
use kshot_proto::v1::{Episode, Failure, Sample};
use serde::{Deserialize, Serialize};

use super::{Trial, Trials};
use crate::pretrained::unusable;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    support: Vec<Entry>,
    query: Vec<Entry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unlabelled: Vec<Unlabelled>,
    /// Seeds what a method draws, such as MT-net's masks. In text, since JSON's numbers cannot hold it.
    #[serde(default)]
    noise: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    input: String,
    label: String,
    /// Anticlockwise.
    #[serde(default, skip_serializing_if = "is_zero")]
    quarter_turns: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Unlabelled {
    input: String,
    #[serde(default, skip_serializing_if = "is_zero")]
    quarter_turns: u32,
}

fn is_zero(turns: &u32) -> bool {
    *turns == 0
}

pub fn export_episodes<'a>(trials: impl Iterator<Item = &'a Trial>, catalog: &Catalog) -> String {
    let line = |Trial { episode, labels }: &Trial| {
        let entry = |sample: &Sample| Entry {
            input: catalog.image_name(sample.image as usize),
            label: labels[sample.label as usize].clone(),
            quarter_turns: sample.quarter_turns,
        };
        let [support, query] = [&episode.support, &episode.query].map(|part| part.iter().map(entry).collect());
        let unlabelled = episode.unlabelled.iter().map(entry);
        let unlabelled =
            unlabelled.map(|Entry { input, quarter_turns, .. }| Unlabelled { input, quarter_turns }).collect();
        format!("{}\n", serde_json::json!(Line { support, query, unlabelled, noise: Some(episode.noise.to_string()) }))
    };
    trials.map(line).collect()
}

/// From what [`export_episodes`] gave, or from Lake's `all_runs.zip`. Neighbours of one shape are a set.
pub fn import_episodes(path: &Path, catalog: &Catalog) -> Result<Vec<Trials>, Failure> {
    let mut images = HashMap::new();
    for image in 0..catalog.image_count() {
        images.entry(composed(&catalog.image_name(image))).and_modify(|own| *own = None).or_insert(Some(image as u32));
    }
    let read = || -> Result<Vec<Trial>, Cause> {
        let file = formats::read(path)?;
        let lines: Vec<Line> = match Format::of(path) {
            Format::Zip => lakes_runs(&file)?,
            _ => serde_json::Deserializer::from_str(&formats::text::decode(&file)?)
                .into_iter()
                .collect::<Result<_, _>>()?,
        };
        let trial = |(line, number)| {
            trial(line, number, &images).map_err(|cause| format!("episode {} {cause}", number + 1).into())
        };
        if lines.is_empty() {
            Err("it holds no episode".into())
        } else {
            lines.into_iter().zip(0..).map(trial).collect()
        }
    };
    let shape = |trial: &Trial| (trial.labels.len(), trial.episode.support.len());
    Ok(read().map_err(|cause| unusable(path, cause))?.chunk_by(|a, b| shape(a) == shape(b)).map(Vec::from).collect())
}

fn trial(line: Line, number: u64, images: &HashMap<String, Option<u32>>) -> Result<Trial, String> {
    let (mut labels, mut numbers) = (Vec::new(), HashMap::new());
    for Entry { label, .. } in &line.support {
        numbers.entry(label).or_insert_with(|| (labels.len() as u32, labels.push(label.clone())).0);
    }
    let find = |input: &String, quarter_turns: u32| {
        let image =
            images.get(&composed(input)).ok_or_else(|| format!("names {input:?}, which the data does not have"))?;
        let image = image.ok_or_else(|| format!("names {input:?}, which is the name of several rows"))?;
        Ok::<_, String>(Sample { image, quarter_turns: quarter_turns % 4, ..Sample::default() })
    };
    let sample = |Entry { input, label, quarter_turns }: &Entry| {
        let found = find(input, *quarter_turns)?;
        let label =
            numbers.get(label).ok_or_else(|| format!("has a query of {label:?}, but no support image of it"))?;
        Ok(Sample { label: *label, ..found })
    };
    let unlabelled = line.unlabelled.iter().map(|own| find(&own.input, own.quarter_turns)).collect::<Result<_, _>>()?;
    let part = |entries: &[Entry]| entries.iter().map(sample).collect::<Result<Vec<_>, String>>();
    let (support, query) = (part(&line.support)?, part(&line.query)?);
    let shown: HashSet<_> = support.iter().map(|sample| (sample.image, sample.quarter_turns)).collect();
    if let Some(at) = query.iter().position(|sample| shown.contains(&(sample.image, sample.quarter_turns))) {
        return Err(format!("has {:?} both in its support and as a query", line.query[at].input));
    }
    if labels.len() < 2 || query.is_empty() {
        return Err("needs two classes and a query".to_owned());
    }
    let noise =
        line.noise.as_deref().map_or(Ok(number), str::parse).map_err(|_| "has a `noise` that is no whole number")?;
    Ok(Trial { episode: Episode { number, ways: labels.len() as u32, support, query, unlabelled, noise }, labels })
}

/// The one-shot runs of Lake et al. 2015. Each `class_labels.txt` pairs a test image with the training image of its class.
fn lakes_runs(file: &[u8]) -> Result<Vec<Line>, Cause> {
    let mut archive = zip::ZipArchive::new(Cursor::new(file))?;
    let names = archive.file_names().flatten().filter(|name| name.ends_with("/class_labels.txt"));
    let mut names: Vec<_> = names.map(|name| name.into_owned()).collect();
    names.sort();
    let run = |name: &String| {
        let mut text = String::new();
        archive.by_name(name)?.take(1 << 16).read_to_string(&mut text)?;
        let entry = |input: &str, label: &str| Entry {
            input: input.to_owned(),
            label: label.trim_end_matches(".png").to_owned(),
            quarter_turns: 0,
        };
        let pairs: Vec<_> = text.lines().filter_map(|line| line.split_once(' ')).collect();
        let mut support: Vec<_> = pairs.iter().map(|(_, training)| entry(training, training)).collect();
        // In the order of the file, the nth query would have the nth label.
        support.sort_by(|a, b| a.input.cmp(&b.input));
        let query = pairs.iter().map(|(test, training)| entry(test, training)).collect();
        Ok(Line { support, query, unlabelled: Vec::new(), noise: None })
    };
    names.iter().map(run).collect()
}
