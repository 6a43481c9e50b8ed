//! An LSTM cell, with its gates in PyTorch's order: input, forget, candidate, output.

use kshot_proto::v1::Role;
use tch::Tensor;

use super::Linear;
use crate::parameters::{Declarations, Init, ParameterId, Parameters};

pub struct Lstm {
    input: Linear,
    recurrent: ParameterId,
}

impl Lstm {
    /// Inputs, outputs and the cell have the same `width`. What is fed back has the width `feedback`.
    pub fn new(name: &str, width: u32, feedback: u32, declarations: &mut Declarations) -> Self {
        Self {
            input: Linear::new(name, width, 4 * width, declarations),
            recurrent: declarations.declare(
                &format!("{name}.recurrent"),
                &[feedback, 4 * width],
                Role::Trained,
                Init::Xavier,
            ),
        }
    }

    /// The inputs' share of the gates, which one product gives for all steps.
    pub fn project(&self, p: &Parameters, inputs: &Tensor) -> Tensor {
        self.input.forward(p, inputs)
    }

    /// The output and the next cell. All are `[episodes, rows, ..]`.
    pub fn step(&self, p: &Parameters, projected: &Tensor, feedback: &Tensor, cell: &Tensor) -> (Tensor, Tensor) {
        let gates = (projected + feedback.bmm(&p[self.recurrent])).chunk(4, 2);
        let cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
        (gates[3].sigmoid() * cell.tanh(), cell)
    }
}
