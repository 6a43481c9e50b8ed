//! A Gaussian for each class, fitted by EM to labelled and unlabelled rows together (Miller and Uyar 1997).

use kshot_proto::v1::{Mixture, Plain, stage::Kind};
use tch::Tensor;

use super::{Matrix, Model, Stage, head::Examples};

/// A row that has less of a share in a class is left out of its covariance.
const LEAST_SHARE: f32 = 1e-9;
/// This share of a column's variance keeps a covariance invertible in float32, however small the ridge.
const LEAST_RIDGE: f64 = 1e-4;

pub fn fit(examples: Examples, unlabelled: &Matrix, options: Mixture) -> Model {
    let (members, all) = (examples.members(), examples.rows.above(unlabelled));
    let ridge = (all.double().var_dim(0, false, false) * LEAST_RIDGE).clamp_min(options.ridge().max(1e-8)).diag(0);
    (0..options.steps()).fold(maximise(examples.rows, &members, &ridge), |model, _| {
        let expected = Matrix::of(&model.apply(unlabelled).tensor().softmax(1, None));
        maximise(&all, &members.above(&expected), &ridge)
    })
}

/// `shares` has a column for each class.
fn maximise(rows: &Matrix, shares: &Matrix, ridge: &Tensor) -> Model {
    let identity = Tensor::eye(rows.width as i64, (ridge.kind(), ridge.device()));
    let mut shares = shares.clone();
    shares.values.iter_mut().filter(|share| **share < LEAST_SHARE).for_each(|share| *share = 0.0);
    let sizes = shares.double().sum_dim_intlist(0, false, None).clamp_min(1e-30);
    let means = Matrix::of(&(shares.transposed_times(rows).double() / sizes.unsqueeze(1)));
    let whitener = |(class, mean): (usize, &[f32])| {
        let mut weighted = Matrix { values: Vec::new(), width: rows.width };
        for (row, root) in rows.rows().zip(shares.rows().map(|own| own[class].sqrt())).filter(|(_, root)| *root > 0.0) {
            weighted.values.extend(row.iter().zip(mean).map(|(value, mean)| (value - mean) * root));
        }
        let covariance = weighted.transposed_times(&weighted).double() / sizes.get(class as i64) + ridge;
        covariance.linalg_cholesky(true).linalg_solve_triangular(&identity, true, true, false)
    };
    let whiteners = Tensor::stack(&Vec::from_iter(means.rows().enumerate().map(whitener)), 0);
    let offsets = sizes.log() + whiteners.diagonal(0, 1, 2).log().sum_dim_intlist(1, false, None);
    let tensors = [("means", means.tensor()), ("whiteners", whiteners), ("offsets", offsets)];
    Model(vec![Stage::new(Kind::Gaussians(Plain {}), tensors)])
}
