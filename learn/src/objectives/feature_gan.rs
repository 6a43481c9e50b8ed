//! A conditional GAN that generates features from attributes (Xian et al. 2018), so that unseen classes get examples.
//!
//! As in the paper, what is generated must also be classified rightly by a linear classifier of the real features. The
//! critic has the logistic loss, in place of a Wasserstein one that would take several steps for each of the generator's. With no
//! noise, the generator must also give the mean of its class, which is the "visual pivot" of Zhu et al. 2018.

use kshot_proto::v1;
use tch::Tensor;

use super::{Objective, mean};
use crate::{
    Episodes,
    layers::Dense,
    methods::Prediction,
    parameters::{Declarations, Measured, ParameterId, Parameters},
};

/// The weight of its squared error, as a share of the features' variance.
const PIVOT: f64 = 30.0;

pub struct FeatureGan {
    noise: i64,
    /// `[classes, attributes]`, whose values are about 1 in size.
    attributes: ParameterId,
    /// It takes the attributes, and then standard normal noise.
    generator: Dense,
    critic: Dense,
    classifier: Dense,
}

impl FeatureGan {
    pub fn new(options: v1::FeatureGan, width: u32, attributes: ParameterId, d: &mut Declarations) -> Self {
        let ([classes, described], hidden) = ([0, 1].map(|axis| d.slot(attributes).shape[axis]), options.hidden());
        Self {
            noise: options.noise().into(),
            attributes,
            generator: Dense::new("generator", &[described + options.noise(), hidden, width], d),
            critic: Dense::new("critic", &[described + width, hidden, 1], d),
            classifier: Dense::new("classifier", &[width, classes], d),
        }
    }
}

impl Objective for FeatureGan {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let (real, wanted) = (batch.labelled_rows(), batch.query.members(batch.ways).bmm(&p[self.attributes]));
        let noise = batch.normal("noise", &[real.size()[1], self.noise]);
        let [fake, pivot] =
            [&noise, &noise.zeros_like()].map(|noise| self.generator.forward(p, &Tensor::cat(&[&wanted, noise], 2)));
        let judge = |p: &Parameters, rows: &Tensor| self.critic.forward(p, &Tensor::cat(&[&wanted, rows], 2));

        let logits = self.classifier.forward(p, &real);
        let telling = mean(&(-judge(p, &real)).softplus()) + mean(&judge(p, &fake.detach()).softplus());
        let fooling = mean(&(-judge(&self.critic.fixed(p), &fake)).softplus());
        let belonging = batch.query.loss(&self.classifier.forward(&self.classifier.fixed(p), &fake));
        let straying = mean(&(pivot - &real).square()) / mean(&real.var_dim(1, false, false)).clamp_min(1e-12);
        let loss = batch.query.loss(&logits) + telling + fooling + belonging + straying * PIVOT;
        Prediction { logits, loss, measured: Measured::new() }
    }
}
