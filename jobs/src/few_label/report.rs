//! Scores beside their controls, and the files that a few-label job leaves.

use kshot_data::formats::text;
use kshot_proto::{
    document::{choice, to_json},
    v1::{FewLabelSummary, JobResult, Score, ScoreLine},
};

use super::{
    features::Features,
    model,
    set::Set,
    study::{Learned, Study, others},
};
use crate::{
    Finished, MODEL_FILE,
    model_file::sha256,
    script::{Decision, Desk, Result},
    statistics::{ci95, deviation, mean},
};

pub const LABELS_FILE: &str = "labels.csv";

/// How a method and its control did on the same rows.
#[derive(Clone, Copy)]
pub struct Outcome {
    pub draw: u32,
    pub accuracies: [f64; 2],
    pub rows: usize,
}

impl Outcome {
    /// A row that has no answer is wrong.
    pub fn of(draw: u32, scored: &[(u32, u32)], decisions: [&[Decision]; 2]) -> Self {
        let right =
            |own: &[Decision]| scored.iter().filter(|&&(row, label)| own[row as usize].class == Some(label)).count();
        Self {
            draw,
            accuracies: decisions.map(|own| right(own) as f64 / scored.len().max(1) as f64),
            rows: scored.len(),
        }
    }

    /// The `folds` of one draw as one.
    pub fn pooled(folds: &[Self]) -> Self {
        let rows = folds.iter().map(|fold| fold.rows).sum::<usize>();
        let right = |side: usize| folds.iter().map(|fold| fold.accuracies[side] * fold.rows as f64).sum::<f64>();
        Self { draw: folds[0].draw, accuracies: [0, 1].map(|side| right(side) / rows.max(1) as f64), rows }
    }
}

/// `None` if no row was scored.
pub fn line(name: impl Into<String>, outcomes: impl IntoIterator<Item = Outcome>) -> Option<ScoreLine> {
    let mut outcomes = Vec::from_iter(outcomes.into_iter().filter(|outcome| outcome.rows > 0));
    outcomes.sort_by_key(|outcome| outcome.draw);
    let draws = Vec::from_iter(outcomes.chunk_by(|a, b| a.draw == b.draw).map(Outcome::pooled));
    let rows = draws.first()?.rows as f64;
    let [method, control] = [0, 1].map(|side| Vec::from_iter(draws.iter().map(|draw| draw.accuracies[side])));
    let gains = Vec::from_iter(method.iter().zip(&control).map(|(method, control)| method - control));
    let [method, control] = [method, control].map(|accuracies| Some(score(&accuracies, rows)));
    Some(ScoreLine { name: name.into(), method, control, gain_ci95: ci95(&gains) })
}

/// The interval joins that over the draws with that of a sample of `rows`, after Agresti and Coull 1998.
fn score(accuracies: &[f64], rows: f64) -> Score {
    let padded = (mean(accuracies) * rows + 2.0) / (rows + 4.0);
    let of_rows = 1.96 * (padded * (1.0 - padded) / (rows + 4.0)).sqrt();
    Score {
        accuracy: Some(mean(accuracies)),
        ci95: of_rows.hypot(ci95(accuracies).unwrap_or(0.0)),
        episodes: accuracies.len() as u32,
        deviation: deviation(accuracies),
        ..Score::default()
    }
}

/// What a job has found, and its files.
#[derive(Default)]
pub struct Report {
    pub summary: FewLabelSummary,
    pub files: Vec<(String, Vec<u8>)>,
    weights_sha256: String,
}

impl Report {
    /// Adds the model that has been `learned` from the `labelled` rows of `set`, and its labels for the other rows. Its
    /// decisions must be those on the set, or none.
    pub async fn add_outputs(
        &mut self,
        desk: &Desk,
        (set, features): (&Set, &Features),
        labelled: &[(u32, u32)],
        Learned { model, mut decisions }: Learned,
    ) -> Result<()> {
        if decisions.is_empty() {
            decisions = desk.decide(&features.table, &model).await?;
        }
        let rows = others(decisions.len(), labelled);
        self.summary.unknown = rows.iter().filter(|&&row| decisions[row as usize].class.is_none()).count() as u64;
        let line = |row: u32| {
            let (decision, input) = (decisions[row as usize], set.catalog.image_name(row as usize));
            match decision.class.and_then(|class| set.classes.get(class as usize)) {
                Some(label) => [input, label.clone(), format!("{:.4}", decision.confidence)],
                None => [input, String::new(), String::new()],
            }
        };
        let header = ["input", "label", "confidence"].map(str::to_owned);
        self.add_file(LABELS_FILE, text::write([header].into_iter().chain(rows.into_iter().map(line))));
        if !model.is_empty() {
            let stages = [features.model.clone(), model].concat();
            self.weights_sha256 = sha256(stages.iter().map(|stage| stage.weights.floats()));
            self.add_file(MODEL_FILE, model::encode(set, &stages));
        }
        Ok(())
    }

    pub fn add_file(&mut self, name: &str, contents: impl Into<Vec<u8>>) {
        self.files.push((name.to_owned(), contents.into()));
    }

    /// `control` and `protocol` are in words.
    pub fn finish(mut self, study: &Study, control: &str, protocol: String) -> Finished {
        let first = self.summary.lines.first().cloned().unwrap_or_default();
        let draws = first.method.map_or(1, |score| score.episodes);
        self.summary = FewLabelSummary {
            method: study.spec.method.clone(),
            control: control.to_owned(),
            features: describe_features(study),
            protocol: if draws > 1 { format!("{protocol}; {draws} draws") } else { protocol },
            loses: first.method.zip(first.control).is_some_and(|(method, control)| method.accuracy <= control.accuracy),
            ..self.summary
        };
        let (few_label, weights_sha256) = (Some(self.summary), self.weights_sha256);
        let result =
            JobResult { test: first.method, control: first.control, few_label, weights_sha256, ..JobResult::default() };
        Finished { result, files: self.files }
    }
}

fn describe_features(Study { spec, pretrained, .. }: &Study) -> String {
    let mut parts = vec![match pretrained {
        Some(own) => format!("{}, {}", own.source, if spec.frozen { "frozen" } else { "trained further" }),
        None if spec.data.input() == kshot_proto::v1::Input::Images => {
            format!("{0}x{0} pixels", spec.data.image_size())
        }
        None => "the vectors given".to_owned(),
    }];
    if let Some(features) = &spec.features {
        parts.extend(to_json(features)["normalize"].as_str().map(|how| format!("normalised by {how}")));
        parts.extend(features.standardize().then(|| "standardised".to_owned()));
        parts.extend(features.pca.map(|count| format!("{count} principal components")));
    }
    let network = kshot_proto::v1::Network { kind: spec.network.clone(), ..Default::default() };
    parts.extend(spec.network.as_ref().map(|_| format!("into a trained {}", choice(&network))));
    parts.join(", ")
}
