//! Scoring a model on sets of episodes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use kshot_data::{Catalog, Draw, EpisodeShape, Sampler, Split, Splits, Spool, sources};
use kshot_proto::v1::{Data, Episode, Failure, GroupScore, Sample};

use super::{Learner, Model, Workers};
use crate::{
    calibration::{Answers, MOST_LOGITS, are_sound, likeliest},
    few_shot::fingerprint,
    statistics::{Tallies, ci95, mean},
};

/// Episodes are held in memory.
const MOST_SAMPLES: u64 = 20_000_000;

/// Data, and which of its classes are for testing.
pub struct TestSet {
    pub data: Data,
    pub catalog: Catalog,
    /// The name of `data` in a job, which decides its default split.
    table: &'static str,
}

#[derive(Clone)]
pub struct Trial {
    pub episode: Episode,
    /// What each label stands for.
    pub labels: Vec<String>,
}

/// Episodes that are scored together.
pub type Trials = Vec<Trial>;

pub struct Evaluated {
    /// Each episode's accuracy.
    pub episodes: Vec<f64>,
    pub classes: Vec<GroupScore>,
    pub groups: Vec<GroupScore>,
    /// From the most frequent.
    pub confusions: Vec<Confusion>,
    /// The expected calibration error as the method gives its logits, and at the model's temperature.
    pub calibration_errors: [Option<f64>; 2],
    /// The mean over the queries, in the same two ways.
    pub log_likelihoods: [Option<f64>; 2],
    /// False if its card says that it was trained without any of these classes.
    pub may_have_seen_classes: bool,
}

pub struct Confusion {
    pub label: String,
    pub predicted: String,
    pub count: u64,
}

/// One episode in full.
pub struct Replay {
    /// Each query's answer, unless that is not a number.
    pub predicted: Vec<Option<usize>>,
    /// The queries' loss after each inner step, or just the last.
    pub losses: Vec<f32>,
}

impl TestSet {
    /// `table` is "data" for a set that was trained on, and "test_data" for any other.
    pub fn open(data: Data, table: &'static str, spool: &Spool) -> Result<Self, Failure> {
        Ok(Self { catalog: sources::open(&data, spool)?, data, table })
    }

    pub(super) fn splits(&self) -> Result<Splits, Failure> {
        Ok(Splits::new(&self.catalog.classes, &self.data, self.table)?)
    }

    /// The first `count` episodes of `split`, as a job with this `seed` draws them.
    pub fn draw(&self, split: Split, shape: EpisodeShape, (seed, count): (u64, u32)) -> Result<Trials, Failure> {
        if u64::from(count) * u64::from(shape.ways) * u64::from(shape.shots + shape.queries) > MOST_SAMPLES {
            return Err(Failure::bad_input(format!(
                "the episodes hold more than {MOST_SAMPLES} images in all; ask for fewer"
            )));
        }
        self.catalog.require_classes(&self.data, self.table)?;
        let sampler = Sampler::new(&self.splits()?, split, ("episodes", shape), seed)?;
        let name = |class: &[Sample]| match (&self.catalog.class_of(class[0].image).name, class[0].quarter_turns) {
            (name, 0) => name.clone(),
            (name, turns) => format!("{name}/rot{:03}", 90 * turns),
        };
        let trial = |episode: Episode| Trial {
            labels: episode.support.chunk_by(|a, b| a.label == b.label).map(name).collect(),
            episode,
        };
        Ok((0..count.into()).map(|number| trial(sampler.episode(number))).collect())
    }

    /// Each image is decoded once, and embedded at most once, for all the `sets`.
    pub fn evaluate(
        &self,
        model: &Model,
        sets: &[Trials],
        workers: &mut dyn Workers,
    ) -> Result<Vec<Evaluated>, Failure> {
        let (pack, hashes) = model.pack(&self.catalog, &self.data, workers)?;
        let (learner, mut episodes) = prepare(model, sets.iter().flatten(), workers)?;
        let pack = learner.inputs(Arc::new(pack), &mut episodes, workers)?;
        let (unseen, mut rest): (HashSet<_>, _) =
            (model.pretrained.card.unseen_classes.iter().collect(), episodes.as_slice());
        let mut evaluate = |trials: &Trials| {
            let answers = learner.method.answer(
                Some(&pack),
                rest.split_off(..trials.len()).expect("it holds every set"),
                workers,
            )?;
            let used: HashSet<_> = trials
                .iter()
                .flat_map(|trial| &trial.episode.query)
                .map(|query| &self.catalog.class_of(query.image).images)
                .collect();
            let may_have_seen_classes = !used.into_iter().all(|images| unseen.contains(&fingerprint(images, &hashes)));
            Ok(Evaluated { may_have_seen_classes, ..self.score(trials, &answers, model.temperature) })
        };
        sets.iter().map(&mut evaluate).collect()
    }

    pub fn replay(&self, model: &Model, trial: &Trial, workers: &mut dyn Workers) -> Result<Replay, Failure> {
        let (pack, _) = model.pack(&self.catalog, &self.data, workers)?;
        let (learner, mut episodes) = prepare(model, [trial].into_iter(), workers)?;
        let pack = learner.inputs(Arc::new(pack), &mut episodes, workers)?;
        let mut parts = learner.method.by_steps();
        parts.pop();
        let mut answers = Vec::new();
        for part in parts.iter().skip(1).chain([&learner.method]) {
            answers.extend(part.answer(Some(&pack), &episodes, workers)?);
        }
        let predicted = predicted(&answers[answers.len() - 1].0, trial).collect();
        Ok(Replay { predicted, losses: answers.into_iter().map(|(_, loss)| loss).collect() })
    }

    fn score(&self, trials: &[Trial], answers: &[(Vec<f32>, f32)], temperature: Option<f64>) -> Evaluated {
        let (mut classes, mut groups, mut confused) = (Tallies::default(), Tallies::default(), BTreeMap::new());
        let (mut episodes, mut kept, mut logits_seen) = (Vec::new(), Answers::default(), 0);
        for (trial, (logits, _)) in trials.iter().zip(answers) {
            let queries: Vec<_> = trial.episode.query.iter().zip(predicted(logits, trial)).collect();
            let marked = || queries.iter().map(|&(query, predicted)| (query, predicted == Some(query.label as usize)));
            episodes.push(marked().filter(|(_, right)| *right).count() as f64 / queries.len() as f64);
            classes.record(marked().map(|(query, right)| (trial.labels[query.label as usize].as_str(), right)));
            groups.record(
                marked()
                    .filter_map(|(query, right)| Some((self.catalog.class_of(query.image).group.as_deref()?, right))),
            );
            for (label, predicted) in
                queries.iter().filter_map(|&(query, predicted)| Some((query.label as usize, predicted?)))
            {
                if label != predicted {
                    *confused.entry((&trial.labels[label], &trial.labels[predicted])).or_insert(0) += 1;
                }
            }
            if logits_seen < 10 * MOST_LOGITS {
                kept.extend(logits, trial.episode.query.iter().map(|query| query.label));
                logits_seen += logits.len();
            }
        }
        let confusion = |((label, predicted), count): ((&String, &String), u64)| Confusion {
            label: label.clone(),
            predicted: predicted.clone(),
            count,
        };
        let mut confusions: Vec<_> = confused.into_iter().map(confusion).collect();
        confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
        let calibration_errors = [Some(1.0), temperature].map(|temperature| kept.error(temperature?));
        let log_likelihoods = [Some(1.0), temperature].map(|temperature| kept.log_likelihood(temperature?));
        Evaluated {
            log_likelihoods,
            episodes,
            classes: classes.scores(),
            groups: groups.scores(),
            confusions,
            calibration_errors,
            may_have_seen_classes: true,
        }
    }
}

impl Evaluated {
    pub fn accuracy(&self) -> f64 {
        mean(&self.episodes)
    }

    pub fn ci95(&self) -> Option<f64> {
        ci95(&self.episodes)
    }
}

fn prepare<'a>(
    model: &Model,
    trials: impl Iterator<Item = &'a Trial>,
    workers: &mut dyn Workers,
) -> Result<(Learner, Vec<Episode>), Failure> {
    let (learner, mut episodes) = (model.ready(workers)?, Vec::new());
    for Trial { episode, labels } in trials {
        let mut shots = vec![0; labels.len()];
        episode.support.iter().for_each(|sample| shots[sample.label as usize] += 1);
        learner.admit(&shots)?;
        let unlabelled = if model.takes_unlabelled() { episode.unlabelled.clone() } else { Vec::new() };
        episodes.push(Episode { unlabelled, ..episode.clone() });
    }
    Ok((learner, episodes))
}

pub(super) fn predicted<'a>(logits: &'a [f32], trial: &Trial) -> impl Iterator<Item = Option<usize>> + use<'a> {
    logits.chunks(trial.labels.len()).map(|row| are_sound(row).then(|| likeliest(row)))
}
