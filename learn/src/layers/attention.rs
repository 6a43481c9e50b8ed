//! The multihead attention block of Lee et al. 2019, without layer norm, as is the default of their code.

use tch::Tensor;

use super::{Dense, Linear};
use crate::parameters::{Declarations, Parameters};

pub struct Attention {
    /// Query, key and value.
    inputs: [Linear; 3],
    output: Linear,
    feed_forward: Dense,
    heads: i64,
}

impl Attention {
    pub fn new(name: &str, width: u32, [heads, head_width]: [u32; 2], d: &mut Declarations) -> Self {
        let inner = heads * head_width;
        Self {
            inputs: ["query", "key", "value"].map(|part| Linear::new(&format!("{name}.{part}"), width, inner, d)),
            output: Linear::new(&format!("{name}.output"), inner, width, d),
            feed_forward: Dense::new(&format!("{name}.feed"), &[width, inner, width], d),
            heads: heads.into(),
        }
    }

    /// The rows `[episodes, sets, n, width]` after each has attended to the `others` of its set, which are `m`. Where
    /// `allowed` is given, as `[episodes, sets, n, m]`, it heeds only those that have a 1.
    pub fn forward(&self, p: &Parameters, rows: &Tensor, others: &Tensor, allowed: Option<&Tensor>) -> Tensor {
        // [episodes, sets, heads, n or m, head width].
        let project = |at: usize, rows| self.inputs[at].forward(p, rows).unflatten(3, [self.heads, -1]).transpose(2, 3);
        let (query, key, value) = (project(0, rows), project(1, others), project(2, others));
        let scores = query.matmul(&key.transpose(3, 4)) / (key.size()[4] as f64).sqrt();
        let weights =
            allowed.iter().fold(scores, |scores, allowed| scores + allowed.log().unsqueeze(2)).softmax(4, None);
        let attended = rows + self.output.forward(p, &weights.matmul(&value).transpose(2, 3).flatten(3, 4));
        self.feed_forward.forward(p, &attended) + attended
    }
}
