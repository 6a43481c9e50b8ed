//! The Relation network (Sung et al. 2018).
//!
//! A class is the sum of its support images' feature maps. A small network scores each pair of a class and a query from
//! their stacked maps, and learns by squared error to give 1 for a match and 0 otherwise.

use kshot_kernels::conv2d;
use kshot_proto::v1;

use super::Encoder;
use crate::{
    Episodes,
    layers::{Block, BlockShape, Linear},
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Parameters},
};

pub struct Relation {
    encoder: Encoder,
    first: Block,
    second: Block,
    hidden: Linear,
    output: Linear,
}

impl Relation {
    pub fn new(options: v1::Relation, encoder: Encoder, declarations: &mut Declarations) -> Self {
        let BlockShape { side, channels } = encoder.backbone.map_shape();
        let pair = BlockShape { side, channels: 2 * channels };
        let first = Block::new("relation.block1", pair, channels, pair.pool_if_possible(), declarations);
        let second =
            Block::new("relation.block2", first.output, channels, first.output.pool_if_possible(), declarations);
        let hidden = Linear::new("relation.hidden", second.output.elements(), options.hidden(), declarations);
        Self {
            encoder,
            first,
            second,
            hidden,
            output: Linear::new("relation.output", options.hidden(), 1, declarations),
        }
    }
}

impl Method for Relation {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (maps, mut measured) = self.encoder.maps(p, episodes, phase);
        let (support, query) = episodes.separate(&maps);
        let members = episodes.support.members(episodes.ways).transpose(1, 2);
        let classes = members.bmm(&support.flatten(2, 4)).unflatten(2, &support.size()[2..]);

        // Convolving a stacked pair is adding the convolutions of its halves, so each map is convolved once and not once
        // for every pair. The pairs are [episodes, queries * ways, side, side, channels].
        let halves = p[self.first.kernel].chunk(2, 3);
        let pairs =
            (conv2d(&classes, &halves[0], 1).unsqueeze(1) + conv2d(&query, &halves[1], 1).unsqueeze(2)).flatten(1, 2);
        let norm = self.encoder.norm(&pairs, phase);
        let pairs = self.first.activate(p, &pairs, norm, &mut measured);
        let pairs = self.second.forward(p, &pairs, norm, &mut measured).flatten(2, 4);

        let logits =
            self.output.forward(p, &self.hidden.forward(p, &pairs).relu()).view([episodes.count(), -1, episodes.ways]);
        let errors = logits.sigmoid() - episodes.query.members(episodes.ways);
        Prediction { loss: errors.square().mean_dim([1, 2].as_slice(), false, None), logits, measured }
    }
}
