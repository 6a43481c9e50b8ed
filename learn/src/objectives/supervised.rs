//! A backbone and a linear head, trained on the labels alone. It is the control of the others, and it fine-tunes.

use std::sync::Arc;

use tch::Tensor;

use super::Objective;
use crate::{
    Episodes,
    backbones::Backbone,
    layers::{Linear, Norm},
    methods::Prediction,
    parameters::{Declarations, Measured, Parameters},
};

pub struct Supervised {
    backbone: Arc<dyn Backbone>,
    pub head: Linear,
}

impl Supervised {
    pub fn new(backbone: Arc<dyn Backbone>, classes: u32, declarations: &mut Declarations) -> Self {
        Self { head: Linear::new("head", backbone.width(), classes, declarations), backbone }
    }

    /// The features `[episodes, images, width]` of each of the `parts`, which are normalised as one batch.
    pub fn features<const N: usize>(&self, p: &Parameters, parts: [&Tensor; N]) -> ([Tensor; N], Measured) {
        let images = Tensor::cat(&parts, 1);
        let (features, measured) = self.backbone.embed(p, &images, Norm::OfFirst(images.size()[1] as usize));
        let features = features.split_with_sizes(parts.map(|part| part.size()[1]), 1);
        (features.try_into().expect("there is one for each part"), measured)
    }

    /// With the labels' cross-entropy plus `more` as its loss.
    pub fn prediction(
        &self,
        p: &Parameters,
        batch: &Episodes,
        (labelled, measured): (&Tensor, Measured),
        more: Tensor,
    ) -> Prediction {
        let logits = self.head.forward(p, labelled);
        Prediction { loss: batch.query.loss(&logits) + more, logits, measured }
    }
}

impl Objective for Supervised {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let ([features], measured) = self.features(p, [&batch.query.images]);
        Prediction::of(self.head.forward(p, &features), batch, measured)
    }
}
