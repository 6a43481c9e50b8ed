//! Structured Bayesian pruning (Neklyudov et al. 2017).
//!
//! Each unit is multiplied by a factor whose logarithm is a Gaussian cut to the range from -20 to 0, and under the prior
//! uniform there. A unit is pruned once its factor's deviation is larger than its mean.

use std::f64::consts::{E, SQRT_2, TAU};

use tch::{Kind, Tensor};

use super::Quick;
use crate::{
    noise,
    parameters::{Declarations, Parameters},
};

const RANGE: f64 = 20.0;
/// With more, the factor's moments would overflow float64.
const MOST_DEVIATION: f64 = 7.0;

#[derive(Clone, Copy)]
pub struct LogNormal {
    location: Quick,
    spread: Quick,
}

/// The Gaussian of a factor's logarithm, and the ends of the range in its deviations from its mean.
struct Cut {
    mean: Tensor,
    deviation: Tensor,
    ends: [Tensor; 2],
}

fn cdf(x: &Tensor) -> Tensor {
    (x / -SQRT_2).erfc() / 2
}

impl Cut {
    fn mass(&self, shift: &Tensor) -> Tensor {
        cdf(&(&self.ends[1] - shift)) - cdf(&(&self.ends[0] - shift))
    }

    /// Of the factor.
    fn moment(&self, power: f64) -> Tensor {
        let shift = &self.deviation * power;
        (&self.mean * power + shift.square() / 2_i64).exp() * self.mass(&shift) / self.mass(&shift.zeros_like())
    }
}

impl LogNormal {
    pub fn new(name: &str, units: u32, d: &mut Declarations) -> Self {
        let mut declare = |part, start| Quick::new(format!("{name}.{part}"), &[units], start, d);
        Self { location: declare("location", -6.0), spread: declare("spread", -5.0) }
    }

    fn cut(self, p: &Parameters, kind: Kind) -> Cut {
        let mean = self.location.of(p).to_kind(kind).sigmoid() * -RANGE;
        let deviation = self.spread.of(p).to_kind(kind).sigmoid() * MOST_DEVIATION + 1e-3;
        Cut { ends: [(-&mean - RANGE) / &deviation, -&mean / &deviation], mean, deviation }
    }

    pub fn gates(self, p: &Parameters, like: &Tensor) -> Tensor {
        let Some(draws) = &p.draws else {
            return (self.cut(p, Kind::Double).moment(1.0) * self.kept(p).unsqueeze(1)).to_kind(like.kind());
        };
        let Cut { mean, deviation, ends } = self.cut(p, like.kind());
        let quantiles = cdf(&ends[0]).lerp_tensor(&cdf(&ends[1]), &draws.uniform(like)).clamp(1e-5, 1.0 - 1e-5);
        (mean + deviation * noise::normal(quantiles)).exp()
    }

    /// The entropy of the prior, less that of the cut Gaussian.
    pub fn divergence(self, p: &Parameters) -> Tensor {
        let cut = self.cut(p, p[self.location.0].kind());
        let (mass, [low, high]) = (
            cut.mass(&cut.mean.zeros_like()),
            cut.ends.each_ref().map(|end| end * (end.square() / -2_i64).exp() / TAU.sqrt()),
        );
        (high - low) / (&mass * 2_i64) - (cut.deviation * mass * (TAU * E).sqrt() / RANGE).log()
    }

    pub fn kept(self, p: &Parameters) -> Tensor {
        let cut = self.cut(p, Kind::Double);
        (cut.moment(1.0).square() * 2_i64).ge_tensor(&cut.moment(2.0)).squeeze_dim(1).to_kind(p[self.location.0].kind())
    }
}
