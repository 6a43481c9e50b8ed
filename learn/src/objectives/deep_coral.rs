//! Deep CORAL (Sun and Saenko 2016): the source's cross-entropy, plus `|Cs - Ct|^2 / (4 d^2)` between the covariances of
//! the last layer's outputs in the two domains. The unlabelled rows are the target's.

use kshot_proto::v1;
use tch::Tensor;

use super::{Objective, Supervised, mean};
use crate::{Episodes, methods::Prediction, parameters::Parameters};

pub struct DeepCoral {
    pub options: v1::DeepCoral,
    pub network: Supervised,
}

impl Objective for DeepCoral {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let ([source, target], measured) = self.network.features(p, [&batch.query.images, batch.unlabelled()]);
        let [of_source, of_target] = [&source, &target].map(|rows| covariance(&self.network.head.forward(p, rows)));
        let distance = mean(&(of_source - of_target).square()) / 4;
        self.network.prediction(p, batch, (&source, measured), distance * self.options.weight())
    }
}

/// Of `[episodes, rows, width]`.
fn covariance(rows: &Tensor) -> Tensor {
    let centred = rows - rows.mean_dim(1, true, None);
    centred.transpose(1, 2).bmm(&centred) / (rows.size()[1] - 1)
}
