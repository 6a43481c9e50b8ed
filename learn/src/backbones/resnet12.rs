//! ResNet-12 (Oreshkin, Rodríguez and Lacoste 2018), with ReLU and without dropout.
//!
//! Each of four stages is a residual unit of three 3x3 convolutions, and then 2x2 max pooling.

use kshot_kernels::{Activation, relu_pool};
use kshot_proto::{spec::SpecError, v1};
use tch::Tensor;

use super::{Backbone, numbered, too_small};
use crate::{
    layers::{Block, BlockShape, Convolution, Norm, Residual},
    parameters::{Declarations, Measured, Parameters},
};

pub struct ResNet12 {
    stages: Vec<Residual>,
}

impl ResNet12 {
    pub fn new(
        options: v1::ResNet12,
        mut shape: BlockShape,
        declarations: &mut Declarations,
    ) -> Result<Self, SpecError> {
        if shape.side < 16 {
            return Err(too_small(shape.side, "ResNet-12", 16));
        }
        let (last, mut stages) = (options.last_filters(), Vec::new());
        for (number, filters) in (1..).zip([options.filters(), last / 4, last / 2, last]) {
            let mut block = |part, input, side, activation| {
                let options = Convolution { side, filters, stride: 1, activation };
                Block::with(&format!("backbone.stage{number}.{part}"), input, options, declarations)
            };
            let inner = BlockShape { channels: filters, ..shape };
            let path = vec![
                block("block1", shape, 3, Activation::Relu),
                block("block2", inner, 3, Activation::Relu),
                block("block3", inner, 3, Activation::None),
            ];
            stages.push(Residual { path, shortcut: Some(block("shortcut", shape, 1, Activation::None)) });
            shape = BlockShape { side: shape.side / 2, channels: filters };
        }
        Ok(Self { stages })
    }
}

impl Backbone for ResNet12 {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        let pooled = |stage: &Residual| BlockShape { side: stage.output().side / 2, ..stage.output() };
        numbered("stage", self.stages.iter().map(pooled))
    }

    fn layer(&self, index: usize, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        relu_pool(&self.stages[index].forward(p, maps, norm, measured))
    }

    fn uncut(&self, index: usize, p: &Parameters) -> Parameters {
        self.stages[index].uncut(p)
    }
}
