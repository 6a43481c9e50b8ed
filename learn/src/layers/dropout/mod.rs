//! Learned dropout: noise on a layer whose size is trained against a prior that favours much of it.
//!
//! Training draws the noise. Evaluation takes its mean, and prunes whatever it has drowned.

mod beta_bernoulli;
mod log_normal;
mod variational;

use kshot_proto::v1::{DropoutKind, Role};
use tch::Tensor;

use super::Norm;
use crate::parameters::{Declarations, Init, Measured, ParameterId, Parameters};
use beta_bernoulli::BetaBernoulli;
use log_normal::LogNormal;
use variational::Variational;

/// Of one layer.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub weight: ParameterId,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Variational(Variational),
    LogNormal(LogNormal),
    BetaBernoulli(BetaBernoulli),
}

impl Dropout {
    /// For the layer `name`, if `d` asks for any.
    pub fn new(name: &str, weight: ParameterId, d: &mut Declarations) -> Option<Self> {
        let (kind, name, shape) = (d.dropout?, format!("{name}.dropout"), d.slot(weight).shape.clone());
        let units = *shape.last()?;
        let kind = match kind {
            // A convolution of the image has a few hundred weights, and its noise would cost more than the whole network.
            DropoutKind::Variational if matches!(shape[..], [_, _, 1..=3, _]) && d.layers.len() == 1 => return None,
            DropoutKind::Variational => Kind::Variational(Variational::new(&name, weight, d)),
            DropoutKind::LogNormal => Kind::LogNormal(LogNormal::new(&name, units, d)),
            _ => Kind::BetaBernoulli(BetaBernoulli::new(&name, units, kind == DropoutKind::Dependent, d)),
        };
        d.dropouts.push(Self { weight, kind });
        Some(Self { weight, kind })
    }

    /// What is to be added to the `product` of the layer's `inputs` and its weight.
    pub fn noise(
        &self,
        p: &Parameters,
        inputs: &Tensor,
        product: impl Fn(&Tensor, &Tensor) -> Tensor,
    ) -> Option<Tensor> {
        let Kind::Variational(own) = self.kind else { return None };
        Some(own.noise(p, p.draws.as_ref()?, inputs, product))
    }

    /// Scales each channel of the layer's `maps`, which are `[episodes, images, height, width, channels]`.
    pub fn gate(&self, p: &Parameters, maps: Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        // Each is `[episodes, images, channels]`, or has 1 for its images.
        let like = maps.select(2, 0).select(2, 0);
        let gates = match self.kind {
            Kind::Variational(_) => return maps,
            Kind::LogNormal(own) => own.gates(p, &like),
            Kind::BetaBernoulli(own) => own.gates(p, &maps, &like, norm, measured),
        };
        maps * gates.unsqueeze(2).unsqueeze(2)
    }

    /// From the prior, as `[episodes]`.
    pub fn divergence(&self, p: &Parameters) -> Tensor {
        let each = match self.kind {
            Kind::Variational(own) => own.divergence(p),
            Kind::LogNormal(own) => own.divergence(p),
            Kind::BetaBernoulli(own) => own.divergence(p),
        };
        each.flatten(1, -1).sum_dim_intlist(1, false, None)
    }

    /// For each weight or unit, the share of inputs for which evaluation keeps it.
    pub fn kept(&self, p: &Parameters) -> Tensor {
        match self.kind {
            Kind::Variational(own) => own.kept(p),
            Kind::LogNormal(own) => own.kept(p),
            Kind::BetaBernoulli(own) => own.kept(p),
        }
    }

    /// The parameters that evaluation starts from.
    pub fn pruned(&self, p: Parameters) -> Parameters {
        let Kind::Variational(own) = self.kind else { return p };
        p.replacing(&[self.weight], |_, weight| weight * own.kept(&p))
    }
}

/// A number for each unit or weight. It is stored at a tenth of its size, so that it can cross its range in a short training.
#[derive(Clone, Copy)]
struct Quick(ParameterId);

impl Quick {
    const PACE: f64 = 10.0;

    fn new(name: String, shape: &[u32], start: f64, d: &mut Declarations) -> Self {
        Self(d.declare(&name, shape, Role::Trained, Init::Constant((start / Self::PACE) as f32)))
    }

    /// `[episodes, 1, ..]`.
    fn of(self, p: &Parameters) -> Tensor {
        p[self.0].unsqueeze(1) * Self::PACE
    }
}
