//! Looking inside a model. Each section of the page has its pictures, and the figures that check them.

mod backbone;
mod bands;
mod map;
mod markup;
mod steps;
mod weights;

use std::{path::Path, sync::Arc};

use kshot_data::{Class, Rng, Split};
use kshot_proto::{
    spec::{Kind, Spec},
    v1::{self, Data, Failure, Input, JobSpec, Sample, pretrained::From},
};
use serde_json::Value;

use super::{Model, TestSet, Workers, model::Part};
use crate::{MODEL_FILE, few_label, pretrained::Pretrained};
pub(crate) use map::{MOST_POINTS, Point};

/// The classes that the map shows.
const CLASSES: usize = 20;

pub struct Inspection {
    pub model: v1::Pretrained,
    /// That which left the model.
    pub job: Option<JobSpec>,
    /// In place of the job's own held-out classes.
    pub data: Option<Data>,
    /// With none, a few are chosen.
    pub layers: Vec<String>,
}

pub struct Section {
    /// Its name in JSON.
    pub key: &'static str,
    pub title: &'static str,
    /// What its figures come to.
    pub finding: String,
    pub figures: Value,
    /// How to read it.
    guide: &'static str,
    /// In HTML.
    body: String,
}

impl Inspection {
    pub fn sections(self, workers: &mut dyn Workers) -> Result<Vec<Section>, Failure> {
        self.model.check("model")?;
        let (spec, mut sections) = (self.job.clone().map(Spec::resolve).transpose()?, Vec::new());
        let few_label =
            spec.as_ref().and_then(|spec| if let Kind::FewLabel(own) = spec.kind() { Some(own) } else { None });
        if let (Some(spec), Some(From::Path(folder)), None) = (few_label, &self.model.from, &self.data) {
            // Before it has labels of two classes, an active job has no model.
            let load = || {
                Path::new(folder).join(MODEL_FILE).exists().then(|| Pretrained::load(&self.model, "model")).transpose()
            };
            let (points, features) = few_label::survey(spec, folder, load()?, workers)?;
            sections.extend(map::section(&points, features, workers)?);
            if load()?.is_none_or(|model| model.card.network.is_none()) {
                return backbone::chosen(&[], &self.layers).map(|_| sections);
            }
        }

        let (pretrained, job) = (Pretrained::load(&self.model, "model")?, self.job.clone().unwrap_or_default());
        if let Some(model) = pretrained.card.learner.clone().filter(|model| model.input() == Input::Points) {
            let part = Part::load(&pretrained, model, workers)?;
            backbone::chosen(&part.layers, &self.layers)?;
            sections.push(bands::section(&part, (job.seed(), pretrained.card.temperature), workers)?);
            sections.extend(weights::masks(&part).into_iter().chain(weights::pruned(&part, workers)?));
            return Ok(sections);
        }

        let model = Model::new(pretrained, false)?;
        let learner = model.ready(workers)?;
        let layers = backbone::chosen(&learner.backbone.layers, &self.layers)?;
        let set = match (self.data, job.test_data.clone(), job.data.clone()) {
            (Some(data), ..) | (None, Some(data), _) => TestSet::open(data, "test_data", workers.spool()),
            (None, None, Some(data)) => {
                TestSet::open(data, if few_label.is_some() { "test_data" } else { "data" }, workers.spool())
            }
            _ => Err(Failure::bad_input("this model comes with no data; give `--data`")),
        }?;
        let (pack, preprocessing) =
            (Arc::new(model.pack(&set.catalog, &set.data, workers)?.0), model.preprocessing(&set.data)?);
        let samples = some_of(&Vec::from_iter(set.splits()?.classes(Split::Test)))?;

        if sections.is_empty() {
            let class =
                |sample: &Sample| Some(set.catalog.class_of(sample.image).name.clone()).filter(|name| !name.is_empty());
            let points = Vec::from_iter(
                samples.iter().map(|own| Point::new(&set.catalog, own.image, preprocessing, class(own))),
            );
            let features = learner.embed(&pack, &samples, workers)?;
            sections.extend(map::section(&points, features, workers)?);
        }
        sections.extend(weights::filters(&learner.backbone));
        if !model.takes_vectors() {
            sections.extend(
                backbone::Views { part: &learner.backbone, pack: &pack, samples: &samples, layers }
                    .sections(workers)?,
            );
        }
        sections
            .extend(weights::masks(&learner.method).into_iter().chain(weights::pruned(&learner.backbone, workers)?));
        sections.extend(steps::section(&learner, (&set, pack), &job, workers)?);
        Ok(sections)
    }
}

/// Images of a few of the `classes`, which take turns.
fn some_of(classes: &[&Class]) -> Result<Vec<Sample>, Failure> {
    let mut rng = Rng::new(0, "inspection", 0);
    let chosen = rng.choose(classes.len().min(CLASSES), classes.len());
    let each = MOST_POINTS / chosen.len().max(1);
    let mut of_class = |class: usize| {
        let images = classes[class].images.clone();
        rng.choose(images.len().min(each), images.len()).into_iter().map(move |at| images.start + at as u32).enumerate()
    };
    let mut images = Vec::from_iter(chosen.into_iter().flat_map(&mut of_class));
    images.sort_by_key(|&(turn, _)| turn);
    match images.is_empty() {
        true => Err(Failure::bad_input("the data has no images in its test classes")),
        false => Ok(images.into_iter().map(|(_, image)| Sample { image, ..Sample::default() }).collect()),
    }
}
