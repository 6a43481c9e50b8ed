//! Gradient steps on the support set, through which training can differentiate.

use kshot_proto::v1;
use tch::Tensor;

use super::{Classifier, recompute};
use crate::{
    Episodes,
    methods::{Phase, Prediction},
    parameters::{Measured, ParameterId, Parameters},
};

#[derive(Clone)]
pub struct InnerLoop {
    /// What the steps change.
    pub adapted: Vec<ParameterId>,
    pub rate: f64,
    /// Without it, the outer loop takes each step for a constant.
    pub second_order: bool,
    /// Whether [`Self::predict`] trades time for memory.
    pub recomputes: bool,
    pub train_steps: u32,
    pub eval_steps: u32,
}

impl InnerLoop {
    pub fn new(options: v1::InnerLoop, adapted: Vec<ParameterId>) -> Self {
        let (train_steps, eval_steps) = (options.inner_steps(), options.eval_steps());
        Self {
            adapted,
            rate: options.inner_rate(),
            second_order: true,
            recomputes: options.recompute(),
            train_steps,
            eval_steps,
        }
    }

    pub fn steps(&self, phase: Phase) -> u32 {
        if phase == Phase::Train { self.train_steps } else { self.eval_steps }
    }

    /// `theta + reshape(i, -rate * gradient)` for the `i`th adapted tensor `theta`, where `loss` is `[episodes]`.
    pub fn step(
        &self,
        p: &Parameters,
        phase: Phase,
        loss: impl FnOnce(&Parameters) -> Tensor,
        mut reshape: impl FnMut(usize, &Tensor) -> Tensor,
    ) -> Parameters {
        let leaves = (phase == Phase::Evaluate).then(|| p.as_leaves(&self.adapted));
        let p = leaves.as_ref().unwrap_or(p);
        // Scaling the loss, and not each gradient, saves a pass over the weights in both directions. Episodes share no
        // parameter, so the gradient of their sum is each one's own.
        let descent = loss(p).sum(None) * -self.rate;
        let steps = p.gradients(&self.adapted, &descent, phase == Phase::Train && self.second_order);
        let _unrecorded = (phase == Phase::Evaluate).then(tch::no_grad_guard);
        p.replacing(&self.adapted, |i, theta| theta + reshape(i, &steps[i]))
    }

    /// All the steps on the classifier's support loss, and then its answers to the queries.
    pub fn predict(
        &self,
        classifier: &Classifier,
        start: &Parameters,
        episodes: &Episodes,
        phase: Phase,
        reshape: impl Fn(usize, &Tensor) -> Tensor,
    ) -> Prediction {
        if self.recomputes && self.second_order && phase == Phase::Train {
            return recompute::predict(self, classifier, start, episodes, reshape);
        }
        let (mut p, mut measured) = (start.clone(), Measured::new());
        for _ in 0..self.steps(phase) {
            p = self.step(&p, phase, |p| classifier.support_loss(p, &episodes.support, &mut measured), &reshape);
        }
        Prediction::of(classifier.query_logits(&p, episodes), episodes, measured)
    }

    /// The `reshape` of plain gradient descent.
    pub fn plain(_: usize, step: &Tensor) -> Tensor {
        step.shallow_clone()
    }
}
