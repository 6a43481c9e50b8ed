//! The transductive SVM (Joachims 1999), for several classes as in Keerthi et al. 2012.
//!
//! It alternates between labelling the unlabelled rows, in the proportions of the labelled ones, and training on all of
//! them. The cost of an unlabelled row starts small and doubles, so the margins move into the gaps between clusters.

use kshot_proto::v1::{Head, Tsvm, head::Kind};

use super::{Matrix, Model, head::Examples, svm};

const DOUBLINGS: i32 = 10;
const ALTERNATIONS: usize = 2;

pub fn fit(examples: Examples, unlabelled: &Matrix, options: Tsvm, head: Head) -> Model {
    let Some(Kind::Svm(cost)) = head.kind else { unreachable!("the spec is resolved") };
    let rows = examples.rows.above(unlabelled);
    let (quotas, mut model) = (examples.quotas(unlabelled.count()), examples.fit(head));
    for halvings in (0..=DOUBLINGS).rev() {
        let mut costs = vec![cost.c() as f32; examples.labels.len()];
        costs.resize(rows.count(), (cost.c() * options.weight() * 0.5_f64.powi(halvings)) as f32);
        for _ in 0..ALTERNATIONS {
            let guesses = assign(&model.apply(unlabelled), quotas.clone());
            model =
                svm::fit(Examples { rows: &rows, labels: &[examples.labels, &guesses].concat(), ..examples }, &costs);
        }
    }
    model
}

/// The best scores choose first, for as long as their class has room.
fn assign(scores: &Matrix, mut room: Vec<usize>) -> Vec<u32> {
    let mut order = Vec::from_iter(0..scores.values.len());
    order.sort_by(|&a, &b| scores.values[b].total_cmp(&scores.values[a]));
    let mut labels = vec![None; scores.count()];
    for (row, class) in order.into_iter().map(|at| (at / scores.width, at % scores.width)) {
        if labels[row].is_none() && room[class] > 0 {
            labels[row] = Some(class as u32);
            room[class] -= 1;
        }
    }
    labels.into_iter().flatten().collect()
}
