//! A Set Transformer (Lee et al. 2019) that makes the prototypes.
//!
//! To adapt the support set, its images attend to each other across classes, which can stress what tells these classes
//! apart, and are then averaged (as in Ye et al. 2020). To summarise it, they attend within their class, and a learned seed
//! pools each class by attention. A query is then summarised too, as a set of one.

use kshot_proto::v1::{self, Role, SetRole};
use tch::Tensor;

use crate::{
    Episodes,
    layers::Attention,
    methods::{
        Method, Phase, Prediction,
        encoder::{Encoder, class_means, closeness},
    },
    parameters::{Declarations, Init, ParameterId, Parameters},
};

pub struct SetTransformer {
    encoder: Encoder,
    blocks: Vec<Attention>,
    /// The seed, and its attention.
    pooling: Option<(ParameterId, Attention)>,
}

impl SetTransformer {
    pub fn new(options: v1::SetTransformer, encoder: Encoder, d: &mut Declarations) -> Self {
        let (width, heads) = (encoder.backbone.width(), [options.heads(), options.head_width()]);
        let blocks =
            (1..=options.blocks()).map(|n| Attention::new(&format!("set.block{n}"), width, heads, d)).collect();
        let pooling = (options.role() == SetRole::Summarise).then(|| {
            (
                d.declare("set.seed", &[1, 1, width], Role::Trained, Init::Xavier),
                Attention::new("set.pool", width, heads, d),
            )
        });
        Self { encoder, blocks, pooling }
    }

    /// `sets` is `[episodes, sets, n, width]`.
    fn attend(&self, p: &Parameters, sets: Tensor, allowed: Option<&Tensor>) -> Tensor {
        self.blocks.iter().fold(sets, |sets, block| block.forward(p, &sets, &sets, allowed))
    }
}

impl Method for SetTransformer {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        let (support, members) = (support.unsqueeze(1), episodes.support.members(episodes.ways));
        let Some((seed, pool)) = &self.pooling else {
            let prototypes = class_means(&self.attend(p, support, None).squeeze_dim(1), &members);
            return Prediction::of(closeness(&query, &prototypes), episodes, measured);
        };
        // [episodes, 1, ways, support].
        let classes = members.transpose(1, 2).unsqueeze(1);
        let seeds = |sets, each| p[*seed].expand([-1, sets, each, -1], false);
        let support = self.attend(p, support, Some(&classes.transpose(2, 3).matmul(&classes)));
        let prototypes = pool.forward(p, &seeds(1, episodes.ways), &support, Some(&classes)).squeeze_dim(1);
        let query = pool.forward(p, &seeds(query.size()[1], 1), &self.attend(p, query.unsqueeze(2), None), None);
        Prediction::of(closeness(&query.squeeze_dim(2), &prototypes.transpose(1, 2)), episodes, measured)
    }
}
