//! Networks that turn images or vectors into features.

mod conv4;
mod dinov2;
mod ensemble;
mod mlp;
mod resnet;
mod resnet12;

use std::sync::Arc;

use kshot_proto::{
    MAX_SETS,
    spec::SpecError,
    v1::{Input, ModelSpec, Network, network::Kind},
};
use tch::Tensor;

use crate::{
    layers::{BlockShape, Norm},
    parameters::{Declarations, Measured, Parameters},
};

pub trait Backbone: Send + Sync {
    /// The name of each of its layers in turn, and the shape of the maps that it gives.
    fn layers(&self) -> Vec<(String, BlockShape)>;

    /// The maps of the layer `index`, from those of the one before or from the images. All are
    /// `[episodes, images, side, side, channels]`.
    fn layer(&self, index: usize, p: &Parameters, maps: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor;

    fn map_shape(&self) -> BlockShape {
        self.layers().last().expect("a backbone has a layer").1
    }

    /// From images to the last maps.
    fn maps(&self, p: &Parameters, images: &Tensor, norm: Norm) -> (Tensor, Measured) {
        let mut measured = Measured::new();
        let layer = |maps, index| self.layer(index, p, &maps, norm, &mut measured);
        ((0..self.layers().len()).fold(images.shallow_clone(), layer), measured)
    }

    /// Parameters with which the layer `index` has its last ReLU cut nothing, if it has one.
    fn uncut(&self, _index: usize, p: &Parameters) -> Parameters {
        p.clone()
    }

    /// Parameters with which the gradient through that layer is a back-projection.
    fn projecting(&self, _index: usize, p: &Parameters) -> Parameters {
        p.guiding()
    }

    /// The length of a feature vector.
    fn width(&self) -> u32 {
        self.map_shape().channels
    }

    /// From the last maps to `[episodes, images, width]`.
    fn read_out(&self, maps: &Tensor) -> Tensor {
        average(maps)
    }

    fn embed(&self, parameters: &Parameters, images: &Tensor, norm: Norm) -> (Tensor, Measured) {
        let (maps, measured) = self.maps(parameters, images, norm);
        (self.read_out(&maps), measured)
    }
}

pub fn build(model: &ModelSpec, d: &mut Declarations) -> Result<Arc<dyn Backbone>, SpecError> {
    match model.network.as_ref().filter(|network| !network.is_identity()).map_or(0, |network| network.members) {
        0 | 1 => single(model, d),
        count if count as usize > MAX_SETS => {
            Err(SpecError::invalid("backbone", format!("has more than {MAX_SETS} members")))
        }
        count => {
            let members = (0..count as usize).map(|member| d.in_member(member, |d| single(model, d)));
            Ok(Arc::new(ensemble::Ensemble(members.collect::<Result<_, _>>()?)))
        }
    }
}

fn single(model: &ModelSpec, d: &mut Declarations) -> Result<Arc<dyn Backbone>, SpecError> {
    let Network { kind, mean, deviation, .. } = model.network.clone().unwrap_or_default();
    let kind = kind.ok_or_else(|| SpecError::invalid("backbone", "is not one that this worker knows"))?;
    match (&kind, model.input()) {
        (Kind::Mlp(_), Input::Images) => {
            return Err(SpecError::invalid(
                "backbone.mlp",
                "takes vectors, and this data is images; use `backbone.conv4`",
            ));
        }
        (Kind::Mlp(_), _) | (_, Input::Images) => {}
        _ => return Err(SpecError::invalid("backbone", "takes images, and this data is vectors; use `backbone.mlp`")),
    }
    let input = BlockShape { side: model.image_size, channels: model.channels };
    let standard = Standardisation { mean, deviation };
    Ok(match kind {
        Kind::Conv4(options) => Arc::new(conv4::Conv4::new(options, model, d)?),
        Kind::Resnet12(options) => Arc::new(resnet12::ResNet12::new(options, input, d)?),
        Kind::Mlp(options) => Arc::new(mlp::Mlp::new(options, input.channels, d)),
        Kind::Resnet(options) => Arc::new(resnet::ResNet::new(&options, input, standard, d)),
        Kind::Dinov2(_) if d.dropout.is_some() => {
            return Err(SpecError::invalid("backbone.dropout", "does not apply to DINOv2"));
        }
        Kind::Dinov2(options) => Arc::new(dinov2::Dinov2::new(options, input, standard, d)?),
    })
}

fn average(maps: &Tensor) -> Tensor {
    maps.mean_dim([2, 3].as_slice(), false, None)
}

/// Of each colour, in the images that a published network was trained on.
struct Standardisation {
    mean: Vec<f64>,
    deviation: Vec<f64>,
}

impl Standardisation {
    fn apply(&self, images: &Tensor) -> Tensor {
        // A graph can record filling a tensor, but not copying one from the CPU.
        let fill = |&value: &f64| Tensor::full(1, value, (images.kind(), images.device()));
        let each = |values: &[f64]| Tensor::cat(&values.iter().map(fill).collect::<Vec<_>>(), 0);
        (images - each(&self.mean)) / each(&self.deviation)
    }
}

/// `block1`, `block2` and so on, for these `shapes`.
fn numbered(word: &str, shapes: impl Iterator<Item = BlockShape>) -> Vec<(String, BlockShape)> {
    (1..).map(|number| format!("{word}{number}")).zip(shapes).collect()
}

fn too_small(side: u32, network: &str, least: u32) -> SpecError {
    SpecError::invalid("data.image_size", format!("is {side}, but {network} needs at least {least}"))
}
