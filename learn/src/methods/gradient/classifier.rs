//! A backbone with a linear head.

use std::sync::Arc;

use kshot_proto::{spec::SpecError, v1::ModelSpec};
use tch::Tensor;

use crate::{
    Episodes, Labelled,
    backbones::Backbone,
    layers::{Linear, Norm},
    parameters::{Declarations, Measured, Parameters},
};

pub struct Classifier {
    pub backbone: Arc<dyn Backbone>,
    pub head: Linear,
    /// The queries are normalised with their own statistics, and not with the support set's.
    pub transductive: bool,
}

impl Classifier {
    pub fn new(
        model: &ModelSpec,
        backbone: Arc<dyn Backbone>,
        transductive: bool,
        declarations: &mut Declarations,
    ) -> Result<Self, SpecError> {
        let (ways, eval_ways) = (model.train_ways, model.eval_ways);
        if ways != eval_ways {
            let problem = format!("is {ways}, but this method's head has one size, and `episodes.ways` is {eval_ways}");
            return Err(SpecError::invalid("train.ways", problem));
        }
        Ok(Self { head: Linear::new("head", backbone.width(), ways, declarations), backbone, transductive })
    }

    /// `[episodes, images, width]`, normalised with their own statistics.
    pub fn features(&self, p: &Parameters, part: &Labelled) -> (Tensor, Measured) {
        self.backbone.embed(p, &part.images, Norm::OfFirst(part.len()))
    }

    /// The features of the support set and of the queries, both normalised with the support set's statistics.
    pub fn inductive_features(&self, p: &Parameters, episodes: &Episodes) -> ((Tensor, Tensor), Measured) {
        let (all, measured) = self.backbone.embed(p, &episodes.all_images(), Norm::OfFirst(episodes.support.len()));
        (episodes.separate(&all), measured)
    }

    /// The mean loss `[episodes]` of the support set. The first call fills `measured`: running statistics describe the
    /// weights before adaptation, which are the ones that a model stores.
    pub fn support_loss(&self, p: &Parameters, support: &Labelled, measured: &mut Measured) -> Tensor {
        let (features, statistics) = self.features(p, support);
        if measured.is_empty() {
            *measured = statistics;
        }
        support.loss(&self.head.forward(p, &features))
    }

    pub fn query_logits(&self, p: &Parameters, episodes: &Episodes) -> Tensor {
        let features = match self.transductive {
            true => self.features(p, &episodes.query).0,
            false => self.inductive_features(p, episodes).0.1,
        };
        self.head.forward(p, &features)
    }
}
