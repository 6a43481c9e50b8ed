//! A Siamese network with the contrastive loss (Hadsell, Chopra and LeCun 2006).
//!
//! Each query pairs with each support image. A pair of one class costs `D^2 / 2`, any other `max(0, margin - D)^2 / 2`,
//! and the two kinds weigh the same. A query takes the class of the nearest support image.

use kshot_proto::v1;
use tch::Tensor;

use super::{Encoder, squared_distances};
use crate::{
    Episodes,
    methods::{Method, Phase, Prediction},
    parameters::Parameters,
};

pub struct Siamese {
    pub options: v1::Siamese,
    pub encoder: Encoder,
}

impl Method for Siamese {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        // [episodes, queries, support]. The root has no derivative at 0.
        let distances = squared_distances(&query, &support).clamp_min(1e-12).sqrt();
        let same = episodes.query.members(episodes.ways).bmm(&episodes.support.members(episodes.ways).transpose(1, 2));

        let cost = |gaps: &Tensor, pairs: &Tensor| {
            let sum = |values: &Tensor| values.sum_dim_intlist([1, 2].as_slice(), false, None);
            sum(&(gaps.square() * pairs)) / sum(pairs) / 2
        };
        let shortfalls = (self.options.margin() - &distances).relu();
        let loss = (cost(&distances, &same) + cost(&shortfalls, &(1_i64 - &same))) / 2;

        let labels = episodes.support.labels.unsqueeze(1).expand_as(&distances);
        let nearest = distances
            .new_zeros([episodes.count(), query.size()[1], episodes.ways], (distances.kind(), distances.device()));
        let nearest = nearest.internal_scatter_reduce(2, &labels, &distances.detach(), "amin", false);
        Prediction { logits: -nearest, loss, measured }
    }
}
