//! The few-label methods that train a network on mini-batches, one to a file.
//!
//! A mini-batch is an episode whose queries are the labelled rows. Each method declares its own layers under a prefix, such
//! as `head`, by which a job takes them out as a stage of its model. A GAN's two players step together on one sum of
//! losses, in each of which the other's weights are held fixed.

mod autoencoder;
mod common_space;
mod deep_coral;
mod feature_gan;
mod fixmatch;
mod gan;
mod graph_embedding;
mod learned_loss;
mod supervised;

use std::sync::Arc;

use kshot_proto::{
    spec::SpecError,
    v1::{ModelSpec, Role, objective::Kind},
};
use tch::Tensor;

use crate::{
    Episodes,
    backbones::Backbone,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, Parameters},
};
use supervised::Supervised;

trait Objective: Send + Sync {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction;
}

/// Its network is scored through its stages, and never here.
struct Trained(Box<dyn Objective>);

impl Method for Trained {
    fn predict(&self, parameters: &Parameters, episodes: &Episodes, _: Phase) -> Prediction {
        self.0.train(parameters, episodes)
    }

    fn is_recordable(&self) -> bool {
        false
    }
}

pub fn build(
    model: &ModelSpec,
    backbone: Arc<dyn Backbone>,
    d: &mut Declarations,
) -> Result<Box<dyn Method>, SpecError> {
    let (objective, classes, width) = (model.objective.unwrap_or_default(), model.train_ways, backbone.width());
    let supervised = |d: &mut Declarations| Supervised::new(backbone.clone(), classes, d);
    let attributes = |d: &mut Declarations| {
        d.declare("attributes", &[classes, objective.attributes], Role::Frozen, Init::Constant(0.0))
    };
    Ok(Box::new(Trained(match objective.kind {
        Some(Kind::Supervised(_)) => Box::new(supervised(d)),
        Some(Kind::DeepCoral(options)) => Box::new(deep_coral::DeepCoral { options, network: supervised(d) }),
        Some(Kind::GraphEmbedding(options)) => {
            Box::new(graph_embedding::GraphEmbedding { options, network: supervised(d) })
        }
        Some(Kind::Fixmatch(options)) => Box::new(fixmatch::FixMatch { options, network: supervised(d) }),
        Some(Kind::LearnedLoss(_)) => Box::new(learned_loss::LearnedLoss::new(supervised(d), width, d)),
        Some(Kind::Autoencoder(options)) => Box::new(autoencoder::Autoencoder::new(options, width, d)),
        Some(Kind::Gan(options)) => Box::new(gan::Gan::new(options, width, model, d)),
        Some(Kind::CommonSpace(options)) => Box::new(common_space::CommonSpace::new(options, width, attributes(d), d)),
        Some(Kind::FeatureGan(options)) => Box::new(feature_gan::FeatureGan::new(options, width, attributes(d), d)),
        None => return Err(SpecError::invalid("method", "is not one that this worker knows")),
    })))
}

impl Episodes {
    /// `[episodes, rows, width]`, for a method on vectors.
    fn labelled_rows(&self) -> Tensor {
        self.query.images.flatten(2, 4)
    }

    fn unlabelled(&self) -> &Tensor {
        self.unlabelled.as_ref().expect("the spec asks for unlabelled rows")
    }

    /// Uniform noise of mean 0 and deviation 1 in the shape of `like`, which is cheaper to draw than Gaussian noise.
    fn noise_like(&self, name: &str, like: &Tensor) -> Tensor {
        (self.uniform(name, &like.size()[1..]) - 0.5) * 12_f64.sqrt()
    }

    /// Blanks that `share` of the values, and scales the rest to keep their mean.
    fn dropout(&self, name: &str, values: &Tensor, share: f64) -> Tensor {
        values * self.uniform(name, &values.size()[1..]).ge(share) / (1.0 - share)
    }
}

/// `[episodes]`, over all the other axes.
fn mean(values: &Tensor) -> Tensor {
    values.flatten(1, -1).mean_dim(1, false, None)
}
