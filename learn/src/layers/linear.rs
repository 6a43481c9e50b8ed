use kshot_proto::v1::Role;
use tch::Tensor;

use super::Dropout;
use crate::parameters::{Declarations, Init, ParameterId, Parameters};

/// With fewer rows, the views that a fused bias needs cost more than the pass that it saves.
const MIN_FUSED_ROWS: i64 = 256;

pub struct Linear {
    pub weight: ParameterId,
    pub bias: ParameterId,
    /// Its owner applies any gates.
    pub dropout: Option<Dropout>,
    /// A square matrix that follows it.
    transform: Option<ParameterId>,
}

impl Linear {
    pub fn new(name: &str, inputs: u32, outputs: u32, declarations: &mut Declarations) -> Self {
        let weight = declarations.declare(&format!("{name}.weight"), &[inputs, outputs], Role::Trained, Init::Xavier);
        let bias = declarations.declare(&format!("{name}.bias"), &[outputs], Role::Trained, Init::Constant(0.0));
        let transform = declarations.add_layer(&[weight, bias]);
        Self { weight, bias, dropout: Dropout::new(name, weight, declarations), transform }
    }

    /// From `[episodes, .., inputs]` to `[episodes, .., outputs]`.
    pub fn forward(&self, p: &Parameters, rows: &Tensor) -> Tensor {
        if rows.dim() > 3 {
            return self.forward(p, &rows.flatten(1, -2)).unflatten(1, &rows.size()[1..rows.dim() - 1]);
        }
        let mut outputs = apply_affine(rows, &p[self.weight], &p[self.bias]);
        if let Some(noise) = self.dropout.and_then(|dropout| dropout.noise(p, rows, Tensor::bmm)) {
            outputs = &outputs + noise;
        }
        self.transform.map(|transform| outputs.bmm(&p[transform])).unwrap_or(outputs)
    }

    /// Returns the output for `[episodes, rows, inputs]`, times `gains` of `[episodes, outputs]`.
    pub fn forward_scaled(&self, parameters: &Parameters, rows: &Tensor, gains: &Tensor) -> Tensor {
        if self.transform.is_some() || self.dropout.is_some() {
            return self.forward(parameters, rows) * gains.unsqueeze(1);
        }
        // Scaling the weights saves several passes over the rows, in both directions.
        apply_affine(rows, &(&parameters[self.weight] * gains.unsqueeze(1)), &(&parameters[self.bias] * gains))
    }
}

fn apply_affine(rows: &Tensor, weight: &Tensor, bias: &Tensor) -> Tensor {
    match rows.size()[..] {
        // Only the product of two plain matrices adds the bias without another pass.
        [1, row_count, _] if row_count >= MIN_FUSED_ROWS => {
            bias.squeeze_dim(0).addmm(&rows.squeeze_dim(0), &weight.squeeze_dim(0)).unsqueeze(0)
        }
        _ => rows.bmm(weight) + bias.unsqueeze(1),
    }
}
