//! Methods that embed the images once, and compare the queries with the support set.

pub mod matching;
pub mod protonet;
pub mod r2d2;
pub mod relation;
pub mod siamese;
pub mod taeml;
pub mod tpn;

use tch::Tensor;

use super::encoder::{Encoder, class_means, closeness, unit};

/// `[episodes, n, m]`, between the rows of `[episodes, n, width]` and `[episodes, m, width]`.
fn squared_distances(a: &Tensor, b: &Tensor) -> Tensor {
    let lengths = |rows: &Tensor| rows.square().sum_dim_intlist(2, true, None);
    (lengths(a) + lengths(b).transpose(1, 2) - a.bmm(&b.transpose(1, 2)) * 2).clamp_min(0)
}

/// The `x` of `system x = right`. A singular system gives values that are not finite, which skips the update, where
/// `linalg_solve` would fail the job.
fn solve(system: &Tensor, right: &Tensor) -> Tensor {
    Tensor::linalg_solve_ex(system, right, true, false).0
}
