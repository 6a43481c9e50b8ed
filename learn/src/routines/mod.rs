//! The few-label methods that need no gradient descent, one to a file. They compute on a CPU.

mod coral;
mod graph;
mod head;
mod k_center;
mod logistic;
mod matrix;
mod min_cut;
mod minimax;
mod mixture;
mod moments;
mod projection;
mod robust_k_center;
mod self_training;
mod spreading;
mod stage;
mod svm;
mod tsne;
mod tsvm;

use kshot_proto::v1::{Failure, Routine, routine::Kind};

use graph::Graph;
use head::Examples;
pub use matrix::Matrix;
pub use stage::{Model, Stage};

/// What `routine.proto` says that a routine gives.
#[derive(Default)]
pub struct Answer {
    pub model: Model,
    pub matrices: Vec<Matrix>,
}

/// The `operands` are those of `routine`, after their stages.
pub fn run(routine: &Routine, mut operands: Vec<Matrix>) -> Result<Answer, Failure> {
    let (labels, classes, head) = (&routine.labels, routine.classes as usize, routine.head.unwrap_or_default());
    let give = |matrices| Ok(Answer { model: Model::default(), matrices });
    let keep = |stage| Ok(Answer { model: Model(vec![stage]), matrices: Vec::new() });
    let classify = |model: Model, queries: &Matrix| {
        let matrices = vec![head::decide(&model.apply(queries))];
        Ok(Answer { model: if routine.model { model } else { Model::default() }, matrices })
    };
    let examples = |rows| Examples { rows, labels, classes };
    let graph = |neighbours: &Matrix, distances: &Matrix| Graph::new(neighbours, distances, &routine.labelled, labels);

    match (routine.kind.as_ref().ok_or_else(unknown)?, operands.as_mut_slice()) {
        (Kind::Load(_), [rows]) => give(vec![std::mem::take(rows)]),
        (Kind::Decide(_), [scores]) => give(vec![head::decide(scores)]),
        (&Kind::Rivals(seen), [scores]) => give(vec![projection::rivals(scores, seen.into())]),
        (&Kind::Moments(full), [rows]) => give(moments::about_the_mean(rows, full).into()),
        (&Kind::Principal(count), [mean, covariance]) => keep(moments::principal(mean, covariance, count.into())),
        (Kind::Whitener(own), [mean, covariance]) => keep(coral::whitener(mean, covariance, own.ridge())),
        (Kind::Colourer(own), [mean, covariance]) => keep(coral::colourer(mean, covariance, own.ridge())),
        (Kind::Mixer(own), [rows]) => give(vec![coral::mixer(rows, own.ridge())]),

        (Kind::Supervised(_), [rows, queries]) => classify(examples(rows).fit(head), queries),
        (Kind::Pooled(_), [source, target, queries]) => classify(examples(&source.above(target)).fit(head), queries),
        (Kind::Mixed(_), [mixer, coloured, mean, queries]) => {
            classify(examples(&coral::mixed(mixer, coloured, mean)).fit(head), queries)
        }
        (Kind::Augmentation(_), [source, target, queries]) => {
            classify(head::augmented(source, target, (labels, classes), head), queries)
        }
        (&Kind::SelfTraining(own), [rows, others, queries]) => {
            classify(self_training::alone(examples(rows), others, own, head), queries)
        }
        (&Kind::CoTraining(own), [rows, others, queries]) => {
            classify(self_training::in_two_views(examples(rows), others, own, head), queries)
        }
        (&Kind::Mixture(own), [rows, others, queries]) => classify(mixture::fit(examples(rows), others, own), queries),
        (&Kind::Tsvm(own), [rows, others, queries]) => classify(tsvm::fit(examples(rows), others, own, head), queries),

        (&Kind::Neighbours(own), [rows]) => give(graph::neighbours(rows, own).into()),
        (Kind::Propagation(_), [a, b]) => give(vec![spreading::label(&graph(a, b), classes, None)]),
        (Kind::Spreading(own), [a, b]) => give(vec![spreading::label(&graph(a, b), classes, Some(own.alpha()))]),
        (Kind::MinCut(_), [a, b]) => give(vec![min_cut::label(&graph(a, b), classes)]),
        (Kind::Minimax(_), [a, b]) => give(vec![minimax::label(&graph(a, b))]),

        (Kind::Tsne(_), [rows]) => give(tsne::map(rows).into()),
        (&Kind::Cover(own), [rows]) => give(robust_k_center::cover(rows, &routine.labelled, own).into()),
        (Kind::Projection(own), [rows, attributes, queries]) => {
            let models = projection::fit(examples(rows), attributes, &own.penalties);
            let mut answer = Answer::default();
            for model in models {
                answer.matrices.push(projection::rivals(&model.apply(queries), classes as i64));
                answer.model = if routine.model { model } else { Model::default() };
            }
            Ok(answer)
        }
        _ => Err(unknown()),
    }
}

fn unknown() -> Failure {
    Failure::internal("a task came without a routine that this worker knows")
}
