//! Classifying new inputs from a support set.

use std::sync::Arc;

use kshot_data::{Catalog, Pack, PackWriter};
use kshot_proto::v1::{AdaptSettings, Calibration, Candidate, Data, Episode, Failure, Prediction, Sample};

use super::{Learner, Model, Workers};
use crate::{
    calibration::{Answers, are_sound, probabilities},
    few_label::FittedModel,
    pretrained::Pretrained,
};

const MOST_CLASSES: usize = 1000;
const MOST_EXAMPLES: usize = 20_000;
/// Queries in one episode. A method on pixels adapts again for each episode, and holds its maps.
const QUERIES: usize = 256;
const CANDIDATES: usize = 5;
/// An example of each class is left out this many times.
const ROUNDS: usize = 10;
/// Up to about this share of the inputs that are of some class get "none of these".
const FALSE_ALARMS: f64 = 0.05;

pub enum Classifier {
    Adapted(Box<Adapted>),
    /// The model of a few-label job, with its own classes.
    Fitted(Box<FittedModel>),
}

/// A model and the support set that it has been given.
pub struct Adapted {
    model: Model,
    learner: Learner,
    classes: Vec<String>,
    support: Vec<Sample>,
    /// The bytes of the support set, as the method reads it.
    rows: Vec<u8>,
    temperature: f64,
    calibration: Calibration,
    outliers: Option<Outliers>,
}

/// Tells inputs that are of no class by their features, without regard to the method (Vovk et al. 2005).
struct Outliers {
    /// The sum of each class's unit features.
    sums: Vec<Vec<f64>>,
    /// The cosine that nearly every example has with the nearest class, without itself.
    least: f64,
}

impl Classifier {
    /// The catalog of the `support` was opened from its data.
    pub fn new(
        settings: &AdaptSettings,
        support: Option<(&Catalog, &Data)>,
        workers: &mut dyn Workers,
    ) -> Result<Self, Failure> {
        let from = settings.model.clone().unwrap_or_default();
        from.check("model")?;
        let model = Pretrained::load(&from, "model")?;
        let problem = match support {
            Some(support) => return Ok(Self::Adapted(Adapted::new(model, settings, support, workers)?.into())),
            None if model.card.classes.is_empty() => "has no classes of its own, so it needs a support set",
            None if settings.centroid || settings.none_of_these => {
                "needs a support set for `centroid` or `none_of_these`"
            }
            None => return Ok(Self::Fitted(FittedModel::new(model)?.into())),
        };
        Err(Failure::bad_input(format!("{} {problem}", model.source)))
    }

    pub fn classes(&self) -> &[String] {
        match self {
            Self::Adapted(own) => &own.classes,
            Self::Fitted(own) => own.classes(),
        }
    }

    pub fn calibration(&self) -> Calibration {
        if let Self::Adapted(own) = self { own.calibration } else { Calibration::None }
    }

    /// For each image of the catalog, in the order of their numbers.
    pub fn predict(&self, inputs: (&Catalog, &Data), workers: &mut dyn Workers) -> Result<Vec<Prediction>, Failure> {
        match self {
            Self::Adapted(own) => own.predict(inputs, workers),
            Self::Fitted(own) => own.predict(inputs, workers),
        }
    }
}

/// From the `logits` of the `classes`, and their temperature.
pub fn prediction(input: String, (logits, temperature): (&[f32], f64), classes: &[String]) -> Prediction {
    let mut ranked: Vec<_> = probabilities(logits, temperature).into_iter().zip(classes).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let candidate = |&(probability, label): &(f64, &String)| Candidate { label: label.clone(), probability };
    let candidates = ranked.iter().take(CANDIDATES).map(candidate).collect();
    Prediction { input, label: Some(ranked[0].1.clone()), confidence: ranked[0].0, candidates }
}

impl Adapted {
    fn new(
        pretrained: Pretrained,
        settings: &AdaptSettings,
        (support, data): (&Catalog, &Data),
        workers: &mut dyn Workers,
    ) -> Result<Self, Failure> {
        let mut model = Model::new(pretrained, settings.centroid)?;
        model.make_inductive();
        let shots = check(support, settings)?;
        let (pack, _) = model.pack(support, data, workers)?;
        let learner = model.ready(workers)?;
        learner.admit(&shots)?;

        let labelled = |(class, label): (&kshot_data::Class, u32)| {
            class.images.clone().map(move |image| Sample { image, label, ..Sample::default() })
        };
        let samples: Vec<_> = support.classes.iter().zip(0..).flat_map(labelled).collect();
        let (rows, features) = read(&learner, &pack, &samples, settings.none_of_these, workers)?;
        let mut classifier = Self {
            classes: support.classes.iter().map(|class| class.name.clone()).collect(),
            outliers: settings.none_of_these.then(|| Outliers::new(&samples, &features, shots.len())),
            support: samples,
            rows,
            temperature: 1.0,
            calibration: Calibration::None,
            model,
            learner,
        };
        (classifier.temperature, classifier.calibration) = match classifier.model.temperature {
            Some(temperature) => (temperature, Calibration::Validation),
            None => classifier
                .leave_out(workers)?
                .temperature()
                .map_or((1.0, Calibration::None), |own| (own, Calibration::Support)),
        };
        Ok(classifier)
    }

    fn predict(
        &self,
        (inputs, data): (&Catalog, &Data),
        workers: &mut dyn Workers,
    ) -> Result<Vec<Prediction>, Failure> {
        let ((pack, _), mut predictions) = (self.model.pack(inputs, data, workers)?, Vec::new());
        let all = Vec::from_iter((0..inputs.image_count() as u32).map(|image| Sample { image, ..Sample::default() }));
        // A part at a time, so that memory does not follow the inputs.
        for samples in all.chunks(16 * QUERIES) {
            let (rows, features) = read(&self.learner, &pack, samples, self.outliers.is_some(), workers)?;
            let queries = Vec::from_iter(
                (0..samples.len()).map(|row| Sample { image: (self.support.len() + row) as u32, ..Sample::default() }),
            );
            let episodes =
                Vec::from_iter(queries.chunks(QUERIES).map(|query| self.episode(self.support.clone(), query.to_vec())));
            let answers = self.learner.method.answer(Some(&*self.pack_with(&rows, workers)?), &episodes, workers)?;
            for (row, logits) in answers.iter().flat_map(|(logits, _)| logits.chunks(self.classes.len())).enumerate() {
                let input = inputs.image_name(samples[row].image as usize);
                if !are_sound(logits) {
                    return Err(Failure::internal(format!("the model's answer for {input:?} is not a number")));
                }
                let known = self.outliers.as_ref().is_none_or(|outliers| outliers.admit(&features[row]));
                let likeliest = prediction(input, (logits, self.temperature), &self.classes);
                predictions.push(Prediction { label: likeliest.label.filter(|_| known), ..likeliest });
            }
        }
        Ok(predictions)
    }

    fn episode(&self, support: Vec<Sample>, query: Vec<Sample>) -> Episode {
        Episode { ways: self.classes.len() as u32, support, query, ..Episode::default() }
    }

    /// The support set, and then these `rows`.
    fn pack_with(&self, rows: &[u8], workers: &dyn Workers) -> Result<Arc<Pack>, Failure> {
        let mut writer = PackWriter::new(self.rows.len() / self.support.len(), workers.spool());
        writer.write(&self.rows).and_then(|()| writer.write(rows))?;
        Ok(Arc::new(writer.finish()?))
    }

    /// The answers for examples that are left out, one of each class that has several at a time.
    fn leave_out(&self, workers: &mut dyn Workers) -> Result<Answers, Failure> {
        let classes = || self.support.chunk_by(|a, b| a.label == b.label).filter(|class| class.len() > 1);
        let round = |round: usize| {
            let query: Vec<_> = classes().map(|class| class[round % class.len()]).collect();
            let kept = |sample: &Sample| query.binary_search_by_key(&sample.image, |own| own.image).is_err();
            self.episode(self.support.iter().copied().filter(kept).collect(), query)
        };
        let episodes: Vec<_> = (0..classes().map(<[_]>::len).max().unwrap_or(0).min(ROUNDS)).map(round).collect();
        let mut answers = Answers::default();
        for (episode, (logits, _)) in episodes.iter().zip(self.learner.method.answer(
            Some(&*self.pack_with(&[], workers)?),
            &episodes,
            workers,
        )?) {
            answers.extend(&logits, episode.query.iter().map(|query| query.label));
        }
        Ok(answers)
    }
}

/// Gives how many examples each class has.
fn check(support: &Catalog, settings: &AdaptSettings) -> Result<Vec<usize>, Failure> {
    let shots: Vec<_> = support.classes.iter().map(|class| class.images.len()).collect();
    let problem = match support.classes.iter().find(|class| class.name.is_empty() || class.images.is_empty()) {
        Some(class) if class.name.is_empty() => {
            format!(
                "has {:?} with no class; lay its images out as CLASS/IMAGE",
                support.image_name(class.images.start as usize)
            )
        }
        Some(class) => format!("has no example of the class {:?}", class.name),
        None if !(2..=MOST_CLASSES).contains(&shots.len()) => {
            format!("must have 2 to {MOST_CLASSES} classes, and has {}", shots.len())
        }
        None if support.image_count() > MOST_EXAMPLES => {
            format!("has more than {MOST_EXAMPLES} examples; train on those")
        }
        None if settings.none_of_these && shots.contains(&1) => {
            "needs two examples of each class to tell what is none of them".to_owned()
        }
        None => return Ok(shots),
    };
    Err(Failure::bad_input(format!("the support set {problem}")))
}

/// The bytes of `samples` as the method reads them, and their unit features if they are `wanted`.
fn read(
    learner: &Learner,
    pack: &Pack,
    samples: &[Sample],
    wanted: bool,
    workers: &mut dyn Workers,
) -> Result<(Vec<u8>, Vec<Vec<f64>>), Failure> {
    let features = if learner.on_features || wanted { learner.embed(pack, samples, workers)? } else { Vec::new() };
    let rows = if learner.on_features { bytemuck::cast_slice(&features).to_vec() } else { pack.read(samples) };
    let unit = |row: &[f32]| {
        let row: Vec<_> = row.iter().map(|&value| f64::from(value)).collect();
        let length = dot(&row, &row).sqrt().max(f64::MIN_POSITIVE);
        row.into_iter().map(|value| value / length).collect()
    };
    Ok((rows, features.chunks(learner.backbone.width).filter(|_| wanted).map(unit).collect()))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn cosine(unit: &[f64], other: &[f64]) -> f64 {
    dot(unit, other) / dot(other, other).sqrt().max(f64::MIN_POSITIVE)
}

impl Outliers {
    fn new(samples: &[Sample], features: &[Vec<f64>], classes: usize) -> Self {
        let mut sums = vec![vec![0.0; features[0].len()]; classes];
        for (sample, own) in samples.iter().zip(features) {
            sums[sample.label as usize].iter_mut().zip(own).for_each(|(sum, value)| *sum += value);
        }
        // The nearest class, whether or not it is the example's own, as for an input.
        let with_the_rest = |(sample, own): (&Sample, &Vec<f64>)| {
            let rest = Vec::from_iter(sums[sample.label as usize].iter().zip(own).map(|(sum, value)| sum - value));
            let others = sums.iter().zip(0..).filter(|&(_, label)| label != sample.label);
            others.map(|(sum, _)| cosine(own, sum)).fold(cosine(own, &rest), f64::max)
        };
        let mut cosines: Vec<_> = samples.iter().zip(features).map(with_the_rest).collect();
        cosines.sort_by(f64::total_cmp);
        Self { least: cosines[((FALSE_ALARMS * (cosines.len() + 1) as f64) as usize).saturating_sub(1)], sums }
    }

    fn admit(&self, features: &[f64]) -> bool {
        self.sums.iter().any(|sum| cosine(features, sum) >= self.least)
    }
}
