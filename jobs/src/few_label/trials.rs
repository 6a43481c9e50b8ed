//! Dividing a set's labels into those that a method gets, and those that it is scored on.

use kshot_data::Rng;

use super::{report::Outcome, set::Set, study::Study};
use crate::script::{Decision, Result};

pub struct Trial {
    pub draw: u32,
    /// Rows with their labels, in order.
    pub labelled: Vec<(u32, u32)>,
    /// The same, of the test set if there is one.
    pub scored: Vec<(u32, u32)>,
    /// The job's model and labels come from this one.
    pub writes: bool,
    /// For whatever its methods draw.
    pub seed: u64,
}

pub struct Trials {
    pub all: Vec<Trial>,
    /// In words.
    pub protocol: String,
}

/// Each class's rows, in random order.
pub fn shuffled(classes: &[Vec<u32>], rng: &mut Rng) -> Vec<Vec<u32>> {
    classes.iter().map(|rows| rng.choose(rows.len(), rows.len()).into_iter().map(|at| rows[at]).collect()).collect()
}

/// The rows with their labels for which `is_first` holds, and the others. It takes a row's class and its place there.
pub fn divide(classes: &[Vec<u32>], is_first: impl Fn(usize, usize) -> bool) -> [Vec<(u32, u32)>; 2] {
    let mut parts = [Vec::new(), Vec::new()];
    for (class, rows) in classes.iter().enumerate() {
        rows.iter()
            .enumerate()
            .for_each(|(place, &row)| parts[usize::from(!is_first(class, place))].push((row, class as u32)));
    }
    parts.iter_mut().for_each(|part| part.sort_unstable());
    parts
}

impl Trials {
    pub fn new(study: &Study, set: &Set, test: Option<&Set>) -> Result<Self> {
        let (options, takes_labels, classes) = (study.spec.trials, study.spec.goal.takes_labels(), set.by_class());
        let shots = if takes_labels { options.shots.map(|shots| shots as usize) } else { Some(0) };
        if let Some(class) = classes.iter().position(|rows| !rows.is_empty() && Some(rows.len()) < shots) {
            let (count, name) = (classes[class].len(), &set.classes[class]);
            return Err(set.refuse(format!(
                "has {count} labels of the class {name:?}, and `trials.shots` is {}",
                options.shots()
            )));
        }
        let folds = if shots.is_none() && test.is_none() { options.folds() as usize } else { 0 };
        let trial = |draw, [labelled, rest]: [Vec<_>; 2], writes| {
            let scored = test.map_or(rest, Set::labelled);
            Trial { draw, labelled, scored, writes, seed: study.rng("trial", draw).bits() }
        };

        let mut all = Vec::new();
        for draw in 0..options.draws() {
            let classes = shuffled(&classes, &mut study.rng("labels", draw));
            if folds == 0 || draw == 0 {
                all.push(trial(draw, divide(&classes, |_, place| shots.is_none_or(|shots| place < shots)), draw == 0));
            }
            // The only label of a class is never held out.
            let trains = |fold, class: usize, place| classes[class].len() == 1 || (class + place) % folds != fold;
            all.extend(
                (0..folds).map(|fold| trial(draw, divide(&classes, |class, place| trains(fold, class, place)), false)),
            );
        }
        all.retain(|trial| trial.writes || !trial.scored.is_empty());

        let given = match shots {
            Some(0) => "no labels of the target".to_owned(),
            Some(shots) => format!("{shots} labels a class"),
            None => format!("{} labels", set.labelled().len()),
        };
        let scored = match test {
            _ if all.iter().all(|trial| trial.scored.is_empty()) => {
                "not scored, since no label is left to score by".to_owned()
            }
            Some(_) => "scored on `test_data`".to_owned(),
            None if folds > 0 => format!("scored by {folds}-fold cross-validation"),
            None => "scored on the labels held back".to_owned(),
        };
        Ok(Self { all, protocol: format!("{given}; {scored}") })
    }
}

impl Trial {
    /// Of the method and of its control.
    pub fn outcome(&self, decisions: [&[Decision]; 2]) -> Outcome {
        Outcome::of(self.draw, &self.scored, decisions)
    }
}
