//! Sinusoid regression (Finn, Abbeel and Levine 2017). Each episode is a new wave, so no split can leak.

use std::f32::consts::PI;

use kshot_proto::v1::{Episode, Sample};

use crate::{Draw, EpisodeShape, Rng, Split};

pub struct Sinusoids {
    pub seed: u64,
    pub split: Split,
    pub shape: EpisodeShape,
}

impl Draw for Sinusoids {
    fn episode(&self, number: u64) -> Episode {
        let mut rng = Rng::new(self.seed, &format!("{} sinusoid", self.split), number);
        let (amplitude, phase) = (0.1 + 4.9 * rng.fraction(), PI * rng.fraction());
        let mut point = |_| {
            let input = rng.within(5.0);
            Sample { input, target: amplitude * libm::sinf(input - phase), ..Sample::default() }
        };
        let [support, query] = [self.shape.shots, self.shape.queries].map(|count| (0..count).map(&mut point).collect());
        Episode { number, ways: 1, support, query, noise: rng.bits(), unlabelled: Vec::new() }
    }
}
