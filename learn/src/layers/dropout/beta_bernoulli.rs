//! Beta-Bernoulli dropout, plain and input-dependent (Lee et al. 2018).
//!
//! Each unit is kept with a probability that has a Kumaraswamy distribution, against a Beta prior that puts nearly all of
//! them at 0. In the dependent form, that probability is also scaled by the unit's own batch-normalised mean activation, so
//! an input can switch off the units that it does not excite. The paper trains the two in turn; here they train together.

use std::f64::consts::EULER_GAMMA;

use kshot_kernels::Activation;
use kshot_proto::v1::Role;
use tch::{Kind, Tensor};

use super::Quick;
use crate::{
    layers::{BatchNorm, Norm},
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

/// The prior is Beta of this and 1.
const PRIOR: f64 = 1e-4;
/// Of the relaxed Bernoulli draws.
const TEMPERATURE: f64 = 0.1;
/// A unit is pruned below this probability.
const LEAST: f64 = 1e-3;
/// Of the prior of the dependent form's shifts.
const SHIFT_VARIANCE: f64 = 5.0;

#[derive(Clone, Copy)]
pub struct BetaBernoulli {
    /// The logarithms of Kumaraswamy's two parameters.
    shape: [Quick; 2],
    dependence: Option<Dependence>,
}

#[derive(Clone, Copy)]
struct Dependence {
    norm: BatchNorm,
    /// Of the norm's shift, which is a Gaussian.
    log_deviation: Quick,
    /// For each unit, the running share of the training images that keep it.
    active: ParameterId,
}

impl BetaBernoulli {
    pub fn new(name: &str, units: u32, dependent: bool, d: &mut Declarations) -> Self {
        let shape = [("log_a", 2.0), ("log_b", -1.0)]
            .map(|(part, start)| Quick::new(format!("{name}.{part}"), &[units], start, d));
        let dependence = dependent.then(|| Dependence {
            norm: BatchNorm::new(name, units, [0.05, 1.0], d),
            log_deviation: Quick::new(format!("{name}.log_deviation"), &[units], -3.0, d),
            active: d.declare(&format!("{name}.running_active"), &[units], Role::RunningStatistic, Init::Constant(1.0)),
        });
        Self { shape, dependence }
    }

    fn shape(self, p: &Parameters) -> [Tensor; 2] {
        self.shape.map(|own| own.of(p).clamp(-5.0, 5.0).exp())
    }

    /// The expected probability of each unit.
    fn mean(self, p: &Parameters) -> Tensor {
        let [a, b] = self.shape(p);
        let power = a.reciprocal() + 1_i64;
        (power.lgamma() + (&b + 1_i64).lgamma() - (power + b).lgamma()).exp()
    }

    pub fn gates(self, p: &Parameters, maps: &Tensor, like: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        let mut scale = |own: Dependence| {
            // The gates are so sharp that their gradient would drown the one that the features get.
            let means = maps.detach().mean_dim([2, 3].as_slice(), true, None);
            let scale = own.norm.forward(p, &means, Activation::None, norm, measured).flatten(2, 4);
            let noise = p.draws.as_ref().map(|draws| draws.normal(like) * own.log_deviation.of(p).exp());
            let active = (self.mean(p) * &scale).ge(LEAST).mean_dim(1, false, like.kind());
            measured.push((own.active, active));
            noise.iter().fold(scale, |scale, noise| scale + noise).clamp(1e-4, 1.0)
        };
        let scale = self.dependence.map(&mut scale);
        let scaled = |probability: Tensor| scale.iter().fold(probability, |own, scale| own * scale);
        let Some(draws) = &p.draws else { return scaled(self.mean(p)).threshold(LEAST, 0.0) };
        let [a, b] = self.shape(p);
        // Probabilities come too near 1 for float32 to hold their logits.
        let probability = ((-(draws.uniform(like).to_kind(Kind::Double).log() / b).expm1()).log() / a).exp();
        ((scaled(probability).logit(1e-6) + draws.uniform(like).logit(None)) / TEMPERATURE)
            .sigmoid()
            .to_kind(like.kind())
    }

    pub fn divergence(self, p: &Parameters) -> Tensor {
        let [a, b] = self.shape(p);
        let of_rates =
            (PRIOR / &a - 1_i64) * ((&b + 1_i64).digamma() + EULER_GAMMA) + (a * &b / PRIOR).log() + b.reciprocal()
                - 1_i64;
        self.dependence.iter().fold(of_rates, |sum, own| {
            let (shift, log_deviation) = (p[own.norm.shift].unsqueeze(1), own.log_deviation.of(p));
            let squares = shift.square() + (&log_deviation * 2_i64).exp();
            sum + squares / (2.0 * SHIFT_VARIANCE) - log_deviation + (SHIFT_VARIANCE.ln() - 1.0) / 2.0
        })
    }

    pub fn kept(self, p: &Parameters) -> Tensor {
        let mean = self.mean(p).squeeze_dim(1);
        self.dependence.iter().fold(mean.ge(LEAST).to_kind(mean.kind()), |kept, own| kept * &p[own.active])
    }
}
