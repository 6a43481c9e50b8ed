//! Sparse variational dropout (Molchanov, Ashukha and Vetrov 2017), with the local reparameterisation of Kingma et al. 2015.
//!
//! Each weight is a Gaussian with a variance of its own, and its dropout rate `alpha` is that over its squared mean. The
//! noise is drawn on the layer's outputs, which are Gaussian too, so that each image has a draw of its own.

use tch::Tensor;

use super::Quick;
use crate::{
    noise::Draws,
    parameters::{Declarations, ParameterId, Parameters},
};

/// A weight is pruned above this, which is a binary dropout rate of 0.95.
const MOST_LOG_ALPHA: f64 = 3.0;
/// The paper's fit of the divergence from the log-uniform prior.
const FIT: [f64; 3] = [0.63576, 1.87320, 1.48695];

#[derive(Clone, Copy)]
pub struct Variational {
    weight: ParameterId,
    log_variance: Quick,
}

impl Variational {
    pub fn new(name: &str, weight: ParameterId, d: &mut Declarations) -> Self {
        let shape = d.slot(weight).shape.clone();
        Self { weight, log_variance: Quick::new(format!("{name}.log_variance"), &shape, -8.0, d) }
    }

    pub fn noise(
        self,
        p: &Parameters,
        draws: &Draws,
        inputs: &Tensor,
        product: impl Fn(&Tensor, &Tensor) -> Tensor,
    ) -> Tensor {
        // Winograd's rounding can take a sum of squares below 0.
        let deviations =
            product(&inputs.square(), &self.log_variance.of(p).squeeze_dim(1).exp()).clamp_min(1e-6).sqrt();
        draws.normal(&deviations) * deviations
    }

    fn log_alpha(self, p: &Parameters) -> Tensor {
        self.log_variance.of(p).squeeze_dim(1) - (p[self.weight].square() + 1e-12).log()
    }

    pub fn divergence(self, p: &Parameters) -> Tensor {
        let log_alpha = self.log_alpha(p);
        (&log_alpha * -FIT[2] - FIT[1]).sigmoid() * FIT[0] + (-log_alpha).softplus() / 2
    }

    pub fn kept(self, p: &Parameters) -> Tensor {
        self.log_alpha(p).le(MOST_LOG_ALPHA).to_kind(p[self.weight].kind())
    }
}
