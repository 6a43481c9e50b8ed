//! ANIL, "almost no inner loop" (Raghu et al. 2020): MAML in which only the head adapts.
//!
//! The features do not change from step to step, so they are computed once.

use kshot_proto::v1;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::Parameters,
};

pub struct Anil {
    classifier: Classifier,
    inner: InnerLoop,
}

impl Anil {
    pub fn new(options: v1::InnerLoop, classifier: Classifier) -> Self {
        Self { inner: InnerLoop::new(options, vec![classifier.head.weight, classifier.head.bias]), classifier }
    }
}

impl Method for Anil {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let Self { classifier, inner } = self;
        let ((support, query), measured) = if classifier.transductive {
            let (support, measured) = classifier.features(start, &episodes.support);
            ((support, classifier.features(start, &episodes.query).0), measured)
        } else {
            classifier.inductive_features(start, episodes)
        };
        let loss = |p: &Parameters| episodes.support.loss(&classifier.head.forward(p, &support));
        let adapted = (0..inner.steps(phase)).fold(start.clone(), |p, _| inner.step(&p, phase, loss, InnerLoop::plain));
        Prediction::of(classifier.head.forward(&adapted, &query), episodes, measured)
    }
}
