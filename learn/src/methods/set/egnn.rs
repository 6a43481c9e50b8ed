//! The edge-labelling graph network, EGNN (Kim et al. 2019).
//!
//! Each edge holds the odds that its two images are of one class, which start from the support labels. A layer updates each
//! node from its like and its unlike neighbours, and then each edge from its nodes. The loss is on the queries' edges.
//!
//! Transductively, every image hears every other. Inductively, an image hears only the support set, which takes one graph
//! where the paper has one for each query. A node's update is added to it, which trains without the paper's batch norms.

use kshot_proto::v1;
use tch::Tensor;

use crate::{
    Episodes,
    layers::Dense,
    methods::{Method, Phase, Prediction, encoder::Encoder},
    parameters::{Declarations, Parameters},
};

const TINY: f64 = 1e-6;
/// The weight of the loss of each layer but the last.
const EARLY: f64 = 0.5;
/// Bounds the pairs of images whose features are in memory at a time, where no gradient keeps them.
const MOST_PAIRS: i64 = 1 << 14;

pub struct Egnn {
    encoder: Encoder,
    /// The networks of the nodes and of the edges.
    layers: Vec<[Dense; 2]>,
}

impl Egnn {
    pub fn new(options: v1::Egnn, encoder: Encoder, d: &mut Declarations) -> Self {
        let (width, hidden) = (encoder.backbone.width(), options.hidden());
        let layer = |n| {
            [
                Dense::new(&format!("graph.nodes{n}"), &[3 * width, hidden, width], d),
                Dense::new(&format!("graph.edges{n}"), &[width, hidden, 1], d),
            ]
        };
        Self { layers: (1..=options.layers()).map(layer).collect(), encoder }
    }
}

fn row_sums(edges: &Tensor) -> Tensor {
    edges.sum_dim_intlist(-1, true, None)
}

impl Method for Egnn {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        let (mut nodes, shots, queries) = (Tensor::cat(&[&support, &query], 1), support.size()[1], query.size()[1]);
        let (count, heard) = (shots + queries, if self.encoder.transductive { shots + queries } else { shots });
        let members = Tensor::cat(&[&episodes.support, &episodes.query].map(|part| part.members(episodes.ways)), 1);
        let same = members.bmm(&members.narrow(1, 0, heard).transpose(1, 2));
        let others: Tensor = 1_i64 - Tensor::eye_m(count, heard, (nodes.kind(), nodes.device()));

        // [episodes, 2, count, heard]: like, and unlike.
        let both = |like: &Tensor| Tensor::stack(&[like, &(1_i64 - like)], 1);
        let known = same.narrow(1, 0, shots).narrow(2, 0, shots) - 0.5;
        let mut edges = both(&(known.constant_pad_nd([0, heard - shots, 0, queries]) + 0.5));
        let wanted = (both(&same) * &others).narrow(2, shots, queries);
        let wanted = &wanted / wanted.sum_dim_intlist([2, 3].as_slice(), true, None).clamp_min(TINY);

        let mut losses = Vec::new();
        for [of_nodes, of_edges] in &self.layers {
            let ties = edges * &others;
            let neighbours = (&ties / (row_sums(&ties) + TINY)).matmul(&nodes.narrow(1, 0, heard).unsqueeze(1));
            nodes = of_nodes.forward(p, &Tensor::cat(&[&nodes, &neighbours.select(1, 0), &neighbours.select(1, 1)], 2))
                + &nodes;

            let compare = |some: &Tensor| {
                of_edges.forward(p, &(some.unsqueeze(2) - nodes.narrow(1, 0, heard).unsqueeze(1)).abs())
            };
            let similarity =
                Tensor::cat(&Vec::from_iter(nodes.split((MOST_PAIRS / heard).max(1), 1).iter().map(compare)), 1);
            let scaled = both(&similarity.squeeze_dim(3).sigmoid()) * &ties;
            let scaled = &scaled * (row_sums(&ties) / (row_sums(&scaled) + TINY)) + TINY;
            edges = &scaled / scaled.sum_dim_intlist(1, true, None);
            // Like and unlike pairs weigh the same.
            losses.push(-(edges.narrow(2, shots, queries).log() * &wanted).sum_dim_intlist(
                [1, 2, 3].as_slice(),
                false,
                None,
            ));
        }
        let (last, classes) = (losses.pop().expect("it has a layer"), members.narrow(1, 0, shots));
        let votes = edges.select(1, 0).narrow(1, shots, queries).narrow(2, 0, shots).bmm(&classes);
        let logits = (votes / classes.sum_dim_intlist(1, true, None)).log();
        Prediction { logits, loss: losses.into_iter().fold(last, |sum, loss| sum + loss * EARLY), measured }
    }
}
