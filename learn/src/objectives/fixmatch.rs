//! FixMatch (Sohn et al. 2020): where the network is sure of an unlabelled image, it learns to give the same answer to a
//! badly distorted copy. `train.augment` is the weak augmentation.

use kshot_proto::v1;
use tch::Tensor;

use super::{Objective, Supervised, mean};
use crate::{Episodes, methods::Prediction, parameters::Parameters};

/// The most that a strong distortion changes each entry of the affine map, whose sides run from -1 to 1.
const WARP: f64 = 0.35;
const CONTRAST: f64 = 0.5;
/// Of the side.
const CUTOUT: f64 = 0.4;
/// A vector has this share of its values blanked, and noise of this share of its own size added.
const BLANKED: f64 = 0.3;
const NOISE: f64 = 0.7;

pub struct FixMatch {
    pub options: v1::FixMatch,
    pub network: Supervised,
}

impl Objective for FixMatch {
    fn train(&self, p: &Parameters, batch: &Episodes) -> Prediction {
        let weak = batch.unlabelled();
        let strong = if weak.size()[2] == 1 { distort_vectors(batch, weak) } else { distort_images(batch, weak) };
        let ([labelled, weak, strong], measured) = self.network.features(p, [&batch.query.images, weak, &strong]);
        let (confidence, guess) = self.network.head.forward(p, &weak).detach().softmax(2, None).max_dim(2, true);
        let surprise = -self.network.head.forward(p, &strong).log_softmax(2, None).gather(2, &guess, false);
        let consistency = mean(&(surprise * confidence.gt(self.options.threshold())));
        self.network.prediction(p, batch, (&labelled, measured), consistency * self.options.weight())
    }
}

fn distort_vectors(batch: &Episodes, rows: &Tensor) -> Tensor {
    let size = rows.square().mean_dim(4, true, None).sqrt();
    batch.dropout("blanks", rows, BLANKED) + batch.noise_like("noise", rows) * size * NOISE
}

/// Turns, shears, scales and shifts each image, changes its contrast, and greys a square of it.
fn distort_images(batch: &Episodes, images: &Tensor) -> Tensor {
    let (shape, options) = (images.size(), (images.kind(), images.device()));
    let draw = |name, count: i64| batch.uniform(name, &[shape[1], count]).flatten(0, 1) * 2_i64 - 1_i64;
    let planes = images.flatten(0, 1).permute([0, 3, 1, 2]);
    let maps = Tensor::eye_m(2, 3, options) + draw("warp", 6).view([-1, 2, 3]) * WARP;
    // Bilinear, and continued past the edge.
    let warped = planes.grid_sampler(&Tensor::affine_grid_generator(&maps, planes.size(), false), 0, 1, false);
    let grey = warped.mean_dim([1, 2, 3].as_slice(), true, None);
    let toned = ((warped - &grey) * (draw("contrast", 1).view([-1, 1, 1, 1]) * CONTRAST + 1.0) + &grey).clamp(0.0, 1.0);

    let near = (Tensor::linspace(-1.0, 1.0, shape[2], options) - draw("cutout", 2).unsqueeze(2)).abs().lt(CUTOUT);
    let square = near.select(1, 0).unsqueeze(2).logical_and(&near.select(1, 1).unsqueeze(1)).unsqueeze(1);
    grey.where_self(&square, &toned).permute([0, 2, 3, 1]).reshape(shape)
}
