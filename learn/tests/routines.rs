//! The routines against scikit-learn and NumPy (`fixtures/routines.py`), against brute force, and on degenerate input.

use std::ops::Range;

use kshot_data::Rng;
use kshot_kernels::{Cpu, SimdLevel};
use kshot_learn::routines::{self, Answer, Matrix, Model};
use kshot_proto::v1::{routine::Kind, *};
use tch::Tensor;

const CLASSES: u32 = 7;
const LABELLED: usize = 28;
const PLAIN: Plain = Plain {};
const COST: Cost = Cost { c: Some(0.7) };
const SVM: Head = Head { kind: Some(head::Kind::Svm(COST)) };
const LOGISTIC: Head = Head { kind: Some(head::Kind::Logistic(COST)) };
const CORAL: Coral = Coral { ridge: Some(1.0) };

fn fixture(name: &str) -> Matrix {
    let all = Tensor::read_safetensors("tests/fixtures/routines.safetensors").unwrap();
    Matrix::of(&all.into_iter().find(|own| own.0 == name).unwrap().1)
}

fn part(rows: &Matrix, range: Range<usize>) -> Matrix {
    rows.select(&Vec::from_iter(range))
}

/// The fixtures' rows take the classes in turn, and the first `labelled` have their labels.
fn routine(kind: Kind, labelled: usize) -> Routine {
    let (labels, labelled) = (0..labelled as u32).map(|row| (row % CLASSES, row)).unzip();
    Routine {
        kind: Some(kind),
        labels,
        labelled,
        classes: CLASSES,
        head: Some(LOGISTIC),
        model: true,
        ..Routine::default()
    }
}

fn run(routine: Routine, operands: &[&Matrix]) -> Answer {
    routines::run(&routine, operands.iter().map(|&own| own.clone()).collect()).unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, name: &str, tolerance: f64) {
    let gap = (found - fixture(name).tensor()).abs().max().double_value(&[]);
    assert!(gap < tolerance, "{name} is off by {gap}");
}

fn of_covariance(kind: Kind, rows: &Matrix) -> Model {
    let sums = run(routine(Kind::Moments(true), 0), &[rows]).matrices;
    run(routine(kind, 0), &[&sums[0], &Matrix::of(&(sums[1].tensor() / (rows.count() as f64 - 1.0)))]).model
}

fn graph(rows: &Matrix, count: u32) -> Vec<Matrix> {
    run(routine(Kind::Neighbours(Neighbours { count, first_row: 0, rows: rows.count() as u32 }), 0), &[rows]).matrices
}

fn random(rng: &mut Rng, count: usize, width: usize) -> Matrix {
    Matrix { values: (0..count * width).map(|_| rng.normal()).collect(), width }
}

fn distance(rows: &Matrix, a: usize, b: usize) -> f32 {
    rows.row(a).iter().zip(rows.row(b)).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}

#[test]
fn classifiers_give_scikit_learns_probabilities() {
    let rows = fixture("rows");
    let (few, rest) = (part(&rows, 0..LABELLED), part(&rows, LABELLED..140));
    let co_training = CoTraining { first_view: Some(2), rounds: Some(3), growth: Some(2) };
    for (name, kind, labelled, operands) in [
        ("logistic", Kind::Supervised(PLAIN), LABELLED, vec![&few]),
        ("augmentation", Kind::Augmentation(PLAIN), 140, vec![&part(&rows, 0..100), &part(&rows, 100..140)]),
        (
            "self_training",
            Kind::SelfTraining(SelfTraining { threshold: Some(0.75), rounds: Some(10) }),
            LABELLED,
            vec![&few, &rest],
        ),
        ("co_training", Kind::CoTraining(co_training), LABELLED, vec![&few, &rest]),
        ("mixture", Kind::Mixture(Mixture { steps: Some(5), ridge: Some(0.1) }), LABELLED, vec![&few, &rest]),
    ] {
        let answer = run(routine(kind, labelled), &[operands, vec![&rows]].concat());
        assert_close(&answer.model.apply(&rows).tensor().softmax(1, None), name, 3e-3);
        let (expected, found) = (fixture(name).tensor(), answer.matrices[0].tensor());
        let (top, entropy) =
            (expected.topk(2, 1, true, true).0, expected.special_entr().sum_dim_intlist(1, false, None));
        let expected = Tensor::stack(&[top.select(1, 0), top.select(1, 0) - top.select(1, 1), entropy], 1);
        assert!(found.narrow(1, 1, 3).allclose(&expected, 0.0, 1e-2, false), "{name}");
    }
}

#[test]
fn the_svm_has_libsvms_margins_and_votes() {
    for (rows, name, labelled) in [("rows", "svm", 140), ("wide", "svm_wide", LABELLED)] {
        let rows = fixture(rows);
        let mut answer = run(
            Routine { head: Some(SVM), ..routine(Kind::Supervised(PLAIN), labelled) },
            &[&part(&rows, 0..labelled), &rows],
        );
        answer.model.0.truncate(1);
        let gaps = (answer.model.apply(&rows).tensor() - fixture(name).tensor()).abs();
        // Where every support vector is at its bound, any bias within an interval is optimal.
        assert!(gaps.mean(None).double_value(&[]) < 0.02, "{name}: {}", gaps.mean(None));
        if name == "svm" {
            assert!(
                answer.matrices[0]
                    .rows()
                    .zip(fixture("votes").values)
                    .all(|(own, vote)| vote < 0.0 || own[0] - 1.0 == vote)
            );
        }
    }
}

#[test]
fn coral_and_pca_are_numpys() {
    let rows = fixture("rows");
    assert_close(&of_covariance(Kind::Principal(3), &rows).apply(&rows).tensor(), "pca", 1e-4);
    for (rows, name, count) in [(rows, "coral", 60), (fixture("wide"), "coral_wide", 20)] {
        let (source, target) = (part(&rows, 0..count), Matrix::of(&part(&rows, count..140).tensor().square()));
        let (whitener, colourer) =
            (of_covariance(Kind::Whitener(CORAL), &source), of_covariance(Kind::Colourer(CORAL), &target));
        let mixer = run(routine(Kind::Mixer(CORAL), 0), &[&source]).matrices.remove(0).tensor();
        let [coloured, mean] = [colourer.apply(&source), target].map(|rows| rows.tensor());
        let mixed = mixer.matmul(&(&coloured - coloured.mean_dim(0, true, None))) + mean.mean_dim(0, true, None);
        assert_close(&mixed, name, 2e-3);
        assert_close(&colourer.apply(&whitener.apply(&source)).tensor(), name, 2e-3);
    }
}

#[test]
fn ridge_and_eszsl_are_numpys() {
    let seen = Vec::from_iter((0..140).filter(|row| row % 7 < 5));
    for (rows, suffix) in [(fixture("rows"), ""), (fixture("wide"), "_wide")] {
        for (name, attributes) in [("ridge", None), ("eszsl", Some(10.0))] {
            let kind = Kind::Projection(Projection { penalties: vec![Penalties { features: 30.0, attributes }] });
            let routine =
                Routine { labels: seen.iter().map(|row| *row as u32 % 7).collect(), classes: 5, ..routine(kind, 0) };
            let answer = run(routine, &[&rows.select(&seen), &fixture("attributes"), &rows]);
            let (scores, rivals) = (answer.model.apply(&rows).tensor(), answer.matrices[0].tensor());
            assert_close(&scores, &format!("{name}{suffix}"), 2e-3);
            assert!(
                rivals.select(1, 2).eq_tensor(&(scores.narrow(1, 5, 2).argmax(1, false) + 5)).all().int64_value(&[])
                    == 1
            );
        }
    }
}

#[test]
fn the_graph_and_its_labels_are_scikit_learns() {
    let edges = graph(&fixture("rows"), 6);
    assert_eq!(edges[0], fixture("neighbours"));
    assert_close(&edges[1].tensor(), "distances", 1e-4);
    let decisions = |kind| run(routine(kind, LABELLED), &[&edges[0], &edges[1]]).matrices.remove(0);
    let spreading = Kind::Spreading(Spreading { neighbours: None, alpha: Some(0.9) });
    for (name, kind) in [("spreading", spreading), ("propagation", Kind::Propagation(PLAIN))] {
        for (own, expected) in decisions(kind).rows().zip(fixture(name).rows()) {
            let best = expected.iter().copied().fold(0.0, f32::max);
            assert!(
                (own[1] - best).abs() < 1e-4 && expected[own[0] as usize - 1] > best - 1e-4,
                "{name}: {own:?} {expected:?}"
            );
        }
    }
    for (own, longest) in decisions(Kind::Minimax(PLAIN)).rows().zip(fixture("minimax").rows()) {
        assert!(longest.iter().all(|&other| other >= longest[own[0] as usize - 1]), "{own:?} {longest:?}");
    }
}

#[test]
fn neighbours_are_exact_at_every_width_and_level() {
    for (seed, level) in (0..12).zip(SimdLevel::available().into_iter().cycle()) {
        let mut rng = Rng::new(seed, "neighbours", 0);
        let (count, width) = (7 + rng.below(600), 1 + rng.below(200));
        let mut rows = random(&mut rng, count, width);
        rows.values.iter_mut().for_each(|value| *value += 100.0);
        let (first_row, wanted) = (rng.below(count - 1) as u32, 1 + rng.below(6));
        let kind = Kind::Neighbours(Neighbours { count: wanted as u32, first_row, rows: count as u32 - first_row });
        let found = Cpu::new(1, level).unwrap().run(|| run(routine(kind, 0), &[&rows]).matrices);
        for (own, row) in found[0].rows().zip(first_row as usize..) {
            let mut all =
                Vec::from_iter((0..count).filter(|&other| other != row).map(|other| distance(&rows, row, other)));
            all.sort_by(f32::total_cmp);
            assert!(
                own.iter().zip(all).all(|(&other, least)| (distance(&rows, row, other as usize) - least).abs() < 1e-3)
            );
        }
    }
}

#[test]
fn min_cut_is_brute_forces_for_two_classes_and_within_its_bound_for_three() {
    for (seed, classes) in (0..80).zip([2_usize, 2, 2, 3].into_iter().cycle()) {
        let mut rng = Rng::new(seed, "cut", 0);
        let (count, labelled) = (7 + rng.below(5), classes + rng.below(3));
        let edges = graph(&random(&mut rng, count, 2), 2 + rng.below(3) as u32);
        let mut joined = Vec::from_iter(
            edges[0].values.iter().enumerate().map(|(at, &other)| (at / edges[0].width, other as usize)),
        );
        joined = joined.into_iter().map(|(a, b)| (a.min(b), a.max(b))).collect();
        joined.sort_unstable();
        joined.dedup();
        let cut = |labels: &[usize]| joined.iter().filter(|&&(a, b)| labels[a] != labels[b]).count();
        let label = |code: usize, row: usize| if row < labelled { row } else { code / classes.pow((row - labelled) as u32) } % classes;
        let each = (0..classes.pow((count - labelled) as u32))
            .map(|code| cut(&Vec::from_iter((0..count).map(|row| label(code, row)))));

        let labels = (0..labelled).map(|row| label(0, row) as u32).collect();
        let answer = run(
            Routine { labels, classes: classes as u32, ..routine(Kind::MinCut(PLAIN), labelled) },
            &[&edges[0], &edges[1]],
        );
        let found = Vec::from_iter(answer.matrices[0].rows().map(|own| own[0] as usize));
        assert!((0..labelled).all(|row| found[row] == label(0, row) + 1));
        assert!(cut(&found) * classes <= each.min().unwrap() * 2 * (classes - 1), "seed {seed}");
    }
}

/// The distance of the farthest row from the `centres`, but for the `outliers`.
fn radius(rows: &Matrix, centres: &[usize], outliers: usize) -> f32 {
    let nearest = |row| centres.iter().map(|&centre| distance(rows, row, centre)).fold(f32::INFINITY, f32::min);
    let mut distances = Vec::from_iter((0..rows.count()).map(nearest));
    distances.sort_by(|a, b| b.total_cmp(a));
    distances[outliers]
}

fn cover(rows: &Matrix, labelled: usize, budget: u32, robust: Option<RobustKCenter>) -> (Vec<usize>, Vec<f32>) {
    let mut answer = run(routine(Kind::Cover(Cover { budget, robust }), labelled), &[rows]).matrices;
    ((0..labelled).chain(answer[0].values.iter().map(|&row| row as usize)).collect(), answer.remove(1).values)
}

#[test]
fn k_center_takes_the_farthest_row_each_time() {
    let rows = random(&mut Rng::new(0, "centres", 0), 300, 37);
    let (centres, bounds) = cover(&rows, 20, 60, None);
    for (count, &next) in centres.iter().enumerate().skip(20) {
        let own = centres[..count].iter().map(|&centre| distance(&rows, next, centre)).fold(f32::INFINITY, f32::min);
        assert!((own - radius(&rows, &centres[..count], 0)).abs() < 1e-4);
    }
    assert!(centres.len() == 80 && (bounds[0] - radius(&rows, &centres, 0)).abs() < 1e-4);
}

#[test]
fn robust_k_center_is_brute_forces() {
    let mut gains = 0;
    for seed in 0..60 {
        let mut rng = Rng::new(seed, "robust", 0);
        let (count, labelled, budget, outliers) = (10 + rng.below(7), rng.below(3), 1 + rng.below(3), rng.below(3));
        let rows = random(&mut rng, count, 2);
        let choices = (0_u32..1 << count)
            .filter(|set| set.count_ones() as usize == labelled + budget && set.trailing_ones() as usize >= labelled);
        let radii =
            choices.map(|set| radius(&rows, &Vec::from_iter((0..count).filter(|row| set >> row & 1 == 1)), outliers));
        let least = radii.fold(f32::INFINITY, f32::min);

        let options = RobustKCenter {
            outliers: Some((outliers as f64 + 0.5) / count as f64),
            effort: Some(1.0),
            seconds: Some(600.0),
        };
        let (mut centres, bounds) = cover(&rows, labelled, budget as u32, Some(options));
        let all = [radius(&rows, &centres, outliers), bounds[0], bounds[1]];
        assert!(all.iter().all(|own| (own - least).abs() < 1e-5), "seed {seed}: {all:?}, and not {least}");
        centres.sort_unstable();
        centres.dedup();
        assert_eq!(centres.len(), labelled + budget);
        gains += usize::from(radius(&rows, &cover(&rows, labelled, budget as u32, None).0, outliers) > least + 1e-3);
    }
    assert!(gains > 30, "the greedy choice was as good in all but {gains}");
}

#[test]
fn a_search_that_runs_out_of_time_says_so_and_keeps_its_bounds() {
    let rows = random(&mut Rng::new(0, "time", 0), 500, 10);
    let options = RobustKCenter { outliers: Some(0.0), effort: Some(1.0), seconds: Some(1e-9) };
    let (centres, bounds) = cover(&rows, 0, 30, Some(options));
    assert!(centres.len() == 30 && bounds[1] == bounds[0] / 2.0 && bounds[2] == 1.0, "{bounds:?}");
}

#[test]
fn labels_reach_the_end_of_a_long_chain_and_no_other_component() {
    // Two lines of 5,000, each with a label at one end, and a third with none.
    let rows = Matrix::of_rows((0..15_000).map(|at| [(at / 3) as f32 * 0.01, (at % 3) as f32 * 10.0]));
    let edges = graph(&rows, 4);
    let spreading = Kind::Spreading(Spreading { neighbours: None, alpha: Some(0.99) });
    for kind in [spreading, Kind::Propagation(PLAIN), Kind::MinCut(PLAIN), Kind::Minimax(PLAIN)] {
        let decisions =
            run(Routine { classes: 2, ..routine(kind.clone(), 2) }, &[&edges[0], &edges[1]]).matrices.remove(0);
        assert!(decisions.rows().zip([1.0, 2.0, 0.0].iter().cycle()).all(|(own, class)| own[0] == *class), "{kind:?}");
        assert!(decisions.values.iter().all(|value| value.is_finite()));
    }
}

#[test]
fn constant_and_repeated_columns_give_right_answers() {
    let rows = Matrix::of_rows(
        (0..140).map(|row| [(row % 7) as f32, 5.0, (row % 7) as f32, 0.0, (row % 7 * (row % 7)) as f32]),
    );
    let (few, rest) = (part(&rows, 0..LABELLED), part(&rows, LABELLED..140));
    let is_right =
        |answer: Answer| answer.matrices[0].rows().zip((1..=7).cycle()).all(|(own, class)| own[0] == class as f32);
    let hard = Head { kind: Some(head::Kind::Svm(Cost { c: Some(100.0) })) };
    assert!(is_right(run(
        routine(Kind::Mixture(Mixture { steps: Some(3), ridge: Some(0.0) }), LABELLED),
        &[&few, &rest, &rows]
    )));
    assert!(is_right(run(
        Routine { head: Some(hard), ..routine(Kind::Tsvm(Tsvm { weight: Some(0.1) }), LABELLED) },
        &[&few, &rest, &rows]
    )));

    // From a domain to itself, CORAL changes nothing.
    let bare = Coral { ridge: Some(0.0) };
    let white = of_covariance(Kind::Whitener(bare), &rows).apply(&rows);
    assert!(of_covariance(Kind::Colourer(bare), &rows).apply(&white).tensor().allclose(
        &rows.tensor(),
        0.0,
        1e-2,
        false
    ));
}

#[test]
fn the_product_is_libtorchs_at_every_shape() {
    for (seed, level) in (0..12).zip(SimdLevel::available().into_iter().cycle()) {
        let mut rng = Rng::new(seed, "product", 0);
        let [height, depth, width] = [2500, 600, 90].map(|most| 1 + rng.below(most));
        let (a, b) = (random(&mut rng, height, depth), random(&mut rng, depth, width));
        let both = Cpu::new(2, level).unwrap().run(|| [a.times(&b), Matrix::of(&a.tensor().tr()).transposed_times(&b)]);
        assert!(both[0] == both[1] && both[0].tensor().allclose(&a.tensor().matmul(&b.tensor()), 0.0, 1e-3, false));
    }
}

#[test]
fn tsne_keeps_neighbours_as_well_as_scikit_learn() {
    let (rows, theirs) = (fixture("tsne_rows"), fixture("tsne_kept").values[0]);
    let [places, said] = &run(routine(Kind::Tsne(PLAIN), 0), &[&rows]).matrices[..] else { panic!() };
    let [before, after] = [&rows, places].map(|own| graph(own, 10).remove(0));
    let shared =
        before.rows().zip(after.rows()).map(|(before, after)| before.iter().filter(|row| after.contains(row)).count());
    let kept = shared.sum::<usize>() as f32 / before.values.len() as f32;
    println!("{kept} against {theirs}");
    assert!(
        kept > theirs - 0.01 && (said.values[0] - kept).abs() < 0.002,
        "{kept}, said to be {said:?}, against {theirs}"
    );

    let alike = Matrix { values: vec![1.0; 4 * 3], width: 3 };
    assert!(
        run(routine(Kind::Tsne(PLAIN), 0), &[&alike])
            .matrices
            .iter()
            .flat_map(|own| &own.values)
            .all(|own| own.is_finite())
    );
}
