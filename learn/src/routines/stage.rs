//! A fitted model, as the stages of `model.proto`.

use kshot_kernels::Rows;
use kshot_proto::v1::{self, Layout, Normalize, Plain, Role, TensorSlot, stage::Kind};
use tch::Tensor;

use super::Matrix;

/// The log-odds of a pair of classes at the edge of its margin.
const MARGIN_ODDS: f64 = 3.0;

pub struct Stage {
    pub kind: Kind,
    pub tensors: Vec<(String, Tensor)>,
}

#[derive(Default)]
pub struct Model(pub Vec<Stage>);

impl Model {
    /// It has at least one stage.
    pub fn apply(&self, rows: &Matrix) -> Matrix {
        self.0[1..].iter().fold(self.0[0].apply(rows), |rows, stage| stage.apply(&rows))
    }
}

impl Stage {
    pub fn new<const N: usize>(kind: Kind, tensors: [(&str, Tensor); N]) -> Self {
        Self { kind, tensors: tensors.map(|(name, tensor)| (name.to_owned(), tensor.to_kind(tch::Kind::Float))).into() }
    }

    /// `x weight + bias`.
    pub fn affine(weight: Tensor, bias: Tensor) -> Self {
        Self::new(Kind::Dense(Plain {}), [("weight", weight), ("bias", bias.view(-1))])
    }

    /// `(x - mean) weight`.
    pub fn centred(mean: &Tensor, weight: Tensor) -> Self {
        let bias = -mean.matmul(&weight);
        Self::affine(weight, bias)
    }

    /// `None` unless the `weights` fit the stage's layout.
    pub fn from_wire(stage: &v1::Stage, weights: &[f32]) -> Option<Self> {
        let layout = stage.layout.clone().unwrap_or_default();
        let tensor = |(slot, range): (&TensorSlot, _)| {
            let shape = Vec::from_iter(slot.shape.iter().map(|&side| i64::from(side)));
            Some((slot.name.clone(), Tensor::from_slice::<f32>(weights.get(range)?).view(shape.as_slice())))
        };
        Some(Self { kind: stage.kind.clone()?, tensors: layout.slots().map(tensor).collect::<Option<_>>()? })
    }

    /// Appends its flat weights to `values`.
    pub fn into_wire(self, values: &mut Vec<f32>) -> v1::Stage {
        let slot = |(name, tensor): (String, Tensor)| {
            values.extend(Matrix::of(&tensor.reshape([1, -1])).values);
            let shape = tensor.size().into_iter().map(|side| side as u32).collect();
            TensorSlot { name, shape, role: Role::Trained.into(), published: String::new() }
        };
        let layout = Some(Layout { tensors: self.tensors.into_iter().map(slot).collect() });
        v1::Stage { kind: Some(self.kind), layout, width: 0 }
    }

    fn apply(&self, rows: &Matrix) -> Matrix {
        let tensor = |index: usize| &self.tensors[index].1;
        match self.kind {
            Kind::Network(_) => panic!("a backbone is run by an embedding task"),
            Kind::Normalize(how) => Matrix::of(&normalize(&rows.tensor(), how.try_into().unwrap_or_default())),
            Kind::Standardize(_) => Matrix::of(&((rows.tensor() - tensor(0)) * tensor(1))),
            Kind::Dense(_) => {
                let bias = |at: usize| Matrix::of(&tensor(at + 1).unsqueeze(0)).values;
                let layer = |rows: &Matrix, at: usize| rows.times(&Matrix::of(tensor(at))).plus(&bias(at));
                let later = (2..self.tensors.len()).step_by(2);
                later.fold(layer(rows, 0), |rows, at| layer(&Matrix::of(&rows.tensor().relu()), at))
            }
            Kind::Pairwise(classes) => couple(rows, classes as usize),
            Kind::Gaussians(_) => {
                let (math, means) = (Rows::default(), Matrix::of(tensor(0)));
                let distances = |class: usize| {
                    let whitener = Matrix::of(&tensor(1).get(class as i64));
                    let centre = means.select(&[class]).times(&whitener);
                    let each =
                        Vec::from_iter(rows.times(&whitener).rows().map(|row| math.distance(row, &centre.values)));
                    Tensor::from_slice(&each)
                };
                Matrix::of(&(tensor(2) - Tensor::stack(&Vec::from_iter((0..means.count()).map(distances)), 1) / 2))
            }
        }
    }
}

fn normalize(rows: &Tensor, how: Normalize) -> Tensor {
    let norm = if how == Normalize::Length { 2 } else { 1 };
    let scaled = rows / rows.norm_scalaropt_dim(norm, 1, true).clamp_min(f64::from(f32::MIN_POSITIVE));
    if how == Normalize::Root { scaled.abs().sqrt() * scaled.sign() } else { scaled }
}

/// The class that wins most of its pairs has the best score. The scores are the logarithms of the probabilities of Price et
/// al. 1995, `1 / (1 + the odds of each other class)`, which also settle a tie. `margins` has a column for each `i < j`,
/// which is positive for `i`.
fn couple(margins: &Matrix, classes: usize) -> Matrix {
    let (mut scores, all_odds) = (Vec::new(), Matrix::of(&(margins.tensor() * MARGIN_ODDS).clamp(-80.0, 80.0).exp()));
    let pairs = Vec::from_iter((0..classes).flat_map(|i| (i + 1..classes).map(move |j| (i, j))));
    for row in all_odds.rows() {
        let (mut against, mut votes) = (vec![1.0_f32; classes], vec![0; classes]);
        for (&(i, j), &odds) in pairs.iter().zip(row) {
            against[i] += odds.recip();
            against[j] += odds;
            votes[if odds > 1.0 { i } else { j }] += 1;
        }
        let likelier = |&a: &usize, &b: &usize| against[b].total_cmp(&against[a]);
        let winner = (0..classes).max_by(|a, b| votes[*a].cmp(&votes[*b]).then(likelier(a, b)));
        if let Some((winner, likeliest)) = winner.zip((0..classes).max_by(likelier)) {
            against.swap(winner, likeliest);
        }
        scores.extend(against.into_iter().map(|sum| -libm::logf(sum)));
    }
    Matrix { values: scores, width: classes }
}
