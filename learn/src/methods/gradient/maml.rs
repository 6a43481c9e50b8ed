//! Model-agnostic meta-learning (Finn, Abbeel and Levine 2017), and its first-order form.
//!
//! Take a few gradient steps on the support set, and learn the starting point from which those steps classify the
//! queries best. The paper's protocol is transductive.

use kshot_proto::v1;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Parameters},
};

pub struct Maml {
    classifier: Classifier,
    inner: InnerLoop,
}

impl Maml {
    pub fn new(
        options: v1::InnerLoop,
        second_order: bool,
        classifier: Classifier,
        declarations: &Declarations,
    ) -> Self {
        Self { classifier, inner: InnerLoop { second_order, ..InnerLoop::new(options, declarations.adaptable()) } }
    }
}

impl Method for Maml {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        self.inner.predict(&self.classifier, start, episodes, phase, InnerLoop::plain)
    }
}
