//! An inductive graph embedding (Weston, Ratle and Collobert 2008): the network's outputs are drawn together for
//! neighbours in the graph, and pushed apart for other pairs. Since it is a network, it labels new rows too.
//!
//! The second half of the unlabelled rows are neighbours of the first half, in order.

use kshot_proto::v1;

use super::{Objective, Supervised, mean};
use crate::{Episodes, methods::Prediction, parameters::Parameters};

pub struct GraphEmbedding {
    pub options: v1::GraphEmbedding,
    pub network: Supervised,
}

impl Objective for GraphEmbedding {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let ([labelled, pairs], measured) = self.network.features(p, [&batch.query.images, batch.unlabelled()]);
        let (outputs, half) = (self.network.head.forward(p, &pairs).softmax(2, None), pairs.size()[1] / 2);
        // `[episodes, half, half]`: the chance that two rows get the same class. Neighbours are on the diagonal.
        let agreement = outputs.narrow(1, 0, half).bmm(&outputs.narrow(1, half, half).transpose(1, 2));
        let agreement = agreement.clamp_min(1e-8);
        let contrast = agreement.mean_dim(2, false, None).log() - agreement.diagonal(0, 1, 2).clamp_min(0.01).log();
        self.network.prediction(p, batch, (&labelled, measured), mean(&contrast) * self.options.weight())
    }
}
