//! A convolution, batch norm and an activation. The convolution has no bias, since batch norm would subtract it again.

use kshot_kernels::{Activation, conv_block, conv2d, guided};
use kshot_proto::v1::Role;
use tch::Tensor;

use super::{BatchNorm, Dropout, Norm};
use crate::parameters::{Declarations, Init, Measured, ParameterId, Parameters};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halving {
    None,
    Pool,
    Stride,
}

/// The square maps between two blocks.
#[derive(Clone, Copy)]
pub struct BlockShape {
    pub side: u32,
    pub channels: u32,
}

impl BlockShape {
    pub fn elements(self) -> u32 {
        self.side * self.side * self.channels
    }

    /// Pooling, as long as there is something to pool.
    pub fn pool_if_possible(self) -> Halving {
        if self.side >= 2 { Halving::Pool } else { Halving::None }
    }
}

/// The options of any block.
#[derive(Clone, Copy)]
pub struct Convolution {
    /// Of the kernel.
    pub side: u32,
    pub filters: u32,
    pub stride: u32,
    pub activation: Activation,
}

pub struct Block {
    pub kernel: ParameterId,
    norm: BatchNorm,
    dropout: Option<Dropout>,
    /// A square matrix that mixes the channels before they are normalised.
    transform: Option<ParameterId>,
    options: Convolution,
    pub output: BlockShape,
}

impl Block {
    /// The block of Conv-4: 3x3, with ReLU.
    pub fn new(name: &str, input: BlockShape, filters: u32, halving: Halving, declarations: &mut Declarations) -> Self {
        let stride = if halving == Halving::Stride { 2 } else { 1 };
        let activation = if halving == Halving::Pool { Activation::ReluPool } else { Activation::Relu };
        Self::with(name, input, Convolution { side: 3, filters, stride, activation }, declarations)
    }

    pub fn with(name: &str, input: BlockShape, options: Convolution, declarations: &mut Declarations) -> Self {
        let Convolution { side, filters, stride, activation } = options;
        let shape = [side, side, input.channels, filters];
        let kernel = declarations.declare(&format!("{name}.kernel"), &shape, Role::Trained, Init::Xavier);
        let norm = BatchNorm::new(name, filters, [1.0, 0.0], declarations);
        declarations.norms.extend([norm.scale, norm.shift]);
        let (transform, dropout) = (declarations.add_layer(&[kernel]), Dropout::new(name, kernel, declarations));

        let window = if activation == Activation::ReluPool { 2 } else { 1 };
        let output = BlockShape { side: input.side.div_ceil(stride) / window, channels: filters };
        Self { kernel, norm, dropout, transform, options, output }
    }

    /// Names the `Conv2d` and the `BatchNorm2d` that hold its tensors in the hub's files.
    pub fn published(self, convolution: &str, norm: &str, declarations: &mut Declarations) -> Self {
        declarations.publish(convolution, &[(self.kernel, "weight")]);
        let BatchNorm { scale, shift, mean, variance } = self.norm;
        declarations
            .publish(norm, &[(scale, "weight"), (shift, "bias"), (mean, "running_mean"), (variance, "running_var")]);
        self
    }

    pub fn forward(&self, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        let maps = self.ungated(p, maps, norm, measured);
        let maps = if p.guided { guided(&maps) } else { maps };
        self.dropout.iter().fold(maps, |maps, dropout| dropout.gate(p, maps, norm, measured))
    }

    fn ungated(&self, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        let (kernel, stride) = (&p[self.kernel], self.options.stride as usize);
        let noise = self.dropout.and_then(|own| own.noise(p, maps, |maps, kernel| conv2d(maps, kernel, stride)));
        let rows = |tensor: &Tensor| tensor.size()[1..4].iter().product::<i64>() as usize;
        let kernel = match (self.transform.map(|transform| p[transform].unsqueeze(1).unsqueeze(1)), noise) {
            (None, None) => kernel.shallow_clone(),
            // The transform can mix the kernel's filters or the maps' channels, and the smaller of the two is cheaper.
            (Some(transform), None) if rows(kernel) < rows(maps) / (stride * stride) => conv2d(kernel, &transform, 1),
            (transform, noise) => {
                let maps = noise.iter().fold(conv2d(maps, kernel, stride), |maps, noise| maps + noise);
                let maps = transform.iter().fold(maps, |maps, transform| conv2d(&maps, transform, 1));
                return self.activate(p, &maps, norm, measured);
            }
        };
        let (affine, activation) = ((&p[self.norm.scale], &p[self.norm.shift]), self.options.activation);
        self.norm.with_statistics(p, norm, measured, |own| conv_block(maps, (&kernel, stride), affine, own, activation))
    }

    /// What follows the convolution.
    pub fn activate(&self, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        self.norm.forward(p, maps, self.options.activation, norm, measured)
    }

    /// Parameters with which its ReLU cuts nothing, while its pooling picks the same pixels.
    pub fn uncut(&self, p: &Parameters) -> Parameters {
        p.replacing(&[self.norm.shift], |_, shift| shift + 1000.0)
    }
}

pub fn run_blocks(blocks: &[Block], p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
    blocks.iter().fold(maps.shallow_clone(), |maps, block| block.forward(p, &maps, norm, measured))
}
