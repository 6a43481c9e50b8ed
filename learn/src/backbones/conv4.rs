//! Conv-4 (Vinyals et al. 2016): four blocks of 3x3 convolution, batch norm and ReLU, each halving the image.

use kshot_proto::{
    spec::SpecError,
    v1::{self, Downsample, ModelSpec, Readout},
};
use tch::Tensor;

use super::{Backbone, average, numbered};
use crate::{
    layers::{Block, BlockShape, Halving, Norm},
    parameters::{Declarations, Measured, Parameters},
};

pub struct Conv4 {
    blocks: [Block; 4],
    average: bool,
}

impl Conv4 {
    pub fn new(options: v1::Conv4, model: &ModelSpec, declarations: &mut Declarations) -> Result<Self, SpecError> {
        let halving = if options.downsample() == Downsample::Pool { Halving::Pool } else { Halving::Stride };
        let mut shape = BlockShape { side: model.image_size, channels: model.channels };
        let blocks = [1, 2, 3, 4].map(|number| {
            let halving = if number <= options.halvings() { halving } else { Halving::None };
            let block = Block::new(&format!("backbone.block{number}"), shape, options.filters(), halving, declarations);
            shape = block.output;
            block
        });
        if shape.side == 0 {
            let problem = format!(
                "is {}, but {} poolings need at least {}; raise it, or set `backbone.conv4.downsample` to \"stride\"",
                model.image_size,
                options.halvings(),
                1 << options.halvings()
            );
            return Err(SpecError::invalid("data.image_size", problem));
        }
        Ok(Self { blocks, average: options.readout() == Readout::Average })
    }
}

impl Backbone for Conv4 {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        numbered("block", self.blocks.iter().map(|block| block.output))
    }

    fn layer(&self, index: usize, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        self.blocks[index].forward(p, maps, norm, measured)
    }

    fn uncut(&self, index: usize, p: &Parameters) -> Parameters {
        self.blocks[index].uncut(p)
    }

    fn projecting(&self, index: usize, p: &Parameters) -> Parameters {
        self.uncut(index, p)
    }

    fn width(&self) -> u32 {
        if self.average { self.map_shape().channels } else { self.map_shape().elements() }
    }

    fn read_out(&self, maps: &Tensor) -> Tensor {
        if self.average { average(maps) } else { maps.flatten(2, 4) }
    }
}
