//! The ImageNet ResNets (He et al. 2016) as timm builds them, in which a bottleneck strides at its 3x3 convolution.

use kshot_kernels::Activation;
use kshot_proto::v1;
use tch::Tensor;

use super::{Backbone, Standardisation};
use crate::{
    layers::{Block, BlockShape, Convolution, Norm, Residual},
    parameters::{Declarations, Measured, Parameters},
};

pub struct ResNet {
    standardisation: Standardisation,
    stem: Block,
    /// Each with its name.
    units: Vec<(String, Residual)>,
}

impl ResNet {
    pub fn new(
        options: &v1::ResNet,
        input: BlockShape,
        standardisation: Standardisation,
        d: &mut Declarations,
    ) -> Self {
        let stem = Convolution { side: 7, filters: 64, stride: 2, activation: Activation::Relu };
        let stem = Block::with("backbone.stem", input, stem, d).published("conv1", "bn1", d);
        let (mut shape, mut units) = (pooled(&stem), Vec::new());
        for (stage, &count) in (0..).zip(&options.units) {
            for index in 0..count {
                let (width, stride) = (64 << stage, if stage > 0 && index == 0 { 2 } else { 1 });
                // The side, filters and stride of each convolution.
                let path = match options.bottleneck {
                    true => vec![(1, width, 1), (3, width, stride), (1, 4 * width, 1)],
                    false => vec![(3, width, stride), (3, width, 1)],
                };
                let name = format!("layer{}.{index}", stage + 1);
                let unit = unit(&name, shape, &path, stride, d);
                shape = unit.output();
                units.push((name, unit));
            }
        }
        Self { standardisation, stem, units }
    }
}

fn pooled(stem: &Block) -> BlockShape {
    BlockShape { side: stem.output.side.div_ceil(2), ..stem.output }
}

fn unit(name: &str, input: BlockShape, path: &[(u32, u32, u32)], stride: u32, d: &mut Declarations) -> Residual {
    let (mut shape, mut blocks) = (input, Vec::new());
    for (number, &(side, filters, stride)) in (1..).zip(path) {
        let activation = if number < path.len() { Activation::Relu } else { Activation::None };
        let options = Convolution { side, filters, stride, activation };
        let block = Block::with(&format!("backbone.{name}.block{number}"), shape, options, d);
        shape = block.output;
        blocks.push(block.published(&format!("{name}.conv{number}"), &format!("{name}.bn{number}"), d));
    }
    let shortcut = (stride > 1 || shape.channels != input.channels).then(|| {
        let options = Convolution { side: 1, filters: shape.channels, stride, activation: Activation::None };
        let block = Block::with(&format!("backbone.{name}.shortcut"), input, options, d);
        block.published(&format!("{name}.downsample.0"), &format!("{name}.downsample.1"), d)
    });
    Residual { path: blocks, shortcut }
}

impl Backbone for ResNet {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        let units = self.units.iter().map(|(name, unit)| (name.clone(), unit.output()));
        [("stem".to_owned(), pooled(&self.stem))].into_iter().chain(units).collect()
    }

    fn layer(&self, index: usize, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        if index > 0 {
            return self.units[index - 1].1.forward(p, maps, norm, measured).relu_();
        }
        let maps = self.stem.forward(p, &self.standardisation.apply(maps), norm, measured);
        let pooled = maps.flatten(0, 1).permute([0, 3, 1, 2]).max_pool2d([3; 2], [2; 2], [1; 2], [1; 2], false);
        pooled.permute([0, 2, 3, 1]).unflatten(0, &maps.size()[..2])
    }

    fn uncut(&self, index: usize, p: &Parameters) -> Parameters {
        if index > 0 { self.units[index - 1].1.uncut(p) } else { self.stem.uncut(p) }
    }
}
