//! The plain matrix product, on the convolutions' tiles. It is several times as fast as libtorch's for a narrow result.

use tch::Tensor;

use super::{
    conv2d,
    product::{Offsets, Product},
};
use crate::{
    buffer::all_cpu_floats,
    cpu::{current_level, for_each_part},
};

/// Terms of each sum that are added at a time, so that their rows of `b` stay in the cache.
const DEPTH: usize = 256;
/// Rows of the result in one product, which keeps its offsets small.
const HEIGHT: usize = 1920;

/// `a b`, or `a' b` if `a` is `transposed`. Each is its values, row after row, and its width.
pub fn product((a, a_width): (&[f32], usize), transposed: bool, (b, width): (&[f32], usize)) -> Vec<f32> {
    let (a_rows, depth, level) = (a.len() / a_width, b.len() / width, current_level());
    let (height, inner, [down, along]) =
        if transposed { (a_width, a_rows, [1, a_width]) } else { (a_rows, a_width, [a_width, 1]) };
    assert_eq!(inner, depth, "the matrices do not fit each other");
    let rows = Vec::from_iter((0..HEIGHT.min(height)).map(|row| Offsets::new(row * down, row * width)));
    let steps = Vec::from_iter((0..DEPTH.min(depth)).map(|step| Offsets::new(step * along, step * width)));

    let mut result = vec![0.0; height * width];
    for (c, top) in result.chunks_mut(HEIGHT * width).zip((0..).step_by(HEIGHT)) {
        for first in (0..depth).step_by(DEPTH) {
            let (rows, steps) = (&rows[..c.len() / width], &steps[..DEPTH.min(depth - first)]);
            let matrices = (&a[top * down + first * along..], &b[first * width..], &mut *c);
            // SAFETY: the offsets are those of rows and terms that the matrices have, and `c` is borrowed until all have run.
            let pieces =
                unsafe { Vec::from_iter(Product::new(matrices, rows, steps, width, true).pieces(rows, steps)) };
            for_each_part(pieces.into_iter(), |piece| piece.run(level));
        }
    }
    result
}

pub trait Times {
    /// `matmul` of `[.., inputs]` by one `[inputs, outputs]`. On a CPU it takes the convolution's tiles, in every derivative.
    fn times(&self, matrix: &Tensor) -> Tensor;
}

impl Times for Tensor {
    fn times(&self, matrix: &Tensor) -> Tensor {
        let (mut shape, sides) = (self.size(), matrix.size());
        let (&[inputs, outputs], true) = (sides.as_slice(), all_cpu_floats(&[self, matrix])) else {
            return self.matmul(matrix);
        };
        shape[self.dim() - 1] = outputs;
        conv2d(&self.reshape([1, -1, 1, 1, inputs]), &matrix.reshape([1, 1, 1, inputs, outputs]), 1)
            .view(shape.as_slice())
    }
}
