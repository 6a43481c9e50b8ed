//! Several networks side by side. An image's features are those of each in turn.

use std::sync::Arc;

use tch::Tensor;

use super::Backbone;
use crate::{
    layers::{BlockShape, Norm},
    parameters::{Measured, Parameters},
};

pub struct Ensemble(pub Vec<Arc<dyn Backbone>>);

impl Backbone for Ensemble {
    fn layers(&self) -> Vec<(String, BlockShape)> {
        vec![("features".to_owned(), BlockShape { side: 1, channels: self.0.iter().map(|own| own.width()).sum() })]
    }

    fn layer(&self, _: usize, p: &Parameters, images: &Tensor, norm: Norm, measured: &mut Measured) -> Tensor {
        let (features, statistics): (Vec<_>, Vec<_>) = self.0.iter().map(|own| own.embed(p, images, norm)).unzip();
        measured.extend(statistics.into_iter().flatten());
        Tensor::cat(&features, 2).unflatten(2, [1, 1, -1])
    }
}
