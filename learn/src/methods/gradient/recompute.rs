//! The second-order meta-gradient in the memory of one inner step, for the price of taking each step twice.
//!
//! The steps are taken once with no graph, and only their weights are kept. Then the query loss's gradient is carried back
//! through one step at a time, whose graph is made again.

use tch::Tensor;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Phase, Prediction},
    parameters::{Measured, ParameterId, Parameters},
};

pub fn predict(
    inner: &InnerLoop,
    classifier: &Classifier,
    start: &Parameters,
    episodes: &Episodes,
    reshape: impl Fn(usize, &Tensor) -> Tensor,
) -> Prediction {
    let (adapted, mut measured) = (&inner.adapted, Measured::new());
    let mut step = |inner: &InnerLoop, p: &Parameters| {
        inner.step(p, Phase::Train, |p| classifier.support_loss(p, &episodes.support, &mut measured), &reshape)
    };
    let first_order = InnerLoop { second_order: false, ..inner.clone() };
    let (mut path, mut end) = (Vec::new(), start.as_leaves(adapted));
    for _ in 0..inner.train_steps {
        let next = step(&first_order, &end).as_leaves(adapted);
        path.push(std::mem::replace(&mut end, next));
    }

    // Rates, masks and transforms take part in every step, so their gradients add up.
    let ids = [adapted.clone(), start.differentiable().filter(|id| !adapted.contains(id)).collect()].concat();
    let (mut gradients, logits, loss) = {
        let logits = classifier.query_logits(&end, episodes);
        let loss = episodes.query.loss(&logits);
        (gradients_of(&loss, &end, &ids), logits.detach(), loss.detach())
    };
    for p in path.into_iter().rev() {
        let next = step(inner, &p);
        let along: Tensor = adapted.iter().zip(&gradients).map(|(&id, gradient)| each_dot(&next[id], gradient)).sum();
        for (position, (sum, own)) in gradients.iter_mut().zip(gradients_of(&along, &p, &ids)).enumerate() {
            *sum = if position < adapted.len() { own } else { own + &*sum };
        }
    }
    // Terms that are 0, and have those gradients.
    let carrier = |(&id, gradient): (&ParameterId, _)| each_dot(&(&start[id] - start[id].detach()), gradient);
    Prediction { logits, loss: loss + ids.iter().zip(&gradients).map(carrier).sum::<Tensor>(), measured }
}

/// The graph is kept, since every step shares the part of it that made the masks.
fn gradients_of(loss: &Tensor, p: &Parameters, ids: &[ParameterId]) -> Vec<Tensor> {
    let inputs = Vec::from_iter(ids.iter().map(|&id| &p[id]));
    let gradients = Tensor::run_backward(&[loss.sum(None)], &inputs, true, false);
    gradients.into_iter().zip(inputs).map(|(own, input)| if own.defined() { own } else { input.zeros_like() }).collect()
}

/// `[episodes]`.
fn each_dot(a: &Tensor, b: &Tensor) -> Tensor {
    (a * b).flatten(1, -1).sum_dim_intlist(1, false, None)
}
