//! Probabilistic MAML, PLATIPUS (Finn, Xu and Levine 2018).
//!
//! The starting weights are a Gaussian, whose mean first takes a step of learned rates on the support set. Evaluation adapts
//! several draws from that prior, and pools their answers. Training adapts one draw from a posterior, whose mean takes such a
//! step on the queries, and pays for its divergence from the prior.

use kshot_proto::v1::{self, Role};
use tch::Tensor;

use super::Copies;
use crate::{
    Episodes, Labelled,
    methods::{
        Method, Phase, Prediction,
        gaussian::Gaussian,
        gradient::{Classifier, InnerLoop},
    },
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

pub struct Platipus {
    options: v1::Platipus,
    classifier: Classifier,
    inner: InnerLoop,
    /// Of each, the rates and the log-variances of all the adapted weights in one row.
    prior: [ParameterId; 2],
    posterior: [ParameterId; 2],
}

impl Platipus {
    pub fn new(options: v1::Platipus, classifier: Classifier, d: &mut Declarations) -> Self {
        let v1::Platipus { inner_steps, inner_rate, eval_steps, .. } = options;
        let inner =
            InnerLoop::new(v1::InnerLoop { inner_steps, inner_rate, eval_steps, recompute: None }, d.adaptable());
        let count = d.elements(&inner.adapted);
        let [prior, posterior] = ["prior", "posterior"].map(|name| {
            [("rates", 0.0), ("log_variance", 2.0 * options.deviation().ln())].map(|(part, start)| {
                d.declare(&format!("{name}.{part}"), &[count], Role::Trained, Init::Constant(start as f32))
            })
        });
        Self { options, classifier, inner, prior, posterior }
    }

    /// The Gaussian over the flat weights that has seen `part`.
    fn after(
        &self,
        p: &Parameters,
        [rates, log_variance]: [ParameterId; 2],
        part: &Labelled,
        phase: Phase,
        measured: &mut Measured,
    ) -> Gaussian {
        let adapted = &self.inner.adapted;
        let leaves = if phase == Phase::Train { p.clone() } else { p.as_leaves(adapted) };
        let loss = self.classifier.support_loss(&leaves, part, measured).sum(None);
        let gradients = Vec::from_iter(
            leaves.gradients(adapted, &loss, phase == Phase::Train).iter().map(|own| own.flatten(1, -1)),
        );
        Gaussian {
            mean: p.flat(adapted) - &p[rates] * Tensor::cat(&gradients, 1),
            log_variance: p[log_variance].shallow_clone(),
        }
    }
}

impl Method for Platipus {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let adapt = |p: &Parameters, episodes, weights: &Tensor| {
            self.inner.predict(
                &self.classifier,
                &p.with_flat(&self.inner.adapted, weights),
                episodes,
                phase,
                InnerLoop::plain,
            )
        };
        let mut measured = Measured::new();
        let prior = self.after(p, self.prior, &episodes.support, phase, &mut measured);
        if phase == Phase::Evaluate {
            let copies = Copies::new(episodes, self.options.samples());
            let each = |own: &Tensor| copies.apart(&super::repeated(own, copies.count));
            let draws = Gaussian { mean: each(&prior.mean), log_variance: prior.log_variance.unsqueeze(1) }
                .draw(episodes, "samples");
            return copies.pooled(
                &adapt(&copies.parameters(p), &copies.episodes, &draws.flatten(0, 1)).logits,
                episodes,
                Measured::new(),
            );
        }
        let posterior = self.after(p, self.posterior, &episodes.query, phase, &mut measured);
        let Prediction { logits, loss, .. } = adapt(p, episodes, &posterior.draw(episodes, "weights"));
        let divergence = posterior.divergence(&prior).sum_dim_intlist(1, false, None);
        Prediction { logits, loss: loss + divergence * self.options.kl(), measured }
    }
}
