//! The tensors of a batch norm, and the choice of its statistics.

use kshot_kernels::{Activation, Moments, Statistics, batch_norm};
use kshot_proto::v1::Role;
use tch::Tensor;

use crate::parameters::{Declarations, Init, Measured, ParameterId, Parameters};

/// The statistics that batch norm uses.
#[derive(Clone, Copy)]
pub enum Norm {
    /// Those of this many leading images of each episode.
    OfFirst(usize),
    /// The running averages.
    Running,
}

#[derive(Clone, Copy)]
pub struct BatchNorm {
    pub scale: ParameterId,
    pub shift: ParameterId,
    pub mean: ParameterId,
    pub variance: ParameterId,
}

impl BatchNorm {
    pub fn new(name: &str, channels: u32, [scale, shift]: [f32; 2], declarations: &mut Declarations) -> Self {
        let mut declare = |part, role, value| {
            declarations.declare(&format!("{name}.{part}"), &[channels], role, Init::Constant(value))
        };
        Self {
            scale: declare("scale", Role::Trained, scale),
            shift: declare("shift", Role::Trained, shift),
            mean: declare("running_mean", Role::RunningStatistic, 0.0),
            variance: declare("running_variance", Role::RunningStatistic, 1.0),
        }
    }

    pub fn forward(
        &self,
        p: &Parameters,
        maps: &Tensor,
        activation: Activation,
        norm: Norm,
        measured: &mut Measured,
    ) -> Tensor {
        self.with_statistics(p, norm, measured, |own| batch_norm(maps, &p[self.scale], &p[self.shift], own, activation))
    }

    pub fn with_statistics(
        &self,
        p: &Parameters,
        norm: Norm,
        measured: &mut Measured,
        normalise: impl FnOnce(Statistics) -> (Tensor, Option<Moments>),
    ) -> Tensor {
        let running = Moments { mean: p[self.mean].shallow_clone(), variance: p[self.variance].shallow_clone() };
        let (maps, moments) = normalise(match norm {
            Norm::OfFirst(count) if !p.is_frozen(self.mean) => Statistics::OfFirst(count),
            _ => Statistics::Given(&running),
        });
        measured.extend(moments.into_iter().flat_map(|m| [(self.mean, m.mean), (self.variance, m.variance)]));
        maps
    }
}
