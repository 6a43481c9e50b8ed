//! Batch norm, ReLU and max pooling as one operation.

// Loops over the pixels of a window unroll, so the arrays become registers.
#![allow(clippy::needless_range_loop)]

mod derivatives;
mod fused;
mod gpu;
mod passes;
mod walk;

use tch::Tensor;

use crate::{
    buffer::{all_cpu_floats, plain, sides},
    cuda::launch::all_gpu_floats,
};
use passes::Shape;

/// Added to each variance, as in PyTorch.
pub const EPSILON: f64 = 1e-5;

/// Where the mean and variance come from.
#[derive(Clone, Copy)]
pub enum Statistics<'a> {
    /// From this many leading images of each episode. Gradients flow through them.
    OfFirst(usize),
    /// Constants.
    Given(&'a Moments),
}

/// What follows the normalisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None,
    Relu,
    /// ReLU, and then the maximum of each 2x2 window.
    ReluPool,
}

/// Each is `[episodes, channels]`, outside the autograd graph.
#[derive(Debug)]
pub struct Moments {
    pub mean: Tensor,
    pub variance: Tensor,
}

/// Normalises `maps`, scales and shifts it, and applies the `activation`.
///
/// `maps` is `[episodes, images, height, width, channels]`, and `scale` and `shift` are `[episodes, channels]`.
/// Pooling drops an odd last row or column, and a tie goes to the first of its pixels. The moments returned are those
/// that were measured, if any, with the unbiased variance that a running average takes.
pub fn batch_norm(
    maps: &Tensor,
    scale: &Tensor,
    shift: &Tensor,
    statistics: Statistics,
    activation: Activation,
) -> (Tensor, Option<Moments>) {
    let [episodes, images, height, width, channels] = sides(maps);
    let mut operands = vec![maps, scale, shift];
    let measured = match statistics {
        Statistics::OfFirst(count) => {
            assert!((1..=images).contains(&count), "statistics of {count} of {images} images");
            count
        }
        Statistics::Given(moments) => {
            operands.extend([&moments.mean, &moments.variance]);
            0
        }
    };
    for tensor in &operands[1..] {
        assert_eq!(tensor.size(), [episodes as i64, channels as i64], "for maps of {:?}", maps.size());
    }
    assert!(activation != Activation::ReluPool || height.min(width) >= 2, "cannot pool maps of {height}x{width}");
    let window = if activation == Activation::ReluPool { 2 } else { 1 };
    let floor = if activation == Activation::None { f32::NEG_INFINITY } else { 0.0 };
    let (shape, inputs) = (Shape { images, measured, height, width, channels, window, floor }, [maps, scale, shift]);
    if all_gpu_floats(&operands) {
        derivatives::recorded(inputs, |inputs| gpu::forward(shape, inputs, statistics))
    } else if all_cpu_floats(&operands) {
        derivatives::recorded(inputs, |inputs| fused::forward(shape, inputs, statistics))
    } else {
        composed(maps, scale, shift, statistics, activation)
    }
}

/// [`Activation::ReluPool`] alone.
pub fn relu_pool(maps: &Tensor) -> Tensor {
    let zeros = Tensor::zeros([maps.size()[0], maps.size()[4]], (maps.kind(), maps.device()));
    let unchanged = Moments { mean: zeros.shallow_clone(), variance: &zeros + (1.0 - EPSILON) };
    batch_norm(maps, &zeros.ones_like(), &zeros, Statistics::Given(&unchanged), Activation::ReluPool).0
}

/// What turns the variance of `count` values into the unbiased one.
pub(crate) fn bessel(count: usize) -> f64 {
    count as f64 / (count as f64 - 1.0).max(1.0)
}

fn composed(
    maps: &Tensor,
    scale: &Tensor,
    shift: &Tensor,
    statistics: Statistics,
    activation: Activation,
) -> (Tensor, Option<Moments>) {
    let [episodes, images, height, width, channels] = sides(maps);
    let spread = |per_channel: &Tensor| per_channel.reshape([episodes as i64, 1, 1, 1, channels as i64]);
    let (mean, variance, measured) = match statistics {
        Statistics::Given(given) => (given.mean.detach(), given.variance.detach(), None),
        Statistics::OfFirst(count) => {
            let first = maps.narrow(1, 0, count as i64);
            let mean = first.mean_dim([1, 2, 3].as_slice(), false, None);
            let variance = (first - spread(&mean)).square().mean_dim([1, 2, 3].as_slice(), false, None);
            let measured =
                Moments { mean: mean.detach(), variance: variance.detach() * bessel(count * height * width) };
            (mean, variance, Some(measured))
        }
    };
    let gain = scale * (variance + EPSILON).rsqrt();
    let mut active = (maps - spread(&mean)) * spread(&gain) + spread(shift);
    if activation != Activation::None {
        active = active.relu();
    }
    if activation == Activation::ReluPool {
        let pooled =
            plain(active.flatten(0, 1).permute([0, 3, 1, 2])).max_pool2d([2; 2], [2; 2], [0; 2], [1; 2], false);
        active = pooled.permute([0, 2, 3, 1]).unflatten(0, [episodes as i64, images as i64]);
    }
    (active, measured)
}
