//! The Mask-Transform network, MT-net, and without its masks the T-net (Lee and Choi 2018).
//!
//! Every layer is followed by a square matrix that only the outer loop changes, which warps the space in which the inner
//! steps move. Every output unit also learns the odds that it adapts at all. Its mask gates the step and never the forward
//! pass, is drawn once for an episode, and stays random at test. Batch norm does not adapt.

use kshot_proto::v1;
use tch::Tensor;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, ParameterId, Parameters},
};

pub struct MtNet {
    classifier: Classifier,
    inner: InnerLoop,
    /// For each layer: its logits `[units]`, their name, and how many of the adapted tensors they gate. A T-net has none.
    masks: Vec<(ParameterId, String, usize)>,
}

impl MtNet {
    /// The `classifier` has been declared with its transforms.
    pub fn new(options: v1::InnerLoop, masked: bool, classifier: Classifier, declarations: &mut Declarations) -> Self {
        let layers = declarations.layers.clone();
        let mask = |layer: &Vec<ParameterId>| {
            let units = |shape: &[u32]| vec![shape[shape.len() - 1]];
            let logits = declarations.declare_for(layer[0], "mask", units, Init::Constant(0.0));
            (logits, declarations.slot(logits).name.clone(), layer.len())
        };
        let masks = layers.iter().filter(|_| masked).map(mask).collect();
        Self { inner: InnerLoop::new(options, layers.concat()), classifier, masks }
    }
}

/// A hard Gumbel-softmax sample at temperature 1, which passes on the gradient of the soft one.
fn draw_mask(logits: &Tensor, uniform: &Tensor) -> Tensor {
    // The difference of two Gumbel draws is logistic.
    let soft = (logits + uniform.logit(None)).sigmoid();
    soft.gt(0.5) + (&soft - soft.detach())
}

impl Method for MtNet {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        // A layer's weight and bias share one mask.
        let mut masks = Vec::new();
        for (logits, name, tensors) in &self.masks {
            let mask = draw_mask(&start[*logits], &episodes.uniform(name, &start[*logits].size()[1..]));
            masks.extend((0..*tensors).map(|_| mask.shallow_clone()));
        }
        let gated = |i: usize, step: &Tensor| match masks.get(i) {
            Some(mask) => (step.reshape([mask.size()[0], -1, mask.size()[1]]) * mask.unsqueeze(1)).view_as(step),
            None => step.shallow_clone(),
        };
        self.inner.predict(&self.classifier, start, episodes, phase, gated)
    }
}
