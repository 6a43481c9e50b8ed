//! The baselines (Chen et al. 2019; Dhillon et al. 2020): no meta-learning, only a classifier of all training classes.
//!
//! A new episode starts from the nearest centroid of its unit-length features, written as a linear head. Gradient descent
//! on the support set may then refine that head, or the head and the backbone.

use kshot_proto::v1;
use tch::Tensor;

use super::{
    Method, Phase, Prediction,
    encoder::{Encoder, class_means, unit},
    gradient::InnerLoop,
};
use crate::{
    Episodes,
    layers::{Linear, Norm},
    parameters::{Declarations, ParameterId, Parameters},
};

/// Unit vectors are at most 2 apart, which would leave the softmax nearly flat.
const SHARPNESS: f64 = 10.0;

pub enum Adaptation {
    None,
    Head(v1::LinearHead),
    Everything(v1::FineTune),
}

pub struct Baseline {
    adaptation: Adaptation,
    encoder: Encoder,
    backbone: Vec<ParameterId>,
    /// Over the training classes. Only training uses it.
    classifier: Option<Linear>,
}

impl Baseline {
    /// With no training `classes`, it can only be evaluated.
    pub fn new(adaptation: Adaptation, encoder: Encoder, classes: u32, declarations: &mut Declarations) -> Self {
        let backbone = declarations.adaptable();
        let classifier =
            (classes > 0).then(|| Linear::new("classifier", encoder.backbone.width(), classes, declarations));
        Self { adaptation, encoder, backbone, classifier }
    }
}

impl Method for Baseline {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(start, episodes, phase);
        if let (Phase::Train, Some(classifier)) = (phase, &self.classifier) {
            return Prediction::of(classifier.forward(start, &query), episodes, measured);
        }

        let (support, query, mut p) = (unit(&support), unit(&query), start.clone());
        let centroids = class_means(&support, &episodes.support.members(episodes.ways));
        let weight = p.push(&centroids * (2.0 * SHARPNESS));
        let bias = p.push(centroids.square().sum_dim_intlist(1, true, None) * -SHARPNESS);
        let head = |p: &Parameters, rows: &Tensor| rows.bmm(&p[weight]) + &p[bias];
        let descend = |adapted, rate, steps, support: &dyn Fn(&Parameters) -> Tensor| {
            let inner =
                InnerLoop { adapted, rate, second_order: false, recomputes: false, train_steps: 0, eval_steps: steps };
            let loss = |p: &Parameters| episodes.support.loss(&head(p, &support(p)));
            (0..steps).fold(p.clone(), |p, _| inner.step(&p, phase, loss, InnerLoop::plain))
        };

        let logits = match self.adaptation {
            Adaptation::None => head(&p, &query),
            Adaptation::Head(options) => head(
                &descend(vec![weight, bias], options.rate(), options.steps(), &|_| support.shallow_clone()),
                &query,
            ),
            Adaptation::Everything(options) => {
                // With running statistics the queries have no bearing on the support set, and need not be embedded.
                let embedded = |p: &Parameters| match self.encoder.transductive {
                    true => self.encoder.features(p, episodes, phase).0,
                    false => self.encoder.backbone.embed(p, &episodes.support.images, Norm::Running).0,
                };
                let adapted = [self.backbone.as_slice(), &[weight, bias]].concat();
                let p = descend(adapted, options.rate(), options.steps(), &|p| unit(&embedded(p)));
                head(&p, &unit(&self.encoder.features(&p, episodes, phase).1))
            }
        };
        Prediction::of(logits, episodes, measured)
    }
}
