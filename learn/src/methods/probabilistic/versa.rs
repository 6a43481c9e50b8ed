//! Versa (Gordon et al. 2019): a network turns the support set into a Gaussian over the weights of a linear head.
//!
//! In classification, each class's weights come from the mean of its features. Training draws the logits, which are Gaussian
//! too. Evaluation integrates them by the probit approximation, so that an answer depends on no draw.
//!
//! In regression the support points are encoded with their targets, and the answer is Gaussian with a learned noise.
//! Training answers from the first point, the first two and so on, so that one model learns what each count of shots tells.

use std::f64::consts::PI;

use kshot_proto::v1::{self, Input, ModelSpec, Role};
use tch::Tensor;

use super::{banded, mixture};
use crate::{
    Episodes,
    layers::Dense,
    methods::{
        Method, Phase, Prediction,
        encoder::{Encoder, class_means},
        gaussian::Gaussian,
    },
    parameters::{Declarations, Init, ParameterId, Parameters},
};

/// The weights' log-variances start about here. At 0, their noise would drown the logits.
const LOG_VARIANCE: f64 = -4.0;

pub struct Versa {
    encoder: Encoder,
    amortiser: Dense,
    samples: i64,
    /// In regression, the encoder of a point, and the log-variance of the noise.
    regression: Option<(Dense, ParameterId)>,
}

impl Versa {
    pub fn new(options: v1::Versa, encoder: Encoder, model: &ModelSpec, d: &mut Declarations) -> Self {
        let (width, hidden) = (encoder.backbone.width(), options.hidden());
        let regression = (model.input() == Input::Points).then(|| {
            let noise = d.declare("versa.log_noise", &[1, 1], Role::Trained, Init::Constant(LOG_VARIANCE as f32));
            (Dense::new("versa.point", &[width + 1, hidden, hidden], d), noise)
        });
        let summary = if regression.is_some() { hidden + 1 } else { width };
        let amortiser = Dense::new("versa.amortiser", &[summary, hidden, hidden, 2 * (width + 1)], d);
        Self { encoder, amortiser, samples: options.samples().into(), regression }
    }

    /// The mean and the variance `[episodes, queries, heads]` of the outputs of a head for each row of `summaries`.
    fn outputs(&self, p: &Parameters, summaries: &Tensor, query: &Tensor) -> (Tensor, Tensor) {
        let heads = Gaussian::of(&self.amortiser.forward(p, summaries));
        // A constant feature gives each head its bias.
        let query = Tensor::cat(&[query, &query.narrow(2, 0, 1).ones_like()], 2);
        let variances = (heads.log_variance + LOG_VARIANCE).exp();
        (query.bmm(&heads.mean.transpose(1, 2)), query.square().bmm(&variances.transpose(1, 2)))
    }
}

impl Method for Versa {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        let (Some((point, noise)), Some(given), Some(wanted)) =
            (&self.regression, episodes.support.values(), episodes.query.values())
        else {
            let classes = class_means(&support, &episodes.support.members(episodes.ways)).transpose(1, 2);
            let (mean, variance) = self.outputs(p, &classes, &query);
            let logits = match phase {
                Phase::Train => {
                    let normal = episodes.normal("logits", &[self.samples, mean.size()[1], episodes.ways]);
                    mixture(&mean.unsqueeze(1).addcmul(&variance.sqrt().unsqueeze(1), &normal))
                }
                Phase::Evaluate => {
                    mean.log_softmax(2, None) * (variance.mean_dim(2, true, None) * (PI / 8.0) + 1_i64).rsqrt()
                }
            };
            return Prediction::of(logits, episodes, measured);
        };

        // Row k of each is of the first k + 1 points.
        let (shots, options) = (support.size()[1], (support.kind(), support.device()));
        let counts = Tensor::arange_start(1, shots + 1, options).view([1, -1, 1]).expand_as(given);
        let points = point.forward(p, &Tensor::cat(&[&support, given], 2)).relu();
        let means = Tensor::ones([shots, shots], options).tril(0).matmul(&points) / &counts;
        let (mean, variance) = self.outputs(p, &Tensor::cat(&[means, counts.rsqrt()], 2), &query);
        let variance = variance + p[*noise].exp();
        let prediction = banded(mean.narrow(2, -1, 1), &variance.narrow(2, -1, 1), episodes, measured);
        if phase == Phase::Evaluate {
            return prediction;
        }
        let surprise = ((mean - wanted).square() / &variance + variance.log()) / 2_i64;
        Prediction { loss: surprise.mean_dim([1, 2].as_slice(), false, None), ..prediction }
    }
}
