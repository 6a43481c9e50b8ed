use tch::Tensor;

use super::Linear;
use crate::parameters::{Declarations, Parameters};

/// Linear layers with ReLU between them.
pub struct Dense(Vec<Linear>);

impl Dense {
    /// `widths` starts with that of its input.
    pub fn new(name: &str, widths: &[u32], declarations: &mut Declarations) -> Self {
        let layer = |(&[inputs, outputs], number): (&[u32; 2], u32)| {
            Linear::new(&format!("{name}.layer{number}"), inputs, outputs, declarations)
        };
        Self(widths.array_windows().zip(1..).map(layer).collect())
    }

    pub fn forward(&self, p: &Parameters, rows: &Tensor) -> Tensor {
        self.forward_with(p, rows, |_, inputs| inputs)
    }

    /// Each layer takes what `change` makes of its number, from 0, and its inputs.
    pub fn forward_with(
        &self,
        p: &Parameters,
        rows: &Tensor,
        mut change: impl FnMut(usize, Tensor) -> Tensor,
    ) -> Tensor {
        self.0.iter().enumerate().fold(rows.shallow_clone(), |rows, (number, layer)| {
            layer.forward(p, &change(number, if number == 0 { rows } else { rows.relu() }))
        })
    }

    /// Parameters through which no gradient reaches these layers.
    pub fn fixed(&self, p: &Parameters) -> Parameters {
        p.replacing(&Vec::from_iter(self.0.iter().flat_map(|layer| [layer.weight, layer.bias])), |_, own| own.detach())
    }
}
