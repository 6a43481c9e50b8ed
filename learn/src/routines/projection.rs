//! Zero-shot learning by a linear map from features to attributes, where each class is scored by its cosine.
//!
//! With features `X`, their classes `Y` and those classes' attributes `S`:
//!
//! ```text
//! ridge regression                          (X'X + a)^-1 X'Y S
//! ESZSL (Romera-Paredes and Torr 2015)      (X'X + a)^-1 X'Y S (S'S + b)^-1
//! ```

use kshot_kernels::note_progress;
use kshot_proto::v1::{Normalize, Penalties, stage::Kind};
use tch::Tensor;

use super::{Matrix, Model, Stage, head::Examples, moments::spectrum};

/// `attributes` has a row of length 1 for each class of the `examples`, and then for each unseen one.
pub fn fit(examples: Examples, attributes: &Matrix, penalties: &[Penalties]) -> impl Iterator<Item = Model> {
    let (rows, attributes) = (examples.rows.double(), attributes.double());
    let (mean, seen) = (rows.mean_dim(0, true, None), attributes.narrow(0, 0, examples.classes as i64));
    let rows = rows - &mean;
    let wanted = examples.members().double().matmul(&seen);
    let (features, of_attributes) = (Ridge::new(&rows, &wanted), Ridge::of_columns(&seen.tr().matmul(&seen), &seen));
    penalties.iter().map(move |penalties| {
        note_progress();
        let weight = features.solve(penalties.features);
        let weight = penalties.attributes.map(|penalty| weight.matmul(&of_attributes.solve(penalty))).unwrap_or(weight);
        let unit = Stage::new(Kind::Normalize(Normalize::Length.into()), []);
        let cosines = Stage::affine(attributes.tr() * kshot_proto::COSINE_SCALE, attributes.select(1, 0).zeros_like());
        Model(vec![Stage::centred(&mean, weight), unit, cosines])
    })
}

/// `left (values + penalty)^-1 right`, which one decomposition gives for every penalty.
struct Ridge {
    left: Tensor,
    values: Tensor,
    right: Tensor,
    /// The mean square of the rows' values. A penalty is a multiple of it, and so holds for any number of rows.
    unit: f64,
}

impl Ridge {
    /// `(X'X + penalty)^-1 X'Y`, which is also `X' (XX' + penalty)^-1 Y`. It takes the smaller square.
    fn new(rows: &Tensor, wanted: &Tensor) -> Self {
        let [count, width] = [0, 1].map(|axis| rows.size()[axis]);
        if width <= count {
            let own = Self::of_columns(&rows.tr().matmul(rows), rows);
            return Self { right: own.right.matmul(&rows.tr().matmul(wanted)), ..own };
        }
        let own = Self::of_columns(&rows.matmul(&rows.tr()), rows);
        Self { left: rows.tr().matmul(&own.left), right: own.right.matmul(wanted), ..own }
    }

    /// `(square + penalty)^-1`, for a square that was made of `rows`.
    fn of_columns(square: &Tensor, rows: &Tensor) -> Self {
        let (values, vectors) = spectrum(square);
        let unit = rows.square().mean(None).double_value(&[]).max(1e-30);
        Self { right: vectors.tr(), left: vectors, values: values.unsqueeze(1), unit }
    }

    fn solve(&self, penalty: f64) -> Tensor {
        self.left.matmul(&(&self.right / (&self.values + penalty * self.unit)))
    }
}

/// The "rivals" of `routine.proto`, from `[rows, classes]`.
pub fn rivals(scores: &Matrix, seen: i64) -> Matrix {
    let scores = scores.tensor();
    let best = |first, count| {
        let (score, class) = scores.narrow(1, first, count).max_dim(1, true);
        [(class + first).to_kind(score.kind()), score]
    };
    Matrix::of(&Tensor::cat([best(0, seen), best(seen, scores.size()[1] - seen)].as_flattened(), 1))
}
