//! A linear support vector machine for each pair of classes, by coordinate descent on the dual (Hsieh et al. 2008).
//!
//! That method penalises the bias like any weight. Here the penalty is on its distance from where the last pass left it,
//! which is the method of multipliers, so the optimum is that of the usual machine, whose bias is free.

use kshot_data::Rng;
use kshot_kernels::{Rows, note_progress};
use kshot_proto::v1::stage::Kind;
use tch::Tensor;

use super::{Matrix, Model, Stage, head::Examples};

const MOST_PASSES: usize = 1000;
/// In units of the margin.
const TOLERANCE: f32 = 5e-3;

/// Each row has a cost of its own.
pub fn fit(examples: Examples, costs: &[f32]) -> Model {
    let mut members = vec![Vec::new(); examples.classes];
    examples.labels.iter().enumerate().for_each(|(row, &label)| members[label as usize].push(row));
    let (math, mut rows) = (Rows::default(), examples.rows.clone());
    let (mean, gram) = (rows.centre(), (rows.count() < rows.width).then(|| rows.gram()));
    let (mut weights, mut biases) = (Matrix { values: Vec::new(), width: rows.width }, Vec::new());
    for (class, own) in members.iter().enumerate() {
        for other in &members[class + 1..] {
            let both = [own.as_slice(), other].concat();
            let space = gram.as_ref().map_or_else(|| rows.select(&both), |gram| among(gram, &both));
            let costs = Vec::from_iter(both.iter().map(|&row| costs[row]));
            let (multipliers, bias) = separate((&space, gram.is_some()), own.len(), &costs);
            let mut weight = vec![0.0; rows.width];
            for ((multiplier, &row), place) in multipliers.into_iter().zip(&both).zip(0..).filter(|own| own.0.0 > 0.0) {
                math.add_scaled(&mut weight, if place < own.len() { multiplier } else { -multiplier }, rows.row(row));
            }
            biases.push(bias - math.dot(&weight, &mean));
            weights.values.extend(weight);
        }
    }
    let margins = Stage::affine(weights.tensor().tr(), Tensor::from_slice(&biases));
    Model(vec![margins, Stage::new(Kind::Pairwise(examples.classes as u32), [])])
}

fn among(gram: &Matrix, rows: &[usize]) -> Matrix {
    let values = rows.iter().flat_map(|&row| rows.iter().map(move |&other| gram.row(row)[other])).collect();
    Matrix { values, width: rows.len() }
}

/// The multipliers and the bias, where the first `positive` of the `rows` are on one side and the rest on the other. Long
/// rows come as their products with each other, and `weight` is then each one's product with the weight.
fn separate((rows, as_products): (&Matrix, bool), positive: usize, costs: &[f32]) -> (Vec<f32>, f32) {
    let (math, count, mut weight) = (Rows::default(), costs.len(), vec![0.0; rows.width]);
    if positive == 0 || positive == count {
        return (Vec::new(), if positive == 0 { -10.0 } else { 10.0 });
    }
    let with = |weight: &[f32], row: usize| if as_products { weight[row] } else { math.dot(weight, rows.row(row)) };
    let lengths = Vec::from_iter((0..count).map(|row| with(rows.row(row), row)));
    let stiffness = (lengths.iter().sum::<f32>() / count as f32 / 8.0).max(1e-12);
    // `imbalance` is the sum of the signed multipliers, which is 0 at the optimum.
    let (mut multipliers, mut bias, mut imbalance) = (vec![0.0; count], 0.0, 0.0);
    let (mut active, mut slack, mut rng) = (Vec::from_iter(0..count), f32::INFINITY, Rng::new(0, "svm", 0));

    // Passes over a few rows count for less.
    let mut visits = 0;
    while visits < MOST_PASSES * count {
        note_progress();
        (1..active.len()).for_each(|at| active.swap(at, rng.below(at + 1)));
        let (mut worst, is_whole) = (0.0_f32, active.len() == count);
        visits += active.len().max(count / 10);
        active.retain(|&row| {
            let (sign, multiplier) = (if row < positive { 1.0 } else { -1.0 }, &mut multipliers[row]);
            let slope = sign * (with(&weight, row) + bias + stiffness * imbalance) - 1.0;
            if slope >= 0.0 && *multiplier == 0.0 || slope <= 0.0 && *multiplier == costs[row] {
                // A row that is far inside its bound sits out until the others have settled.
                return slope.abs() <= slack;
            }
            worst = worst.max(slope.abs());
            let next = (*multiplier - slope / (lengths[row] + stiffness)).clamp(0.0, costs[row]);
            let change = sign * (next - std::mem::replace(multiplier, next));
            math.add_scaled(&mut weight, change, rows.row(row));
            imbalance += change;
            true
        });
        bias += stiffness * imbalance;
        slack = worst.max((stiffness * imbalance).abs());
        if slack < TOLERANCE && is_whole {
            break;
        }
        if slack < TOLERANCE || active.is_empty() {
            (active, slack) = (Vec::from_iter(0..count), f32::INFINITY);
        }
    }
    (multipliers, bias)
}
