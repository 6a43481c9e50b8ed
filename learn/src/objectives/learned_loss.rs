//! Learned loss (Yoo and Kweon 2019): a small module learns, from the features, which of two rows has the larger loss. The
//! rows with the largest predicted loss are the next to label.

use super::{Objective, Supervised, mean};
use crate::{
    Episodes,
    layers::Dense,
    methods::Prediction,
    parameters::{Declarations, Parameters},
};

const HIDDEN: u32 = 128;
const MARGIN: f64 = 1.0;

pub struct LearnedLoss {
    network: Supervised,
    module: Dense,
}

impl LearnedLoss {
    pub fn new(network: Supervised, width: u32, declarations: &mut Declarations) -> Self {
        Self { network, module: Dense::new("loss", &[width, HIDDEN, 1], declarations) }
    }
}

impl Objective for LearnedLoss {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let ([features], measured) = self.network.features(p, [&batch.query.images]);
        let logs = self.network.head.forward(p, &features).detach().log_softmax(2, None);
        let losses = -logs.gather(2, &batch.query.labels.unsqueeze(2), false);
        // The features are left to the labels, as the authors leave them late in training.
        let predicted = self.module.forward(p, &features.detach());
        let order = (&losses - losses.transpose(1, 2)).sign();
        let ranking = (-&order * (&predicted - predicted.transpose(1, 2)) + MARGIN).relu() * order.abs();
        self.network.prediction(p, batch, (&features, measured), mean(&ranking))
    }
}
