//! Temperature scaling (Guo et al. 2017): one number that divides the logits, so that confidence means accuracy.

use kshot_proto::v1::CalibrationSummary;

/// Logits are kept from the first episodes, up to about this many.
pub const MOST_LOGITS: usize = 100_000;
const BINS: usize = 15;

/// Queries whose logits are finite, each with its right class.
#[derive(Clone, Default)]
pub struct Answers(Vec<(Vec<f32>, usize)>);

/// A class that a method rules out has a logit of minus infinity.
pub fn are_sound(logits: &[f32]) -> bool {
    logits.iter().all(|&logit| logit < f32::INFINITY) && logits.iter().any(|logit| logit.is_finite())
}

/// The first of the largest.
pub fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).fold(0, |best, class| if logits[class] > logits[best] { class } else { best })
}

pub fn probabilities(logits: &[f32], temperature: f64) -> Vec<f64> {
    let most = logits[likeliest(logits)];
    let odds: Vec<_> =
        logits.iter().map(|&logit| libm::exp((f64::from(logit) - f64::from(most)) / temperature)).collect();
    let total: f64 = odds.iter().sum();
    odds.into_iter().map(|own| own / total).collect()
}

impl Answers {
    /// `logits` has a row for each of the `labels`, or is empty.
    pub fn extend(&mut self, logits: &[f32], labels: impl ExactSizeIterator<Item = u32>) {
        let rows = logits.chunks((logits.len() / labels.len().max(1)).max(1)).zip(labels);
        self.0.extend(rows.filter(|(row, _)| are_sound(row)).map(|(row, label)| (row.to_vec(), label as usize)));
    }

    /// The temperature of the greatest likelihood, unless the logits tell nothing.
    ///
    /// As in Platt's scaling, the likeliest class is taken to be wrong in one answer more than were seen. Otherwise a
    /// few answers that are all right would give a temperature of 0, and certainty about everything.
    pub fn temperature(&self) -> Option<f64> {
        let finite = |logits: &[f32]| {
            Vec::from_iter(logits.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(logit)))
        };
        let (doubt, mut wanted, mut spread) = (1.0 / (self.0.len() as f64 + 2.0), 0.0, 0.0);
        let usable = || self.0.iter().filter(|(logits, label)| logits[*label].is_finite());
        for (logits, label) in usable() {
            let (best, mut others) = (f64::from(logits[likeliest(logits)]), finite(logits));
            others.sort_by(f64::total_cmp);
            let runner_up = others[others.len().saturating_sub(2)];
            wanted += (1.0 - doubt) * (f64::from(logits[*label]) - best) + doubt * (runner_up - best);
            spread += best - others[0];
        }
        if spread == 0.0 {
            return None;
        }
        // The likelihood is greatest where the expected logit is the wanted one, and that falls as the temperature rises.
        let expected = |temperature: f64| {
            let each = |(logits, _): &(Vec<f32>, usize)| {
                let (best, shares) = (f64::from(logits[likeliest(logits)]), probabilities(logits, temperature));
                logits
                    .iter()
                    .zip(shares)
                    .filter(|(_, share)| *share > 0.0)
                    .map(|(&logit, share)| share * (f64::from(logit) - best))
                    .sum::<f64>()
            };
            usable().map(each).sum::<f64>()
        };
        let usual = spread / self.0.len() as f64;
        let (mut low, mut high) = (usual / 1e3, usual * 1e3);
        for _ in 0..11 {
            let middle = (low * high).sqrt();
            (low, high) = if expected(middle) > wanted { (middle, high) } else { (low, middle) };
        }
        Some((low * high).sqrt())
    }

    pub fn summary(&self, temperature: f64) -> Option<CalibrationSummary> {
        let (log_likelihood, uncalibrated_log_likelihood) =
            (self.log_likelihood(temperature)?, self.log_likelihood(1.0)?);
        let (error, uncalibrated_error) = (self.error(temperature)?, self.error(1.0)?);
        Some(CalibrationSummary {
            temperature,
            error,
            uncalibrated_error,
            log_likelihood,
            uncalibrated_log_likelihood,
            band: None,
            coverage: None,
        })
    }

    /// A class that was ruled out counts as having had the least probability that float32 holds.
    pub fn log_likelihood(&self, temperature: f64) -> Option<f64> {
        let each = self
            .0
            .iter()
            .map(|(logits, label)| probabilities(logits, temperature)[*label].max(f32::MIN_POSITIVE.into()));
        (!self.0.is_empty()).then(|| each.map(libm::log).sum::<f64>() / self.0.len() as f64)
    }

    /// The expected calibration error: how far accuracy is from confidence, among queries of like confidence.
    pub fn error(&self, temperature: f64) -> Option<f64> {
        let mut gaps = [0.0; BINS];
        for (logits, label) in &self.0 {
            let (best, shares) = (likeliest(logits), probabilities(logits, temperature));
            gaps[((shares[best] * BINS as f64) as usize).min(BINS - 1)] += f64::from(best == *label) - shares[best];
        }
        (!self.0.is_empty()).then(|| gaps.iter().map(|gap: &f64| gap.abs()).sum::<f64>() / self.0.len() as f64)
    }
}

#[cfg(test)]
mod tests {
    use kshot_data::Rng;

    use super::*;

    #[test]
    fn it_finds_the_temperature_that_the_labels_were_drawn_at() {
        for truth in [0.02, 1.0, 40.0] {
            let (mut rng, mut answers) = (Rng::new(1, "calibration", 0), Answers::default());
            for _ in 0..10_000 {
                let logits = [(); 5].map(|()| rng.within(3.0 * truth as f32));
                let mut left = f64::from(rng.fraction());
                let label = probabilities(&logits, truth).iter().position(|share| (left -= share, left < 0.0).1);
                answers.extend(&logits, [label.unwrap_or(4) as u32].into_iter());
            }
            let fitted = answers.temperature().unwrap();
            assert!(
                (fitted / truth - 1.0).abs() < 0.05 && answers.error(fitted).unwrap() < 0.02,
                "{fitted} for {truth}"
            );
            assert!(answers.error(4.0 * truth).unwrap() > 0.2);
        }
    }

    #[test]
    fn a_few_right_answers_do_not_make_it_certain() {
        let mut answers = Answers::default();
        answers.extend(&[[9.0, 0.0, f32::NEG_INFINITY], [f32::NAN; 3]].repeat(8).concat(), [0; 16].into_iter());
        let confidence = probabilities(&[9.0, 0.0], answers.temperature().unwrap())[0];
        assert!((confidence - 0.9).abs() < 0.005, "{confidence}");
        let summary = answers.summary(9.0).unwrap();
        assert!((summary.log_likelihood + (1.0 + (-1.0_f64).exp()).ln()).abs() < 1e-9, "{summary:?}");
    }
}
