//! Looking inside a backbone. It runs as in evaluation, with its running statistics.

use kshot_data::Rng;
use kshot_proto::v1::{LayerSparsity, Look, Sight};
use tch::{Kind, Tensor};

use crate::{
    Learner,
    layers::{Dropout, Norm},
    learner::floats,
    parameters::{Measured, Parameters},
};

const STEPS: usize = 64;
/// Adam's first step for a pixel, whose range is 1. It falls linearly to 0.
const RATE: f64 = 0.15;
/// At first a step of an inversion favours brightness over colour, and each coarser scale over the last, by this factor.
/// Without that, deep layers are content with fine coloured noise.
const NATURAL: f64 = 4.0;
/// A picture below this side has no coarser scale.
const COARSEST: i64 = 48;
/// Every fourth step of activation maximisation moves the picture this far towards a blurred copy, and towards grey.
const BLUR: f64 = 0.5;
const DECAY: f64 = 0.05;
/// The weight of the squared differences of neighbouring pixels, beside the relative error of an inversion.
const SMOOTHNESS: f64 = 0.05;
/// The largest change to a pixel when a back-projection is added to its image.
const NUDGE: f64 = 0.1;

/// A backbone up to one of its layers. Images and maps have an episode axis of 1.
struct Probe<'a> {
    learner: &'a Learner,
    p: Parameters,
    layer: usize,
}

impl Learner {
    /// The values that `work.proto` gives for `look`. Its samples are the `images`, which are
    /// `[samples, side, side, channels]`.
    pub fn look(&self, weights: &Tensor, look: &Look, images: &Tensor) -> Vec<f32> {
        let (probe, images) =
            (Probe { learner: self, p: self.pruned(weights, 1), layer: look.layer as usize }, images.unsqueeze(0));
        let channels = Tensor::from_slice(&Vec::from_iter(look.channels.iter().map(|&channel| i64::from(channel))));
        let (pictures, before, after) = match look.sight() {
            Sight::Maps => return floats(&probe.maps(&images)),
            Sight::Peaks => return floats(&probe.maps(&images).amax([2, 3].as_slice(), false)),
            Sight::Maximise => probe.maximise(&images, &channels),
            Sight::Invert => probe.invert(&images),
            Sight::BackProject => probe.back_project(&images, &channels),
            Sight::Sparsity | Sight::Unspecified => return Vec::new(),
        };
        floats(&Tensor::cat(&[pictures.flatten(2, 4), Tensor::stack(&[before, after], 2)], 2))
    }

    /// What learned dropout has pruned of each layer.
    pub fn sparsity(&self, weights: &Tensor) -> Vec<LayerSparsity> {
        let p = Parameters::view(&self.declarations, weights, 1);
        let of_layer = |dropout: &Dropout| {
            let (kept, name) = (dropout.kept(&p), &self.declarations.slot(dropout.weight).name);
            LayerSparsity {
                name: name
                    .trim_start_matches("backbone.")
                    .trim_end_matches(".kernel")
                    .trim_end_matches(".weight")
                    .to_owned(),
                size: kept.numel() as u32,
                pruned: kept.numel() as f64 - kept.sum(Kind::Double).double_value(&[]),
            }
        };
        self.declarations.dropouts.iter().map(of_layer).collect()
    }
}

/// Pictures, and a figure `[1, pictures]` as it was at first and at last.
type Pictures = (Tensor, Tensor, Tensor);

impl Probe<'_> {
    fn through(&self, index: usize, p: &Parameters, maps: &Tensor) -> Tensor {
        self.learner.backbone.layer(index, p, maps, Norm::Running, &mut Measured::new())
    }

    /// What each layer up to its own takes.
    fn inputs(&self, images: &Tensor) -> Vec<Tensor> {
        (0..self.layer).fold(vec![images.shallow_clone()], |mut inputs, index| {
            inputs.push(self.through(index, &self.p, &inputs[index]));
            inputs
        })
    }

    fn maps(&self, images: &Tensor) -> Tensor {
        self.through(self.layer, &self.p, &self.inputs(images)[self.layer])
    }

    /// Regularised activation maximisation (Yosinski et al. 2015), from noise about the mean of the `images`.
    fn maximise(&self, images: &Tensor, channels: &Tensor) -> Pictures {
        let grey = images.mean(None);
        let start = &grey + noise(&images.narrow(1, 0, 1).expand([-1, channels.size()[0], -1, -1, -1], false));
        // Before its ReLU, since a unit that is off has no gradient after it.
        let uncut = self.learner.backbone.uncut(self.layer, &self.p);
        let activation = |p: &Parameters, pictures: &Tensor| {
            of_channels(&self.through(self.layer, p, &self.inputs(pictures)[self.layer]), channels)
                .mean_dim(2, false, None)
        };
        let smooth =
            |pictures: Tensor| pictures.lerp(&blurred(&pictures), BLUR).lerp(&grey.expand_as(&pictures), DECAY);
        let pictures = descend(&start, RATE, 0.0, |pictures| -activation(&uncut, pictures), smooth);
        let [before, after] = [&start, &pictures].map(|own| activation(&self.p, &own.clamp(0.0, 1.0)));
        (pictures, before, after)
    }

    /// Feature inversion (Mahendran and Vedaldi 2015).
    fn invert(&self, images: &Tensor) -> Pictures {
        let (wanted, start) = (self.maps(images), images.mean(None) + noise(images));
        let size = |each: Tensor| each.square().flatten(2, 4).mean_dim(2, false, None);
        let error = |pictures: &Tensor| size(self.maps(pictures) - &wanted) / (size(wanted.shallow_clone()) + 1e-12);
        let loss = |pictures: &Tensor| error(pictures) + size(pictures - blurred(pictures)) * SMOOTHNESS;
        // A large picture has so many pixels to a feature that the full rate would saturate them.
        let rate = RATE * (COARSEST as f64 / start.size()[2] as f64).min(1.0);
        let pictures = descend(&start, rate, NATURAL, loss, |pictures| pictures);
        let [before, after] = [&start, &pictures].map(|own| error(&own.clamp(0.0, 1.0)).sqrt());
        (pictures, before, after)
    }

    /// A deconvolutional network (Zeiler and Fergus 2014): a peak goes back through each pooling's own choices, a ReLU and
    /// the transposed kernel. A residual unit also keeps its ReLUs' own choices, as in guided backpropagation.
    fn back_project(&self, images: &Tensor, channels: &Tensor) -> Pictures {
        let maps = self.maps(images).set_requires_grad(true);
        let (peaks, places) = of_channels(&maps, channels).max_dim(2, true);
        let back = |signal: Tensor, (index, input): (usize, Tensor)| {
            let input = input.detach().set_requires_grad(true);
            let output = self.through(index, &self.learner.backbone.projecting(index, &self.p), &input);
            gradient(&(output * signal.relu()), &input)
        };
        let projected = self.inputs(images).into_iter().enumerate().rev().fold(gradient(&peaks, &maps), back);
        let pictures = &projected / (projected.abs().amax([2, 3, 4].as_slice(), true) + 1e-30);
        let after = of_channels(&self.maps(&(images + &pictures * NUDGE)), channels).gather(2, &places, false);
        (pictures, peaks.detach().squeeze_dim(2), after.squeeze_dim(2))
    }
}

/// `[1, images, pixels]`: each image's map of its own one of the `channels`.
fn of_channels(maps: &Tensor, channels: &Tensor) -> Tensor {
    (maps * channels.one_hot(maps.size()[4]).view([1, -1, 1, 1, maps.size()[4]]))
        .sum_dim_intlist(4, false, None)
        .flatten(2, 3)
}

fn gradient(outputs: &Tensor, input: &Tensor) -> Tensor {
    Tensor::run_backward(&[outputs.sum(None)], &[input], false, false).remove(0)
}

/// The same faint noise for each image, so that a picture does not depend on the others of its task.
fn noise(like: &Tensor) -> Tensor {
    let (mut rng, shape) = (Rng::new(0, "picture", 0), like.size());
    let draws = Vec::from_iter((0..shape[2..].iter().product()).map(|_: i64| rng.within(0.05)));
    Tensor::from_slice(&draws).view(&shape[2..]).expand_as(like)
}

/// What `change` makes of them as `[pictures, channels, side, side]`.
fn as_planes(pictures: &Tensor, change: impl Fn(Tensor) -> Tensor) -> Tensor {
    change(pictures.squeeze_dim(0).permute([0, 3, 1, 2])).permute([0, 2, 3, 1]).unsqueeze(0)
}

/// The mean of each 3x3 window.
fn blurred(pictures: &Tensor) -> Tensor {
    as_planes(pictures, |planes| planes.avg_pool2d([3; 2], [1; 2], [1; 2], false, false, None))
}

/// Adds `gain` times a copy of half the side, which has been broadened in turn.
fn broadened(pictures: &Tensor, gain: f64) -> Tensor {
    let side = pictures.size()[2];
    if side < COARSEST {
        return pictures.shallow_clone();
    }
    let half = broadened(&blurred(&as_planes(pictures, |planes| planes.avg_pool2d_default(2))), gain);
    pictures + as_planes(&half, |planes| planes.upsample_bilinear2d([side; 2], false, None, None)) * gain
}

/// Adam on the pixels, with one second moment for each picture. Every fourth step ends with `smooth`.
fn descend(
    start: &Tensor,
    rate: f64,
    natural: f64,
    loss: impl Fn(&Tensor) -> Tensor,
    smooth: impl Fn(Tensor) -> Tensor,
) -> Tensor {
    let (mut pictures, mut first, mut second) = (start.clamp(0.0, 1.0), start.zeros_like(), Tensor::from(0.0_f32));
    for step in 0..STEPS {
        let leaves = pictures.detach().set_requires_grad(true);
        let (slope, left) = (gradient(&loss(&leaves), &leaves), 1.0 - step as f64 / STEPS as f64);
        let slope = broadened(&(slope.mean_dim(4, true, None) * (natural * left) + slope), natural * left);
        second = second * 0.8 + slope.square().mean_dim([2, 3, 4].as_slice(), true, None) * 0.2;
        first = first * 0.8 + slope * 0.2;
        let moved = (leaves.detach() - &first / (second.sqrt() + 1e-20) * (rate * left)).clamp(0.0, 1.0);
        pictures = if step % 4 == 0 { smooth(moved) } else { moved };
    }
    pictures
}
