//! Self-training (Yarowsky 1995) and co-training (Blum and Mitchell 1998): confident predictions become labels.

use kshot_proto::v1::{CoTraining, Head, SelfTraining};
use tch::Tensor;

use super::{
    Matrix, Model,
    head::{Examples, decide},
};

/// The labelled rows, to which unlabelled ones move.
struct Growing<'a> {
    rows: Matrix,
    labels: Vec<u32>,
    classes: usize,
    unlabelled: &'a Matrix,
    taken: Vec<bool>,
}

impl<'a> Growing<'a> {
    fn new(Examples { rows, labels, classes }: Examples, unlabelled: &'a Matrix) -> Self {
        Self {
            rows: rows.clone(),
            labels: labels.to_vec(),
            classes,
            unlabelled,
            taken: vec![false; unlabelled.count()],
        }
    }

    /// `rows` are its own, or some of their columns.
    fn fit(&self, rows: &Matrix, head: Head) -> Model {
        Examples { rows, labels: &self.labels, classes: self.classes }.fit(head)
    }

    /// Each row that is still unlabelled, with its class and that one's probability.
    fn guesses(&self, scores: &Matrix) -> Vec<(usize, u32, f32)> {
        let decisions = decide(scores);
        let open = decisions.rows().enumerate().filter(|(row, own)| !self.taken[*row] && own[0] > 0.0);
        open.map(|(row, own)| (row, own[0] as u32 - 1, own[1])).collect()
    }

    fn take(&mut self, row: usize, label: u32) {
        self.taken[row] = true;
        self.rows.values.extend(self.unlabelled.row(row));
        self.labels.push(label);
    }
}

pub fn alone(examples: Examples, unlabelled: &Matrix, options: SelfTraining, head: Head) -> Model {
    let (mut known, mut model) = (Growing::new(examples, unlabelled), examples.fit(head));
    for _ in 0..options.rounds() {
        let mut guesses = known.guesses(&model.apply(unlabelled));
        guesses.retain(|&(.., confidence)| f64::from(confidence) > options.threshold());
        if guesses.is_empty() {
            break;
        }
        guesses.into_iter().for_each(|(row, label, _)| known.take(row, label));
        model = known.fit(&known.rows, head);
    }
    model
}

/// Each view labels the rows that it is surest of, for both. The model is the mean of their two.
pub fn in_two_views(examples: Examples, unlabelled: &Matrix, options: CoTraining, head: Head) -> Model {
    let (mut known, width) = (Growing::new(examples, unlabelled), unlabelled.width as i64);
    let first = options.first_view.map_or(width / 2, i64::from);
    let views = |rows: &Matrix| {
        [(0, first), (first, width - first)].map(|(at, count)| Matrix::of(&rows.tensor().narrow(1, at, count)))
    };
    let (others, fit) = (views(unlabelled), |known: &Growing| views(&known.rows).map(|view| known.fit(&view, head)));
    for _ in 0..options.rounds() {
        for (model, view) in fit(&known).iter().zip(&others) {
            let mut guesses = known.guesses(&model.apply(view));
            guesses.sort_by(|a, b| b.2.total_cmp(&a.2));
            let mut room = examples.quotas(options.growth() as usize * examples.classes);
            for (row, label, _) in guesses {
                if let Some(left) = room[label as usize].checked_sub(1) {
                    room[label as usize] = left;
                    known.take(row, label);
                }
            }
        }
    }
    let [one, other] = fit(&known);
    let ([first, a], [second, b]) = (one.affine(), other.affine());
    let (weight, bias) = (Tensor::cat(&[first, second], 0) / 2, (a + b) / 2);
    one.with_affine(weight, bias)
}
