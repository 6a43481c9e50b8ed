//! Methods that adapt to a distribution over classifiers. In regression, each answer comes with its deviation.

pub mod bayesian_maml;
pub mod platipus;
pub mod versa;

use tch::Tensor;

use super::Prediction;
use crate::{
    Episodes,
    parameters::{Measured, Parameters},
};

/// Each episode `count` times in a row, so that as many versions of the weights compute as one block.
struct Copies {
    count: i64,
    episodes: Episodes,
}

impl Copies {
    fn new(episodes: &Episodes, count: u32) -> Self {
        let [support, query] =
            [&episodes.support, &episodes.query].map(|part| part.map(|own| repeated(own, count.into())));
        Self { count: count.into(), episodes: episodes.with(support, query) }
    }

    fn parameters(&self, p: &Parameters) -> Parameters {
        p.map(|own| repeated(own, self.count))
    }

    /// From `[episodes * count, ..]` to `[episodes, count, ..]`.
    fn apart(&self, each: &Tensor) -> Tensor {
        each.unflatten(0, [-1, self.count])
    }

    /// The joint answer of the copies of each of the `episodes`, whose `outputs` these are.
    fn pooled(&self, outputs: &Tensor, episodes: &Episodes, measured: Measured) -> Prediction {
        let mean = |each: &Tensor| self.apart(each).mean_dim(1, false, None);
        let measured = measured.into_iter().map(|(id, each)| (id, mean(&each))).collect();
        match episodes.query.values() {
            Some(_) => {
                banded(mean(outputs), &self.apart(&outputs.detach()).var_dim(1, true, false), episodes, measured)
            }
            None => Prediction::of(mixture(&self.apart(outputs)), episodes, measured),
        }
    }
}

fn repeated(each: &Tensor, count: i64) -> Tensor {
    let shape = [&[-1, count], &each.size()[1..]].concat();
    each.unsqueeze(1).expand(shape, false).flatten(0, 1)
}

/// The logarithm of the mean of the probabilities that `[episodes, samples, queries, ways]` are the logits of.
fn mixture(logits: &Tensor) -> Tensor {
    logits.log_softmax(3, None).logsumexp(1, false) - (logits.size()[1] as f64).ln()
}

/// An answer in regression, with the squared error of its `mean` as the loss.
fn banded(mean: Tensor, variance: &Tensor, episodes: &Episodes, measured: Measured) -> Prediction {
    let logits = Tensor::cat(&[&mean, &(variance + 1e-8).sqrt()], 2);
    Prediction { logits, ..Prediction::of(mean, episodes, measured) }
}
