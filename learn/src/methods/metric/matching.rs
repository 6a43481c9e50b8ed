//! Matching networks (Vinyals et al. 2016).
//!
//! A query attends to the support images by cosine, and takes their labels in those shares. Full-context embeddings first
//! let each embedding see the whole support set. They read it in order, so with them that order matters.

use kshot_proto::v1;
use tch::Tensor;

use super::{Encoder, unit};
use crate::{
    Episodes,
    layers::Lstm,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Parameters},
};

pub struct Matching {
    encoder: Encoder,
    scale: f64,
    context: Option<FullContext>,
}

struct FullContext {
    forward: Lstm,
    backward: Lstm,
    attending: Lstm,
    steps: u32,
}

impl Matching {
    pub fn new(options: v1::Matching, encoder: Encoder, declarations: &mut Declarations) -> Self {
        let (width, steps) = (encoder.backbone.width(), options.context_steps());
        let context = (steps > 0).then(|| FullContext {
            forward: Lstm::new("context.forward", width, width, declarations),
            backward: Lstm::new("context.backward", width, width, declarations),
            attending: Lstm::new("context.attending", width, 2 * width, declarations),
            steps,
        });
        Self { encoder, scale: options.scale(), context }
    }
}

impl FullContext {
    /// Each support image, plus what an LSTM in each direction makes of it.
    fn support(&self, p: &Parameters, support: &Tensor) -> Tensor {
        let read = |lstm: &Lstm, images: &Tensor| {
            let zeros = images.narrow(1, 0, 1).zeros_like();
            let mut state = (zeros.shallow_clone(), zeros);
            let advance = |projected: &Tensor| {
                state = lstm.step(p, projected, &state.0, &state.1);
                state.0.shallow_clone()
            };
            Tensor::cat(&lstm.project(p, images).split(1, 1).iter().map(advance).collect::<Vec<_>>(), 1)
        };
        support + read(&self.forward, support) + read(&self.backward, &support.flip(1)).flip(1)
    }

    /// Each query, plus what an LSTM makes of it while it attends to the support set again and again.
    fn query(&self, p: &Parameters, query: &Tensor, support: &Tensor) -> Tensor {
        let projected = self.attending.project(p, query);
        let (mut state, mut cell) = (query.zeros_like(), query.zeros_like());
        for _ in 0..self.steps {
            let read = state.bmm(&support.transpose(1, 2)).softmax(2, None).bmm(support);
            (state, cell) = self.attending.step(p, &projected, &Tensor::cat(&[state, read], 2), &cell);
            state = &state + query;
        }
        state
    }
}

impl Method for Matching {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (mut support, mut query, measured) = self.encoder.features(p, episodes, phase);
        if let Some(context) = &self.context {
            support = context.support(p, &support);
            query = context.query(p, &query, &support);
        }
        let attention = (unit(&query).bmm(&unit(&support).transpose(1, 2)) * self.scale).softmax(2, None);
        Prediction::of(attention.bmm(&episodes.support.members(episodes.ways)).log(), episodes, measured)
    }
}
