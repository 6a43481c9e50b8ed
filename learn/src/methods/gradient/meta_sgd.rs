//! Meta-SGD (Li et al. 2017): MAML that also learns an inner rate, of either sign, for every single weight.

use kshot_proto::v1;
use tch::Tensor;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, ParameterId, Parameters},
};

pub struct MetaSgd {
    classifier: Classifier,
    inner: InnerLoop,
    /// For each adapted tensor, one of the same shape.
    rates: Vec<ParameterId>,
}

impl MetaSgd {
    pub fn new(options: v1::InnerLoop, classifier: Classifier, declarations: &mut Declarations) -> Self {
        let (adapted, initial) = (declarations.adaptable(), Init::Constant(options.inner_rate() as f32));
        let rates = adapted.iter().map(|&id| declarations.declare_for(id, "rate", <[u32]>::to_vec, initial)).collect();
        Self { classifier, inner: InnerLoop { rate: 1.0, ..InnerLoop::new(options, adapted) }, rates }
    }
}

impl Method for MetaSgd {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let at_own_rates = |i: usize, step: &Tensor| step * &start[self.rates[i]];
        self.inner.predict(&self.classifier, start, episodes, phase, at_own_rates)
    }
}
