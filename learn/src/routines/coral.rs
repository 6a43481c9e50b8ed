//! CORAL (Sun, Feng and Saenko 2016): source rows take on the target's mean and covariance.
//!
//! ```text
//! (x - source mean) (source covariance + ridge)^-1/2 (target covariance + ridge)^1/2 + target mean
//! ```

use super::{Matrix, Stage, moments::spectrum};

/// A variance below this share of the largest is float32's rounding.
const FLOOR: f64 = 1e-6;

/// `(covariance + ridge)^exponent`. With no ridge, it is 0 in the directions that have no variance.
fn power(covariance: &Matrix, ridge: f64, exponent: f64) -> Matrix {
    let (values, vectors) = spectrum(&covariance.tensor());
    let least = if ridge > 0.0 { values.zeros_like() } else { values.max() * FLOOR };
    let values = values + ridge;
    let roots = values.pow_tensor_scalar(exponent / 2.0).where_scalarother(&values.gt_tensor(&least), 0.0);
    let half = Matrix::of(&(vectors * roots).tr());
    half.transposed_times(&half)
}

pub fn whitener(mean: &Matrix, covariance: &Matrix, ridge: f64) -> Stage {
    Stage::centred(&mean.double(), power(covariance, ridge, -0.5).double())
}

pub fn colourer(mean: &Matrix, covariance: &Matrix, ridge: f64) -> Stage {
    Stage::affine(power(covariance, ridge, 0.5).tensor(), mean.tensor())
}

/// The square that, from the left, does to a few `rows` what their [`whitener`] does. Since `X f(X'X) = f(XX') X`, it is
/// the smaller of the two, and it can be applied after any [`colourer`].
pub fn mixer(rows: &mut Matrix, ridge: f64) -> Matrix {
    rows.centre();
    let mut square = rows.gram();
    square.values.iter_mut().for_each(|value| *value /= (rows.count() as f32 - 1.0).max(1.0));
    power(&square, ridge, -0.5)
}

/// CORAL, from the [`mixer`] of some rows, what a [`colourer`] made of them, and the target's `mean`.
pub fn mixed(mixer: &Matrix, coloured: &mut Matrix, mean: &Matrix) -> Matrix {
    coloured.centre();
    mixer.times(coloured).plus(&mean.values)
}
