//! The moments of a shard, and what is made of a covariance.

use tch::Tensor;

use super::{Matrix, Stage};

/// The mean, and the sums of products about it: a square of them if `full`, and otherwise its diagonal.
pub fn about_the_mean(rows: &mut Matrix, full: bool) -> [Matrix; 2] {
    let mean = Matrix { values: rows.centre(), width: rows.width };
    let diagonal = || Matrix::of(&rows.tensor().square().sum_dim_intlist(0, true, None));
    [mean, if full { rows.transposed_times(rows) } else { diagonal() }]
}

/// The eigenvalues of a symmetric matrix that has no negative ones, from the least, and its eigenvectors as columns.
pub fn spectrum(matrix: &Tensor) -> (Tensor, Tensor) {
    // In float32, MKL can give NaNs for a matrix of low rank, such as the covariance of a few drawings.
    let (shifted, shift) = (matrix.copy(), matrix.diagonal(0, 0, 1).mean(None));
    let _ = shifted.diagonal(0, 0, 1).g_add_(&shift);
    let (values, vectors) = shifted.linalg_eigh("L");
    ((values - shift).clamp_min(0.0), vectors)
}

/// Projects on the `count` axes of most variance. As in scikit-learn, each has its largest element positive.
pub fn principal(mean: &Matrix, covariance: &Matrix, count: i64) -> Stage {
    let axes = spectrum(&covariance.double()).1.flip(1).narrow(1, 0, count);
    let signs = axes.gather(0, &axes.abs().argmax(0, true), false).sign();
    Stage::centred(&mean.double(), axes * signs)
}
