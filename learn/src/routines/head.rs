//! The linear classifier that most methods end in, and what is read off its scores.

use kshot_proto::v1::{Head, head::Kind};
use tch::Tensor;

use super::{Matrix, Model, Stage, logistic, svm};

/// Rows with their labels, which are below `classes`. A class may have no row.
#[derive(Clone, Copy)]
pub struct Examples<'a> {
    pub rows: &'a Matrix,
    pub labels: &'a [u32],
    pub classes: usize,
}

impl Examples<'_> {
    /// The model's first stage is affine.
    pub fn fit(self, head: Head) -> Model {
        match head.kind.expect("the spec is resolved") {
            Kind::Logistic(cost) => Model(vec![logistic::fit(self, cost.c())]),
            Kind::Svm(cost) => svm::fit(self, &vec![cost.c() as f32; self.labels.len()]),
        }
    }

    /// A row for each of its own, with a 1 in the column of the class.
    pub fn members(self) -> Matrix {
        let row = |&label: &u32| (0..self.classes as u32).map(move |class| f32::from(class == label));
        Matrix { values: self.labels.iter().flat_map(row).collect(), width: self.classes }
    }

    /// How many of `total` rows each class gets, if they are shared as these are.
    pub fn quotas(self, total: usize) -> Vec<usize> {
        let mut counts = vec![0; self.classes];
        self.labels.iter().for_each(|&label| counts[label as usize] += 1);
        counts.into_iter().map(|count: usize| (count * total).div_ceil(self.labels.len())).collect()
    }
}

impl Model {
    /// The weight and the bias of the affine stage that it starts with.
    pub fn affine(&self) -> [&Tensor; 2] {
        [0, 1].map(|index| &self.0[0].tensors[index].1)
    }

    pub fn with_affine(mut self, weight: Tensor, bias: Tensor) -> Self {
        self.0[0] = Stage::affine(weight, bias);
        self
    }
}

/// Feature augmentation (Daumé 2007). A source row becomes `(x, x, 0)` and a target row `(x, 0, x)`, so the classifier
/// has weights that the domains share and weights for each. Gives that of the target.
pub fn augmented(source: &Matrix, target: &Matrix, (labels, classes): (&[u32], usize), head: Head) -> Model {
    let (width, source, target) = (source.width as i64, source.tensor(), target.tensor());
    let source = Tensor::cat(&[&source, &source, &source.zeros_like()], 1);
    let target = Tensor::cat(&[&target, &target.zeros_like(), &target], 1);
    let model = Examples { rows: &Matrix::of(&Tensor::cat(&[source, target], 0)), labels, classes }.fit(head);
    let [weight, bias] = model.affine().map(Tensor::shallow_clone);
    model.with_affine(weight.narrow(0, 0, width) + weight.narrow(0, 2 * width, width), bias)
}

/// The "decisions" of `routine.proto`, from a score for each class.
pub fn decide(scores: &Matrix) -> Matrix {
    let below = scores.tensor() - scores.tensor().amax(1, true);
    let (weights, below) = (Matrix::of(&below.clamp_min(-80.0).exp()), Matrix::of(&below));
    Matrix::of_rows(weights.rows().zip(below.rows()).map(|(weights, below)| {
        let mut tally = Tally::default();
        weights.iter().zip(0..).for_each(|(&weight, class)| tally.add(class, weight));
        let [class, confidence, margin, _] = tally.decision();
        let information: f32 = weights.iter().zip(below).map(|(weight, below)| weight * below).sum();
        [class, confidence, margin, libm::logf(tally.total) - information / tally.total]
    }))
}

/// A row's decision, from weights of its classes that come one at a time and need not add up to 1.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    class: u32,
    best: f32,
    second: f32,
    pub total: f32,
}

impl Tally {
    pub fn add(&mut self, class: u32, weight: f32) {
        self.class = if weight > self.best { class + 1 } else { self.class };
        (self.second, self.best) = (self.second.max(weight.min(self.best)), self.best.max(weight));
        self.total += weight;
    }

    /// With no entropy.
    pub fn decision(self) -> [f32; 4] {
        let total = self.total.max(f32::MIN_POSITIVE);
        [self.class as f32, self.best / total, (self.best - self.second) / total, 0.0]
    }
}
