//! The Neural Statistician (Edwards and Storkey 2017), with one stochastic layer and a dense decoder.
//!
//! It is a variational autoencoder of sets. A statistic network pools a class's images into a Gaussian over its context;
//! each image has a latent of its own, whose prior the context gives; and the two decode into the image. A query is a set of
//! one, and belongs to the class whose context diverges least from its own. The paper trains on the bound alone, and
//! `discrimination` adds the cross-entropy of those answers.

use kshot_proto::v1::{self, Input, ModelSpec};
use tch::Tensor;

use crate::{
    Episodes,
    layers::Dense,
    methods::{
        Method, Phase, Prediction,
        encoder::{Encoder, class_means},
        gaussian::Gaussian,
    },
    parameters::{Declarations, Parameters},
};

pub struct Statistician {
    encoder: Encoder,
    /// Before and after the pooling.
    statistic: [Dense; 2],
    posterior: Dense,
    prior: Dense,
    decoder: Dense,
    /// Pixels are Bernoulli, and the values of vectors Gaussian.
    of_pixels: bool,
    discrimination: f64,
}

impl Statistician {
    pub fn new(options: v1::Statistician, encoder: Encoder, model: &ModelSpec, d: &mut Declarations) -> Self {
        let (context, latents, hidden) = (options.context(), options.latents(), options.hidden());
        let (width, values) = (encoder.backbone.width(), model.image_size.pow(2) * model.channels);
        let mut dense = |name, widths: &[u32]| Dense::new(&format!("statistician.{name}"), widths, d);
        Self {
            statistic: [dense("instance", &[width, hidden]), dense("context", &[hidden, 2 * context])],
            posterior: dense("posterior", &[width + context, hidden, 2 * latents]),
            prior: dense("prior", &[context, hidden, 2 * latents]),
            decoder: dense("decoder", &[latents + context, hidden, values]),
            of_pixels: model.input() == Input::Images,
            discrimination: options.discrimination(),
            encoder,
        }
    }

    /// Of each class that has these `members`, or with none of each row alone.
    fn context(&self, p: &Parameters, rows: &Tensor, members: Option<&Tensor>) -> Gaussian {
        let each = self.statistic[0].forward(p, rows).relu();
        let pooled = members.iter().fold(each, |each, members| class_means(&each, members).transpose(1, 2));
        Gaussian::of(&self.statistic[1].forward(p, &pooled))
    }

    /// The negative bound `[episodes]`, in nats an image. A class's support and queries are one set.
    fn bound(&self, p: &Parameters, episodes: &Episodes, rows: &Tensor) -> Tensor {
        let members = Tensor::cat(&[&episodes.support, &episodes.query].map(|part| part.members(episodes.ways)), 1);
        let sets = self.context(p, rows, Some(&members));
        let contexts = members.bmm(&sets.draw(episodes, "contexts"));
        let latents = Gaussian::of(&self.posterior.forward(p, &Tensor::cat(&[rows, &contexts], 2)));
        let decoded =
            self.decoder.forward(p, &Tensor::cat(&[latents.draw(episodes, "latents"), contexts.shallow_clone()], 2));

        let images = episodes.all_images().flatten(2, 4).detach();
        let errors =
            if self.of_pixels { decoded.softplus() - decoded * images } else { (decoded - images).square() / 2 };
        let prior = Gaussian::of(&self.prior.forward(p, &contexts));
        let terms = [errors, latents.divergence(&prior), sets.divergence(&sets.standard())];
        terms.iter().map(|each| each.sum_dim_intlist([1, 2].as_slice(), false, None)).sum::<Tensor>() / rows.size()[1]
    }
}

impl Method for Statistician {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        let classes = self.context(p, &support, Some(&episodes.support.members(episodes.ways)));
        let logits = -classes.divergences_from_each(&self.context(p, &query, None));
        let prediction = Prediction::of(logits, episodes, measured);
        if phase == Phase::Evaluate {
            return prediction;
        }
        let loss = self.bound(p, episodes, &Tensor::cat(&[support, query], 1)) + &prediction.loss * self.discrimination;
        Prediction { loss, ..prediction }
    }
}
