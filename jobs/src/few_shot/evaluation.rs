//! Scoring one version of the weights on a fixed set of episodes.

use std::{collections::BTreeMap, ops::Range};

use kshot_data::Split;
use kshot_proto::{Object, v1};
use serde::{Deserialize, Serialize};

use super::{preview::Glimpse, problem::calibrating};
use crate::{
    bands::Bands,
    calibration::Answers,
    statistics::{ci95, mean},
};

/// The weights as they were after some update.
#[derive(Clone)]
pub struct Version {
    pub update: u64,
    pub weights: Object,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// Of the accuracy or, in regression, of the squared error.
    mean: f64,
    ci95: f64,
    episodes: u32,
    regression: bool,
    /// That which calibrates its logits.
    pub temperature: Option<f64>,
}

pub struct Evaluation {
    pub version: Version,
    /// Set once every episode is in.
    pub score: Option<Score>,
    /// By episode number, so that the order of arrival does not change the sum.
    values: Vec<f32>,
    /// The logits and the queries of the first episodes, by their numbers too.
    logits: BTreeMap<usize, (Vec<f32>, Vec<v1::Sample>)>,
    issued: usize,
    received: usize,
}

impl Evaluation {
    pub fn new(version: Version, episodes: usize) -> Self {
        Self { version, score: None, values: vec![0.0; episodes], logits: BTreeMap::new(), issued: 0, received: 0 }
    }

    /// The next `most` episodes that have not been given out.
    pub fn next_episodes(&mut self, most: usize) -> Option<Range<usize>> {
        let range = self.issued..self.values.len().min(self.issued + most);
        self.issued = range.end;
        (self.score.is_none() && !range.is_empty()).then_some(range)
    }

    /// Comes before [`Self::record`]. `episode` gives one by its number.
    pub fn keep_logits(&mut self, numbers: Range<usize>, logits: &[f32], episode: impl Fn(usize) -> v1::Episode) {
        for (number, logits) in numbers.clone().zip(logits.chunks((logits.len() / numbers.len()).max(1))) {
            let episode = episode(number);
            if number < calibrating(&episode) {
                self.logits.insert(number, (logits.to_vec(), episode.query));
            }
        }
    }

    /// Once it has a score.
    pub fn glimpse(&self, split: Split) -> Option<Glimpse> {
        let (logits, _) = self.score.and(self.logits.get(&0))?;
        Some(Glimpse { split, update: self.version.update, logits: logits.clone() })
    }

    /// Once it has a score.
    pub fn calibration(&self, temperature: f64) -> Option<v1::CalibrationSummary> {
        if self.score?.regression { self.bands().summary(temperature) } else { self.answers().summary(temperature) }
    }

    fn answers(&self) -> Answers {
        let mut answers = Answers::default();
        self.logits.values().for_each(|(logits, queries)| answers.extend(logits, queries.iter().map(|own| own.label)));
        answers
    }

    fn bands(&self) -> Bands {
        Bands::new(self.logits.values().map(|(answers, queries)| (answers.as_slice(), queries.as_slice())))
    }

    pub fn record(&mut self, episodes: Range<usize>, outcomes: &[v1::EpisodeOutcome], regression: bool) {
        self.received += episodes.len();
        for (value, outcome) in self.values[episodes].iter_mut().zip(outcomes) {
            *value = match (regression, outcome.non_finite) {
                (true, false) => outcome.loss,
                (true, true) => f32::MAX,
                (false, false) => outcome.accuracy,
                // The largest of NaNs is whichever comes first, which is right by luck in one query out of `ways`.
                (false, true) => 0.0,
            };
        }
        if self.received == self.values.len() {
            let values = Vec::from_iter(self.values.iter().map(|&value| f64::from(value)));
            let ci95 = ci95(&values).expect("a job has two episodes or more");
            let temperature = if regression { self.bands().temperature() } else { self.answers().temperature() };
            self.score =
                Some(Score { mean: mean(&values), ci95, episodes: values.len() as u32, regression, temperature });
        }
    }

    /// The higher the better.
    pub fn merit(&self) -> Option<f64> {
        self.score.map(|score| if score.regression { -score.mean } else { score.mean })
    }

    pub fn message(&self) -> Option<v1::Score> {
        let Score { mean, ci95, episodes, regression, .. } = self.score?;
        let (accuracy, squared_error) = if regression { (None, Some(mean)) } else { (Some(mean), None) };
        Some(v1::Score { update: self.version.update, accuracy, squared_error, ci95, episodes, deviation: None })
    }
}
