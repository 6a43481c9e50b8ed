//! Reptile (Nichol, Achiam and Schulman 2018): move the starting point towards the weights that adaptation reaches.
//!
//! The meta-gradient is `start - adapted`, so outer SGD at rate 1 goes all the way. The queries only report progress.
//! The inner steps are Adam without momentum. The authors carry its second moment from one episode to the next, which
//! would tie episodes to an order. Here it is a running statistic, from which every episode starts.

use kshot_proto::v1::{self, Role};
use tch::Tensor;

use super::{Classifier, InnerLoop};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, Measured, ParameterId, Parameters},
};

const BETA2: f64 = 0.999;
const EPSILON: f64 = 1e-8;

pub struct Reptile {
    options: v1::Reptile,
    classifier: Classifier,
    inner: InnerLoop,
    /// For each adapted tensor, the mean of its squared inner gradients.
    moments: Vec<ParameterId>,
}

impl Reptile {
    pub fn new(options: v1::Reptile, classifier: Classifier, declarations: &mut Declarations) -> Self {
        let (adapted, train_steps, eval_steps) =
            (declarations.adaptable(), options.inner_steps(), options.eval_steps());
        let moment = |&id| {
            let v1::TensorSlot { name, shape, .. } = declarations.slot(id).clone();
            declarations.declare(&format!("second_moment.{name}"), &shape, Role::RunningStatistic, Init::Constant(1e-4))
        };
        let moments = adapted.iter().map(moment).collect();
        Self {
            options,
            classifier,
            moments,
            inner: InnerLoop { adapted, rate: 1.0, second_order: false, recomputes: false, train_steps, eval_steps },
        }
    }

    /// The adapted weights, and the statistics met on the way.
    fn adapt(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> (Parameters, Measured) {
        let (size, count) = (i64::from(self.options.inner_batch()), episodes.support.len() as i64);
        let steps = i64::from(self.inner.steps(phase));
        // Mini-batches go round and round one shuffle of the support set.
        let batches = (phase == Phase::Train && size < count).then(|| {
            episodes.uniform("order", &[count]).argsort_stable(true, 1, false).repeat([1, steps * size / count + 1])
        });

        let mut moments: Vec<_> = self.moments.iter().map(|&id| start[id].copy()).collect();
        let mut squares: Vec<_> = moments.iter().map(Tensor::zeros_like).collect();
        let (mut p, mut measured) = (start.clone(), Measured::new());
        for number in 0..steps {
            let batch = batches.as_ref().map(|order| episodes.support.select(&order.narrow(1, number * size, size)));
            let loss = |p: &Parameters| {
                self.classifier.support_loss(p, batch.as_ref().unwrap_or(&episodes.support), &mut measured)
            };
            let adam = |i: usize, descent: &Tensor| {
                let square = descent.square();
                squares[i] += &square;
                descent / (moments[i].lerp_(&square, 1.0 - BETA2).sqrt() + EPSILON) * self.options.inner_rate()
            };
            // Evaluation's steps record no history, and none is wanted here either.
            p = self.inner.step(&p, Phase::Evaluate, loss, adam);
        }
        measured.extend(self.moments.iter().zip(squares).map(|(&id, sum)| (id, sum / steps)));
        (p, measured)
    }
}

impl Method for Reptile {
    fn predict(&self, start: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (adapted, measured) = self.adapt(start, episodes, phase);
        let distance = |&id| (&start[id] - &adapted[id]).square().flatten(1, -1).sum_dim_intlist(1, false, None);
        let pull = self.inner.adapted.iter().map(distance).sum::<Tensor>() / 2;

        // The loss has the value of the queries' loss, and the gradient of the pull.
        let prediction = Prediction::of(self.classifier.query_logits(&adapted, episodes), episodes, measured);
        Prediction { loss: prediction.loss + (&pull - pull.detach()), ..prediction }
    }
}
