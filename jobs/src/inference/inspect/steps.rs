//! Accuracy by inner step.

use std::sync::Arc;

use kshot_data::{EpisodeShape, Pack, Split};
use kshot_proto::v1::{Failure, JobSpec};
use serde_json::json;

use super::{Section, markup::charts};
use crate::{
    inference::{Learner, TestSet, Trial, Workers, evaluate::predicted},
    plot::Chart,
    statistics::{ci95, mean},
};

/// Each count of steps starts from the beginning, so only these and the last are tried.
const STEPS: [usize; 9] = [0, 1, 2, 3, 5, 10, 20, 50, 100];
/// There are as many episodes as compute about this many values of maps, which takes a few seconds.
const VALUES: usize = 400_000_000;
const EPISODES: [usize; 2] = [10, 500];

/// If the method takes steps that can be cut short, and the data has episodes like those of the `job`.
pub fn section(
    learner: &Learner,
    (set, pack): (&TestSet, Arc<Pack>),
    job: &JobSpec,
    workers: &mut dyn Workers,
) -> Result<Option<Section>, Failure> {
    let parts = learner.method.by_steps();
    let (Some(own), Some(last)) = (job.episodes, parts.len().checked_sub(1)) else { return Ok(None) };
    let steps = Vec::from_iter(STEPS.into_iter().filter(|&steps| steps < last).chain([last]));
    let (ways, shots, queries) = (own.ways(), own.shots(), own.queries().min(5));
    let images: usize =
        steps.iter().map(|steps| ways as usize * ((3 * steps + 1) * shots as usize + queries as usize)).sum();
    let values: usize = learner.backbone.layers.iter().map(|own| (own.side.pow(2) * own.channels) as usize).sum();
    let count = (VALUES / (images * values * learner.method.model.method.unwrap_or_default().samples()))
        .clamp(EPISODES[0], EPISODES[1]);

    let shape = EpisodeShape { ways, shots, queries, ..EpisodeShape::default() };
    let Ok(trials) = set.draw(Split::Test, shape, (job.seed(), count as u32)) else { return Ok(None) };
    let mut episodes = Vec::from_iter(trials.iter().map(|trial| trial.episode.clone()));
    let (pack, mut points) = (learner.inputs(pack, &mut episodes, workers)?, Vec::new());
    let accuracy = |(trial, (logits, _)): (&Trial, (Vec<f32>, f32))| {
        let right = predicted(&logits, trial)
            .zip(&trial.episode.query)
            .filter(|(own, query)| *own == Some(query.label as usize));
        right.count() as f64 / trial.episode.query.len() as f64
    };
    for steps in steps {
        let each =
            Vec::from_iter(trials.iter().zip(parts[steps].answer(Some(&pack), &episodes, workers)?).map(accuracy));
        points.push((steps, mean(&each), ci95(&each).unwrap_or_default()));
    }
    let line =
        Vec::from_iter(points.iter().map(|&(steps, accuracy, ci95)| [steps as f64, 100.0 * accuracy, 100.0 * ci95]));
    let each =
        Vec::from_iter(line.iter().map(|[steps, accuracy, _]| format!("{accuracy:.1}% after {steps}"))).join(", ");
    Ok(Some(Section {
        key: "steps",
        title: "Accuracy by inner step",
        guide: "The same held-out episodes, with the adaptation cut short.",
        finding: format!("{count} episodes score {each}"),
        figures: points
            .iter()
            .map(|(steps, accuracy, ci95)| json!({"steps": steps, "accuracy": accuracy, "ci95": ci95}))
            .collect(),
        body: charts([Chart::of_accuracy("inner steps", &[("", line)])]),
    }))
}
