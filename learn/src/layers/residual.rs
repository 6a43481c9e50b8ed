//! A residual unit (He et al. 2016), up to its last ReLU.

use tch::Tensor;

use super::{Block, BlockShape, Norm, run_blocks};
use crate::parameters::{Measured, Parameters};

pub struct Residual {
    pub path: Vec<Block>,
    /// Without one, the input is added as it is.
    pub shortcut: Option<Block>,
}

impl Residual {
    pub fn output(&self) -> BlockShape {
        self.path[self.path.len() - 1].output
    }

    /// Parameters with which a ReLU after it cuts nothing.
    pub fn uncut(&self, p: &Parameters) -> Parameters {
        self.path[self.path.len() - 1].uncut(p)
    }

    pub fn forward(&self, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        run_blocks(&self.path, p, maps, norm, measured) + run_blocks(self.shortcut.as_slice(), p, maps, norm, measured)
    }
}
