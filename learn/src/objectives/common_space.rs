//! A learned embedding for zero-shot learning, after DeViSE (Frome et al. 2013): a network takes features into the space of
//! the attributes, and learns by the softmax of its cosines with the seen classes.

use kshot_proto::v1;

use super::Objective;
use crate::{
    Episodes,
    layers::Dense,
    methods::{Prediction, unit},
    parameters::{Declarations, Measured, ParameterId, Parameters},
};

pub struct CommonSpace {
    dropout: f64,
    /// `[classes, attributes]`, in rows of length 1.
    attributes: ParameterId,
    projection: Dense,
}

impl CommonSpace {
    pub fn new(options: v1::CommonSpace, width: u32, attributes: ParameterId, d: &mut Declarations) -> Self {
        let widths = [width, options.hidden(), d.slot(attributes).shape[1]];
        Self { dropout: options.dropout(), attributes, projection: Dense::new("head", &widths, d) }
    }
}

impl Objective for CommonSpace {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let blank = |layer, inputs| batch.dropout(&format!("layer {layer}"), &inputs, self.dropout);
        let projected = unit(&self.projection.forward_with(p, &batch.labelled_rows(), blank));
        let logits = projected.bmm(&p[self.attributes].transpose(1, 2)) * kshot_proto::COSINE_SCALE;
        Prediction::of(logits, batch, Measured::new())
    }
}
