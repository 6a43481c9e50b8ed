//! The cross-entropy of a few logits as one operation. Composed, it and its two derivatives are some forty, each of which
//! costs far more than its arithmetic.

use std::sync::Arc;

use tch::Tensor;

use crate::{
    autograd::record,
    buffer::{all_cpu_floats, filled, values},
};

/// Beyond this, libtorch's vectorised exponential is worth its calls.
const MOST_LOGITS: usize = 1 << 13;

/// The mean `[episodes]` over the rows of `logits`, which is `[episodes, rows, ways]`. `labels` is `[episodes, rows]`.
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Tensor {
    if !all_cpu_floats(&[logits]) || logits.numel() > MOST_LOGITS {
        return -logits.log_softmax(2, None).gather(2, &labels.unsqueeze(2), false).mean_dim(
            [1, 2].as_slice(),
            false,
            None,
        );
    }
    let (logits, shape) = (logits.contiguous(), logits.size());
    let &[episodes, rows, ways] = shape.as_slice() else { panic!("expected three axes, got {shape:?}") };
    assert_eq!(labels.size(), [episodes, rows]);
    let (rows, ways, mut own) = (rows as usize, ways as usize, vec![0_i64; labels.numel()]);
    labels.copy_data(&mut own, labels.numel());

    let (mut shares, mut errors, mut losses) = (Vec::new(), Vec::<f32>::new(), Vec::new());
    for (row, label) in values(&logits).chunks(ways).zip(own) {
        let (most, start) = (row.iter().copied().fold(f32::NEG_INFINITY, f32::max), shares.len());
        shares.extend(row.iter().map(|logit| libm::expf(logit - most)));
        let total: f32 = shares[start..].iter().sum();
        shares[start..].iter_mut().for_each(|share| *share /= total);
        errors.extend(&shares[start..]);
        errors[start + label as usize] -= 1.0;
        losses.push(libm::logf(total) - (row[label as usize] - most));
    }
    let loss = filled(&[episodes], |means| {
        means.iter_mut().zip(losses.chunks(rows)).for_each(|(mean, own)| *mean = own.iter().sum::<f32>() / rows as f32)
    });
    let softmax = Arc::new(Softmax { shares, errors, rows, ways });
    record([&logits], [&loss], move |[logits], [incoming], _| {
        [incoming.map(|own| softmax.clone().first(&logits, &own.contiguous()))]
    });
    loss
}

struct Softmax {
    shares: Vec<f32>,
    /// The shares less the one-hot labels.
    errors: Vec<f32>,
    rows: usize,
    ways: usize,
}

impl Softmax {
    fn first(self: Arc<Self>, logits: &Tensor, incoming: &Tensor) -> Tensor {
        let each = self.rows * self.ways;
        let gradient = filled(&logits.size(), |gradient| {
            for ((gradient, errors), incoming) in
                gradient.chunks_mut(each).zip(self.errors.chunks(each)).zip(values(incoming))
            {
                gradient.iter_mut().zip(errors).for_each(|(own, error)| *own = error * (incoming / self.rows as f32));
            }
        });
        record([logits, incoming], [&gradient], move |[logits, incoming], [u], [_, of_incoming]| {
            let Some(u) = u.map(|u| u.contiguous()) else { return [None, None] };
            let results = [Some(self.second(&u, &incoming)), of_incoming.then(|| self.along_errors(&u))];
            for result in results.iter().flatten() {
                record([&logits, &incoming, &u], [result], |_, _, _| {
                    panic!("the fused cross-entropy has no third derivative")
                });
            }
            results
        });
        gradient
    }

    /// The Hessian times `u`.
    fn second(&self, u: &Tensor, incoming: &Tensor) -> Tensor {
        filled(&u.size(), |result| {
            let rows = result.chunks_mut(self.ways).zip(values(u).chunks(self.ways)).zip(self.shares.chunks(self.ways));
            let incoming = values(incoming);
            for (row, ((result, u), shares)) in rows.enumerate() {
                let (mean, scale) = (dot(u, shares), incoming[row / self.rows] / self.rows as f32);
                result.iter_mut().zip(u).zip(shares).for_each(|((own, u), share)| *own = scale * share * (u - mean));
            }
        })
    }

    fn along_errors(&self, u: &Tensor) -> Tensor {
        let each = self.rows * self.ways;
        filled(&u.size()[..1], |result| {
            for ((own, u), errors) in result.iter_mut().zip(values(u).chunks(each)).zip(self.errors.chunks(each)) {
                *own = dot(u, errors) / self.rows as f32;
            }
        })
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
