//! Gaussians with a diagonal covariance.

use tch::Tensor;

use crate::Episodes;

/// Both have a leading episode axis.
pub struct Gaussian {
    pub mean: Tensor,
    pub log_variance: Tensor,
}

impl Gaussian {
    /// From the halves of the last axis of a network's `outputs`.
    pub fn of(outputs: &Tensor) -> Self {
        let halves = outputs.chunk(2, -1);
        Self { mean: halves[0].shallow_clone(), log_variance: halves[1].shallow_clone() }
    }

    /// Of the same shape.
    pub fn standard(&self) -> Self {
        Self { mean: self.mean.zeros_like(), log_variance: self.mean.zeros_like() }
    }

    pub fn draw(&self, episodes: &Episodes, name: &str) -> Tensor {
        self.mean.addcmul(&(&self.log_variance / 2_i64).exp(), &episodes.normal(name, &self.mean.size()[1..]))
    }

    /// Kullback and Leibler's, from `other`, for each value.
    pub fn divergence(&self, other: &Self) -> Tensor {
        let ratio = &self.log_variance - &other.log_variance;
        ((&self.mean - &other.mean).square() * (-&other.log_variance).exp() + ratio.expm1() - ratio) / 2
    }

    /// `[episodes, m, n]`: of each of its `n` rows from each of the `m` rows of `others`, summed over their values.
    pub fn divergences_from_each(&self, others: &Self) -> Tensor {
        let (precision, sum) = ((-&others.log_variance).exp(), |values: Tensor| values.sum_dim_intlist(2, true, None));
        let of_pairs = precision.bmm(&(self.log_variance.exp() + self.mean.square()).transpose(1, 2))
            - (&precision * &others.mean).bmm(&self.mean.transpose(1, 2)) * 2_i64;
        let of_others = sum(precision * others.mean.square() + &others.log_variance - 1_i64);
        (of_pairs + of_others - sum(self.log_variance.shallow_clone()).transpose(1, 2)) / 2
    }
}
