//! Bayesian MAML (Yoon et al. 2018), with a flat prior.
//!
//! Several particles of the weights adapt together by Stein variational gradient descent: each follows the gradients of those
//! near it, and is pushed away from them. Their answers are pooled. The chaser loss is their squared distance from a leader,
//! which is the same particles after further steps that also see the queries.
//!
//! A particle is stored as its offset from the backbone's own weights, so that all of them can start from a trained one.

use kshot_proto::v1::{self, Role};
use tch::Tensor;

use super::Copies;
use crate::{
    Episodes,
    methods::{
        Method, Phase, Prediction,
        gradient::{Classifier, InnerLoop},
    },
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

pub struct BayesianMaml {
    options: v1::BayesianMaml,
    classifier: Classifier,
    inner: InnerLoop,
    /// `[particles, weights]`.
    offsets: ParameterId,
}

impl BayesianMaml {
    pub fn new(options: v1::BayesianMaml, classifier: Classifier, d: &mut Declarations) -> Self {
        let v1::BayesianMaml { inner_steps, inner_rate, eval_steps, .. } = options;
        let inner =
            InnerLoop::new(v1::InnerLoop { inner_steps, inner_rate, eval_steps, recompute: None }, d.adaptable());
        let shape = [options.particles(), d.elements(&inner.adapted)];
        let offsets = d.declare("particles.offsets", &shape, Role::Trained, Init::Within(options.spread() as f32));
        Self { options, classifier, inner, offsets }
    }

    /// From `particles`, which are `[episodes, particles, weights]`, and the mean `loss` of that many `examples`. A step of
    /// `Phase::Evaluate` keeps no graph.
    fn step(
        &self,
        p: &Parameters,
        particles: &Tensor,
        (phase, examples): (Phase, usize),
        loss: impl FnOnce(&Parameters) -> Tensor,
    ) -> Tensor {
        let (training, count, rows) = (phase == Phase::Train, particles.size()[1], particles.flatten(0, 1));
        let rows = if training { rows } else { rows.detach().set_requires_grad(true) };
        let loss = loss(&p.with_flat(&self.inner.adapted, &rows)).sum(None);
        let gradients = Tensor::run_backward(&[loss], &[rows], training, training).remove(0).view_as(particles);
        let _unrecorded = (!training).then(tch::no_grad_guard);

        // Each is [episodes, particles, particles]. The bandwidth is the median squared distance over log(count + 1).
        let centred = particles - particles.mean_dim(1, true, None);
        let products = centred.bmm(&centred.transpose(1, 2));
        let lengths = products.diagonal(0, 1, 2);
        let distances = lengths.unsqueeze(1) + lengths.unsqueeze(2) - products * 2_i64;
        let median = distances.detach().flatten(1, 2).sort(1, false).0.narrow(1, count + count * (count - 1) / 2, 1);
        let bandwidth = median.unsqueeze(2).clamp_min(1e-12) / (count as f64 + 1.0).ln();
        let kernel = (-distances / &bandwidth).exp();
        let repulsion = (kernel.sum_dim_intlist(2, false, None).diag_embed(0, 1, 2) - &kernel) / bandwidth
            * (2.0 / examples as f64);
        let rate = self.inner.rate / count as f64;
        particles + (repulsion * rate).bmm(&centred) - (kernel * rate).bmm(&gradients)
    }
}

impl Method for BayesianMaml {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (Self { classifier, inner, .. }, copies) = (self, Copies::new(episodes, self.options.particles()));
        let (p, Episodes { support, query, .. }, mut measured) =
            (copies.parameters(start), &copies.episodes, Measured::new());
        let mut particles = start.flat(&inner.adapted).unsqueeze(1) + &start[self.offsets];
        for _ in 0..inner.steps(phase) {
            particles = self
                .step(&p, &particles, (phase, support.len()), |p| classifier.support_loss(p, support, &mut measured));
        }
        if phase == Phase::Evaluate || self.options.leader_steps() == 0 {
            let adapted = p.with_flat(&inner.adapted, &particles.flatten(0, 1));
            return copies.pooled(&classifier.query_logits(&adapted, &copies.episodes), episodes, measured);
        }

        let (mut leader, mut answers, all) = (particles.detach(), Vec::new(), support.len() + query.len());
        for _ in 0..self.options.leader_steps() {
            leader = self.step(&p, &leader, (Phase::Evaluate, all), |p| {
                let (of_support, logits) =
                    (classifier.support_loss(p, support, &mut measured), classifier.query_logits(p, &copies.episodes));
                answers.push(logits.detach());
                of_support.lerp(&query.loss(&logits), query.len() as f64 / all as f64)
            });
        }
        let loss = (particles - leader).square().sum_dim_intlist([1, 2].as_slice(), false, None);
        Prediction { loss, ..copies.pooled(&answers[0], episodes, measured) }
    }
}
