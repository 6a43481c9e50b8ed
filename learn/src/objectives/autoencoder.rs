//! A denoising autoencoder (Vincent et al. 2008). It sees no label, and its code is then given to the head.

use kshot_proto::v1;

use super::{Objective, mean};
use crate::{
    Episodes,
    layers::Dense,
    methods::Prediction,
    parameters::{Declarations, Measured, Parameters},
};

pub struct Autoencoder {
    dropout: f64,
    encoder: Dense,
    decoder: Dense,
}

impl Autoencoder {
    pub fn new(options: v1::Autoencoder, width: u32, d: &mut Declarations) -> Self {
        let (hidden, code) = (options.hidden(), options.code());
        Self {
            dropout: options.dropout(),
            encoder: Dense::new("encoder", &[width, hidden, hidden, code], d),
            decoder: Dense::new("decoder", &[code, hidden, hidden, width], d),
        }
    }
}

impl Objective for Autoencoder {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let rows = batch.unlabelled().flatten(2, 4);
        let code = self.encoder.forward(p, &batch.dropout("blanks", &rows, self.dropout));
        let loss = mean(&(self.decoder.forward(p, &code) - rows).square());
        Prediction { logits: batch.query.members(batch.ways).zeros_like(), loss, measured: Measured::new() }
    }
}
