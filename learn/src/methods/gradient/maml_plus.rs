//! MAML++ (Antoniou, Edwards and Storkey 2019): three additions to MAML, each of which can be switched off.
//!
//! Each tensor learns a rate for each step. Each step has batch-norm scales and shifts of its own. And early in training
//! the query loss counts after every step, which steadies the meta-gradient.

use kshot_proto::v1;
use tch::Tensor;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

pub struct MamlPlus {
    classifier: Classifier,
    inner: InnerLoop,
    /// For each adapted tensor, `[steps]`. Empty if the rate is fixed.
    rates: Vec<ParameterId>,
    /// For each step, the scales and shifts that stand in for the backbone's. The first step's are the backbone's own.
    norms: Vec<Vec<ParameterId>>,
    multi_step_updates: u64,
}

impl MamlPlus {
    pub fn new(options: v1::MamlPlus, classifier: Classifier, declarations: &mut Declarations) -> Self {
        let (steps, mut rate) = (options.inner_steps(), options.inner_rate());
        let own = if options.per_step_norm() { declarations.norms.clone() } else { Vec::new() };
        let adapted: Vec<_> = declarations.adaptable().into_iter().filter(|id| !own.contains(id)).collect();

        let mut norms = vec![own.clone()];
        for step in 2..=steps {
            let copy =
                |&id| declarations.declare_for(id, &format!("step{step}"), <[u32]>::to_vec, declarations.init(id));
            norms.push(own.iter().map(copy).collect());
        }
        let mut rates = Vec::new();
        if options.learn_rates() {
            let initial = Init::Constant(std::mem::replace(&mut rate, 1.0) as f32);
            rates.extend(adapted.iter().map(|&id| declarations.declare_for(id, "rate", |_| vec![steps], initial)));
        }
        let inner =
            InnerLoop { adapted, rate, second_order: true, recomputes: false, train_steps: steps, eval_steps: steps };
        Self { classifier, inner, rates, norms, multi_step_updates: options.multi_step_updates() }
    }
}

impl Method for MamlPlus {
    /// The weight of the query loss after each step but the last, which takes what is left of 1.
    fn schedule(&self, update: u64) -> Option<f64> {
        let left = 1.0 - update as f64 / self.multi_step_updates as f64;
        (update < self.multi_step_updates).then(|| left.max(0.03) / self.norms.len() as f64)
    }

    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let Self { classifier, inner, rates, norms, .. } = self;
        let weight = episodes.schedule.as_ref().filter(|_| phase == Phase::Train);
        let (mut p, mut measured, mut early_losses) = (start.clone(), Measured::new(), Vec::new());
        for (number, norm) in norms.iter().enumerate() {
            let at_learned_rate = |i: usize, step: &Tensor| match rates.get(i) {
                Some(&rate) => (step.flatten(1, -1) * start[rate].narrow(1, number as i64, 1)).view_as(step),
                None => step.shallow_clone(),
            };
            p = p.replacing(&norms[0], |i, _| start[norm[i]].shallow_clone());
            p = inner.step(
                &p,
                phase,
                |p| classifier.support_loss(p, &episodes.support, &mut measured),
                at_learned_rate,
            );
            if let Some(weight) = weight.filter(|_| number + 1 < norms.len()) {
                early_losses.push((episodes.query.loss(&classifier.query_logits(&p, episodes)), weight));
            }
        }
        let last = Prediction::of(classifier.query_logits(&p, episodes), episodes, measured);
        let loss = early_losses
            .iter()
            .fold(last.loss.shallow_clone(), |loss, (early, weight)| loss + (early - &last.loss) * *weight);
        Prediction { loss, ..last }
    }
}
