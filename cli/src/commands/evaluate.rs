//! `kshot evaluate`: one model on any episodes.

use std::path::PathBuf;

use kshot_jobs::inference::{Confusion, Evaluated, Model, Replay, TestSet, Trial, Trials};
use kshot_proto::{
    document::to_json,
    v1::{Failure, GroupScore, Sample},
};
use serde_json::{Value, json};

use super::{
    scratch,
    test_episodes::{TestEpisodes, job_of, problem, shape},
};
use crate::{
    files, report,
    sheet::{self, Thumbnail},
    text::{columns, percent, table},
    workers::WorkerArguments,
};

const SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Evaluate {
    /// The output folder of a finished run, or a hub model's folder or name
    #[arg(long, value_name = "DIR|NAME")]
    model: String,
    /// Use the nearest centroid of the model's features, in place of its method
    #[arg(long)]
    centroid: bool,
    #[command(flatten)]
    episodes: TestEpisodes,
    /// Show only this episode, counting from 0: its answers, and its loss after each inner step
    #[arg(long, value_name = "N")]
    replay: Option<usize>,
    /// Write that episode's images, as SVG
    #[arg(long, value_name = "FILE", requires = "replay")]
    sheet: Option<PathBuf>,
    /// Print everything as JSON: each episode, class, group and confusion
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workers: WorkerArguments,
}

impl Evaluate {
    pub async fn execute(self) -> Result<String, Failure> {
        let (from, job) = (files::model(&self.model)?, job_of(&self.model)?);
        let Self { centroid, episodes, replay, sheet, json, workers, .. } = self;
        let work = scratch::session(&workers, move |workers| {
            let model = Model::load(&from, centroid)?;
            let (set, sets) = episodes.open(job, workers.spool())?;
            let Some(number) = replay else {
                let scores = set.evaluate(&model, &sets, workers)?;
                let results = sets.iter().zip(&scores);
                return Ok(match json {
                    true => format!(
                        "{:#}\n",
                        json!({"method": model.method_name(), "transductive": model.is_transductive(), "results": Value::from_iter(results.map(as_json))})
                    ),
                    false => Vec::from_iter(results.map(|result| summary(&model, result))).join("\n"),
                });
            };
            let count = sets.iter().flatten().count();
            let trial = sets.iter().flatten().nth(number).ok_or_else(|| {
                Failure::bad_input(format!("`--replay` must be below {count}, the number of episodes"))
            })?;
            let replay = set.replay(&model, trial, workers)?;
            if let Some(path) = sheet {
                sheet::write(&path, &thumbnails(trial, &replay), &set.catalog, model.preprocessing(&set.data)?)?;
            }
            Ok(replayed(&set, trial, &replay, json))
        });
        work.await
    }
}

fn as_json((trials, score): (&Trials, &Evaluated)) -> Value {
    let ((ways, shots), [uncalibrated, calibrated]) = (shape(trials), score.calibration_errors);
    let confusion = |Confusion { label, predicted, count }: &Confusion| json!({"label": label, "predicted": predicted, "count": count});
    json!({
        "ways": ways,
        "shots": shots,
        "accuracy": score.accuracy(),
        "ci95": score.ci95(),
        "may_have_seen_classes": score.may_have_seen_classes,
        "calibration": {
            "error": calibrated,
            "uncalibrated_error": uncalibrated,
            "log_likelihood": score.log_likelihoods[1],
            "uncalibrated_log_likelihood": score.log_likelihoods[0],
        },
        "episodes": score.episodes,
        "classes": Value::from_iter(score.classes.iter().map(to_json)),
        "groups": Value::from_iter(score.groups.iter().map(to_json)),
        "confusions": Value::from_iter(score.confusions.iter().map(confusion)),
    })
}

fn summary(model: &Model, (trials, score): (&Trials, &Evaluated)) -> String {
    let mode = if model.is_transductive() { "transductive" } else { "inductive" };
    let seen = if score.may_have_seen_classes { "that the model may have seen" } else { "that were held out" };
    let mut rows = vec![
        ("protocol", format!("{}, {}, {mode}", problem(trials), model.method_name())),
        (
            "accuracy",
            format!("{}% on {} episodes of classes {seen}", percent(score.accuracy(), score.ci95()), trials.len()),
        ),
    ];
    if let ([Some(a), Some(b)], [Some(c), Some(d)]) = (score.calibration_errors, score.log_likelihoods) {
        rows.extend(report::calibration([a, b], [c, d]));
    }
    for (title, scores) in [("worst classes", &score.classes), ("worst groups", &score.groups)] {
        let mut scores: Vec<_> = scores.iter().collect();
        scores.sort_by(|a, b| a.accuracy.total_cmp(&b.accuracy));
        let line = |own: &GroupScore| format!("{}% {:?}", percent(own.accuracy, own.ci95), own.name);
        rows.extend([title, "", ""].into_iter().zip(scores.into_iter().take(SHOWN).map(line)));
    }
    let line = |Confusion { label, predicted, count }: &Confusion| format!("{count} times {label:?} as {predicted:?}");
    rows.extend(["most confused", "", ""].into_iter().zip(score.confusions.iter().take(SHOWN).map(line)));
    columns(rows)
}

fn replayed(set: &TestSet, trial: &Trial, replay: &Replay, as_json: bool) -> String {
    let label = |label: Option<usize>| label.map(|label| trial.labels[label].clone());
    let queries = || {
        trial.episode.query.iter().zip(&replay.predicted).map(|(query, &predicted)| {
            (set.catalog.image_name(query.image as usize), trial.labels[query.label as usize].clone(), label(predicted))
        })
    };
    if as_json {
        let queries =
            queries().map(|(input, label, predicted)| json!({"input": input, "label": label, "predicted": predicted}));
        return format!("{:#}\n", json!({"losses": replay.losses, "queries": Value::from_iter(queries)}));
    }
    let row = |(input, label, predicted): (_, String, Option<String>)| {
        let verdict = if predicted.as_ref() == Some(&label) { "" } else { "wrong" };
        [input, label, predicted.unwrap_or_default(), verdict.to_owned()]
    };
    let rows =
        Vec::from_iter([["query", "label", "predicted", ""].map(str::to_owned)].into_iter().chain(queries().map(row)));
    let losses = Vec::from_iter(replay.losses.iter().map(|loss| format!("{loss:.3}"))).join(", ");
    format!(
        "{}\nloss of the queries{}: {losses}\n",
        table(&rows),
        if replay.losses.len() > 1 { " after each step" } else { "" }
    )
}

/// For each class, its support in grey frames, and then its queries in green or red ones.
fn thumbnails(trial: &Trial, replay: &Replay) -> Vec<(String, Vec<Thumbnail>)> {
    let mut rows: Vec<_> = trial.labels.iter().map(|label| (label.clone(), Vec::new())).collect();
    let mut add = |sample: &Sample, mark| rows[sample.label as usize].1.push(Thumbnail { sample: *sample, mark });
    trial.episode.support.iter().for_each(|sample| add(sample, None));
    for (query, predicted) in trial.episode.query.iter().zip(&replay.predicted) {
        let colour = if *predicted == Some(query.label as usize) { "#1a9850" } else { "#d73027" };
        add(query, Some((colour, predicted.map(|label| format!("as {}", trial.labels[label])).unwrap_or_default())));
    }
    rows
}
