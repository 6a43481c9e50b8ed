//! Error bands in regression: one number that multiplies the deviations, so that a 95% band holds 95% of the targets.

use kshot_proto::v1::{CalibrationSummary, Sample};
use statrs::distribution::{ContinuousCDF, Normal};

/// Half of a 95% band, in deviations.
pub const REACH: f64 = 1.959_963_984_540_054;
/// The calibration error is a mean over the bands of 5%, 10% and so on to 95%.
const LEVELS: u32 = 20;

/// For each query with a finite answer, its error in deviations, and its deviation. They are sorted.
pub struct Bands(Vec<[f64; 2]>);

impl Bands {
    /// Each episode has an answer and a deviation for each of its queries.
    pub fn new<'a>(episodes: impl Iterator<Item = (&'a [f32], &'a [Sample])>) -> Self {
        let point = |(&[answer, deviation], query): (&[f32; 2], &Sample)| {
            [(answer - query.target).abs() / deviation, deviation]
        };
        let points = episodes.flat_map(|(answers, queries)| answers.as_chunks().0.iter().zip(queries).map(point));
        let sound = points.filter(|&[error, deviation]| error.is_finite() && deviation.is_finite() && deviation > 0.0);
        let mut points = Vec::from_iter(sound.map(|point| point.map(f64::from)));
        points.sort_by(|a, b| a[0].total_cmp(&b[0]));
        Self(points)
    }

    pub fn temperature(&self) -> Option<f64> {
        self.0.get(self.0.len() * 19 / 20).map(|[error, _]| error / REACH).filter(|&own| own > 0.0)
    }

    pub fn summary(&self, temperature: f64) -> Option<CalibrationSummary> {
        (!self.0.is_empty()).then(|| CalibrationSummary {
            temperature,
            error: self.error(temperature),
            uncalibrated_error: self.error(1.0),
            log_likelihood: self.log_likelihood(temperature),
            uncalibrated_log_likelihood: self.log_likelihood(1.0),
            band: Some(self.mean(|[_, deviation]| deviation) * temperature * REACH),
            coverage: Some(self.within(temperature * REACH)),
        })
    }

    fn mean(&self, of: impl Fn([f64; 2]) -> f64) -> f64 {
        self.0.iter().copied().map(of).sum::<f64>() / self.0.len() as f64
    }

    fn within(&self, deviations: f64) -> f64 {
        self.0.partition_point(|&[error, _]| error <= deviations) as f64 / self.0.len() as f64
    }

    /// How far the share of targets that a band holds is from the share that it claims (Kuleshov et al. 2018).
    fn error(&self, temperature: f64) -> f64 {
        let gap =
            |claim: f64| (self.within(temperature * Normal::standard().inverse_cdf(0.5 + claim / 2.0)) - claim).abs();
        (1..LEVELS).map(|level| gap(f64::from(level) / f64::from(LEVELS))).sum::<f64>() / f64::from(LEVELS - 1)
    }

    fn log_likelihood(&self, temperature: f64) -> f64 {
        let scale = temperature * std::f64::consts::TAU.sqrt();
        self.mean(|[error, deviation]| -(error / temperature).powi(2) / 2.0 - libm::log(deviation * scale))
    }
}

#[cfg(test)]
mod tests {
    use kshot_data::Rng;

    use super::*;

    #[test]
    fn it_finds_how_much_too_narrow_the_bands_are() {
        let mut rng = Rng::new(1, "bands", 0);
        let queries =
            Vec::from_iter((0..20_000).map(|_| Sample { target: 1.0 + 3.0 * rng.normal(), ..Sample::default() }));
        let answers = [[1.0, 0.5].repeat(queries.len() - 1), vec![f32::NAN; 2]].concat();
        let bands = Bands::new([(answers.as_slice(), queries.as_slice())].into_iter());
        let own = bands.summary(bands.temperature().unwrap()).unwrap();
        let entropy = (3.0 * (std::f64::consts::TAU * std::f64::consts::E).sqrt()).ln();
        let gaps = [
            own.temperature / 6.0 - 1.0,
            own.band() / (3.0 * REACH) - 1.0,
            own.coverage() - 0.95,
            own.error,
            own.log_likelihood + entropy,
        ];
        assert!(gaps.iter().all(|gap| gap.abs() < 0.02) && own.uncalibrated_error > 0.3, "{own:?}");
    }
}
