//! Convolution as three bilinear operations.
//!
//! `<conv(x, w), y>` is linear in each of the input `x`, the kernel `w` and the output `y`. Its three partial
//! derivatives are the input gradient, the weight gradient and the convolution itself, and the backward of each is the
//! other two. So derivatives of every order run on the same three kernels.

mod direct;
mod gpu;
mod matrix;
mod packed;
mod plan;
mod product;
mod winograd;

use tch::Tensor;

use crate::{
    autograd::record,
    buffer::{all_cpu_floats, filled, plain, sides, values},
    cuda::launch::{MOST_VALUES, all_gpu_floats},
};
pub use matrix::{Times, product};
pub(crate) use {
    plan::Geometry,
    product::{Offsets, Product},
};

/// Convolves each episode's images with that episode's kernel, padding by half the kernel's odd side.
///
/// `images` is `[episodes, images, height, width, inputs]` and `kernel` is `[episodes, side, side, inputs, outputs]`.
/// The result is `[episodes, images, ceil(height / stride), ceil(width / stride), outputs]`.
pub fn conv2d(images: &Tensor, kernel: &Tensor, stride: usize) -> Tensor {
    let (geometry, episodes) = (Geometry::of(images, kernel, stride), sides(images)[0]);
    let on_gpu = all_gpu_floats(&[images, kernel]) && Operand::Output.elements(geometry) <= MOST_VALUES;
    if on_gpu || all_cpu_floats(&[images, kernel]) {
        let points = winograd::best_points(geometry, images.requires_grad() || kernel.requires_grad());
        partial(Operand::Output, images, kernel, Convolution { episodes, geometry, points })
    } else {
        composed(images, kernel, geometry)
    }
}

#[derive(Clone, Copy)]
struct Convolution {
    episodes: usize,
    geometry: Geometry,
    /// Along a side of Winograd's tiles, if a CPU takes those.
    points: Option<usize>,
}

impl Geometry {
    pub(crate) fn of(images: &Tensor, kernel: &Tensor, stride: usize) -> Self {
        let ([episodes, count, height, width, inputs], [kernels, side, side_too, inputs_too, outputs]) =
            (sides(images), sides(kernel));
        assert!(
            (kernels, side_too, inputs_too) == (episodes, side, inputs) && side % 2 == 1 && stride > 0,
            "cannot convolve {:?} with {:?} at stride {stride}",
            images.size(),
            kernel.size()
        );
        Self { images: count, height, width, inputs, outputs, side, stride }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Input,
    Kernel,
    Output,
}

impl Operand {
    fn next(self) -> Self {
        match self {
            Self::Input => Self::Kernel,
            Self::Kernel => Self::Output,
            Self::Output => Self::Input,
        }
    }

    /// Its shape in one episode.
    fn shape(self, g: Geometry) -> [usize; 4] {
        match self {
            Self::Input => [g.images, g.height, g.width, g.inputs],
            Self::Kernel => [g.side, g.side, g.inputs, g.outputs],
            Self::Output => [g.images, g.height.div_ceil(g.stride), g.width.div_ceil(g.stride), g.outputs],
        }
    }

    fn elements(self, geometry: Geometry) -> usize {
        self.shape(geometry).iter().product()
    }
}

/// The derivative with respect to `operand`, given the next operand `a` and the one after that, `b`.
fn partial(operand: Operand, a: &Tensor, b: &Tensor, convolution: Convolution) -> Tensor {
    let Convolution { episodes, geometry, points } = convolution;
    let (of_a, of_b) = (operand.next(), operand.next().next());
    let (a, b) = (a.contiguous(), b.contiguous());
    let [s0, s1, s2, s3] = operand.shape(geometry);
    let shape = [episodes, s0, s1, s2, s3].map(|side| side as i64);
    let each = |operand: Operand| operand.elements(geometry);
    assert_eq!((a.numel(), b.numel()), (episodes * each(of_a), episodes * each(of_b)));
    let result = match all_gpu_floats(&[&a, &b]) {
        true => gpu::partial(operand, &a, &b, shape, geometry),
        false => filled(&shape, |result| {
            let operands = values(&a).chunks(each(of_a)).zip(values(&b).chunks(each(of_b)));
            for ((a, b), result) in operands.zip(result.chunks_mut(each(operand))) {
                match points {
                    Some(points) => winograd::partial(points, operand, geometry, a, b, result),
                    None => direct::partial(operand, geometry, a, b, result),
                }
            }
        }),
    };
    record([&a, &b], [&result], move |[a, b], [incoming], [wants_a, wants_b]| match incoming {
        Some(incoming) => [
            wants_a.then(|| partial(of_a, &b, &incoming, convolution)),
            wants_b.then(|| partial(of_b, &incoming, &a, convolution)),
        ],
        None => [None, None],
    });
    result
}

/// One grouped convolution, with a group for each episode.
fn composed(images: &Tensor, kernel: &Tensor, geometry: Geometry) -> Tensor {
    let episodes = images.size()[0];
    let (stride, padding) = (geometry.stride as i64, geometry.side as i64 / 2);
    let images = plain(images.permute([1, 0, 4, 2, 3]).flatten(1, 2));
    let kernel = plain(kernel.permute([0, 4, 3, 1, 2]).flatten(0, 1));
    let maps = images.conv2d(&kernel, None::<Tensor>, [stride; 2], [padding; 2], [1; 2], episodes);
    maps.unflatten(1, [episodes, -1]).permute([1, 0, 3, 4, 2])
}
