//! Linear layers and ReLUs, for feature vectors and for regression.

use kshot_proto::v1;
use tch::Tensor;

use super::{Backbone, numbered};
use crate::{
    layers::{BlockShape, Linear, Norm},
    parameters::{Declarations, Measured, Parameters},
};

pub struct Mlp {
    layers: Vec<Linear>,
    width: u32,
}

impl Mlp {
    pub fn new(options: v1::Mlp, inputs: u32, declarations: &mut Declarations) -> Self {
        let mut width = inputs;
        let layer = |number| {
            let inputs = std::mem::replace(&mut width, options.width());
            Linear::new(&format!("backbone.layer{number}"), inputs, options.width(), declarations)
        };
        Self { layers: (1..=options.layers()).map(layer).collect(), width }
    }
}

impl Backbone for Mlp {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        let shape = BlockShape { side: 1, channels: self.width };
        match self.layers.len() {
            0 => vec![("input".to_owned(), shape)],
            count => numbered("layer", std::iter::repeat_n(shape, count)),
        }
    }

    fn layer(&self, index: usize, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        let Some(layer) = self.layers.get(index) else { return maps.shallow_clone() };
        let maps = layer.forward(p, &maps.flatten(2, 4)).relu().unflatten(2, [1, 1, -1]);
        layer.dropout.iter().fold(maps, |maps, dropout| dropout.gate(p, maps, norm, measured))
    }

    fn read_out(&self, maps: &Tensor) -> Tensor {
        maps.flatten(2, 4)
    }
}
