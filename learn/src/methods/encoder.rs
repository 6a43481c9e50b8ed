//! Embedding an episode's images in one pass, and the arithmetic on features that several methods share.

use std::sync::Arc;

use tch::Tensor;

use super::Phase;
use crate::{
    Episodes,
    backbones::Backbone,
    layers::Norm,
    parameters::{Measured, Parameters},
};

/// Training normalises over the whole episode. Evaluation uses running statistics or, transductively, the episode again.
pub struct Encoder {
    pub backbone: Arc<dyn Backbone>,
    pub transductive: bool,
}

impl Encoder {
    /// The statistics for `batch`, which is `[episodes, images, ..]`.
    pub fn norm(&self, batch: &Tensor, phase: Phase) -> Norm {
        if phase == Phase::Train || self.transductive { Norm::OfFirst(batch.size()[1] as usize) } else { Norm::Running }
    }

    /// The last maps of the support images, the queries and any unlabelled images, in that order.
    pub fn maps(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> (Tensor, Measured) {
        let parts = [&episodes.support.images, &episodes.query.images].into_iter().chain(&episodes.unlabelled);
        let images = Tensor::cat(&parts.collect::<Vec<_>>(), 1);
        self.backbone.maps(p, &images, self.norm(&images, phase))
    }

    /// `[episodes, support, width]` and `[episodes, queries, width]`.
    pub fn features(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> (Tensor, Tensor, Measured) {
        let (maps, measured) = self.maps(p, episodes, phase);
        let (support, query) = episodes.separate(&self.backbone.read_out(&maps));
        (support, query, measured)
    }
}

/// Scales the last axis to length 1. After ReLU a feature vector can be all zeros, and then stays so.
pub fn unit(rows: &Tensor) -> Tensor {
    rows * rows.square().sum_dim_intlist(-1, true, None).clamp_min(1e-12).rsqrt()
}

/// `[episodes, width, ways]`, from `[episodes, n, width]` and the rows' shares `[episodes, n, ways]` in each class.
pub fn class_means(rows: &Tensor, members: &Tensor) -> Tensor {
    rows.transpose(1, 2).bmm(members) / members.sum_dim_intlist(1, true, None)
}

/// The negative squared distance of each row to each of the [`class_means`], less the row's own squared length, which is
/// the same for every class.
pub fn closeness(rows: &Tensor, means: &Tensor) -> Tensor {
    rows.bmm(means) * 2 - means.square().sum_dim_intlist(1, true, None)
}
