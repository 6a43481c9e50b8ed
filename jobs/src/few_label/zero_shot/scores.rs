//! Per-class accuracy, plain and generalised, and the handicap for seen classes that calibrates it (Chao et al. 2016).

use std::collections::BTreeMap;

use crate::{script::Rivals, statistics::mean};

/// Handicaps that are tried, at evenly spaced ranks among the leads.
const HANDICAPS: usize = 100;

/// A model's answers for rows whose labels are known. Those below `seen` are of seen classes.
pub struct Answers {
    pub rivals: Vec<Rivals>,
    pub labels: Vec<u32>,
    pub seen: u32,
}

impl Answers {
    /// The mean over the classes on one side, which are seen or not.
    fn per_class(&self, of_seen: bool, handicap: f32) -> f64 {
        let mut classes = BTreeMap::<u32, [f64; 2]>::new();
        for (own, &label) in self.rivals.iter().zip(&self.labels).filter(|(_, label)| (**label < self.seen) == of_seen)
        {
            let [right, asked] = classes.entry(label).or_default();
            *right += f64::from(label == if own.lead > handicap { own.seen } else { own.unseen });
            *asked += 1.0;
        }
        classes.values().map(|[right, asked]| right / asked).sum::<f64>() / classes.len().max(1) as f64
    }

    /// Among the unseen classes alone.
    pub fn zero_shot(&self) -> f64 {
        self.per_class(false, f32::INFINITY)
    }

    /// Among all classes: the harmonic mean, and then its two parts, seen and unseen.
    pub fn generalised(&self, handicap: f32) -> [f64; 3] {
        let [seen, unseen] = [true, false].map(|side| self.per_class(side, handicap));
        [2.0 * seen * unseen / (seen + unseen).max(f64::MIN_POSITIVE), seen, unseen]
    }
}

/// What the scores of seen classes must lose for the best harmonic mean over the `folds`.
pub fn handicap(folds: &[&Answers]) -> f32 {
    let mut leads = Vec::from_iter(folds.iter().flat_map(|fold| &fold.rivals).map(|own| own.lead));
    leads.sort_by(f32::total_cmp);
    let merit = |handicap: f32| mean(&Vec::from_iter(folds.iter().map(|fold| fold.generalised(handicap)[0])));
    let tried =
        leads.iter().step_by(leads.len().div_ceil(HANDICAPS).max(1)).chain([&0.0]).map(|&own| (merit(own), own));
    tried.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0.0, |best| best.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_count_equally_and_the_handicap_undoes_a_bias() {
        // Class 0 is seen, and always leads. Class 1 has three rows and class 2 has one, which is wrong.
        let rivals = [(1, 5.0), (1, 4.0), (1, 1.0), (1, 2.0), (1, 3.0), (1, 1.5)];
        let rivals = rivals.map(|(unseen, lead)| Rivals { seen: 0, unseen, lead }).into();
        let answers = Answers { rivals, labels: vec![0, 0, 1, 1, 1, 2], seen: 1 };
        assert_eq!((answers.zero_shot(), answers.generalised(0.0)), (0.5, [0.0, 1.0, 0.0]));
        assert_eq!(answers.generalised(handicap(&[&answers])), [2.0 / 3.0, 1.0, 0.5]);
    }
}
