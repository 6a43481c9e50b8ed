//! Label spreading (Zhou et al. 2004) and label propagation (Zhu, Ghahramani and Lafferty 2003).
//!
//! With `S` the adjacency scaled on both sides by the root of the degree, spreading solves `(I - alpha S) F = Y`.
//! Propagation is the same with `alpha` 1 and the labelled nodes held fixed. Conjugate gradients get to either limit in
//! about the square root of the steps that the papers' iterations take.

use std::array::from_fn;

use kshot_kernels::note_progress;

use super::{Matrix, graph::Graph, head::Tally};

/// Classes that are solved together, so that an edge is read once for all of them.
const LANES: usize = 6;
const MOST_STEPS: usize = 3000;
/// Of the residual, against where it started.
const TOLERANCE: f64 = 1e-7;
/// A node whose scores add up to less is too far from any label for the solver to tell them apart.
const LEAST_SCORE: f32 = 1e-5;

type Lanes = [f64; LANES];

/// With no `alpha`, it propagates.
pub fn label(graph: &Graph, classes: usize, alpha: Option<f64>) -> Matrix {
    let scales = Vec::from_iter((0..graph.nodes()).map(|node| (graph.neighbours(node).len() as f64).sqrt().recip()));
    let is_fixed = |node: usize| alpha.is_none() && graph.labels[node].is_some();
    let mut scaled = vec![[0.0; LANES]; graph.nodes()];
    // `values - alpha S values`, for the nodes that are not fixed.
    let mut apply = |values: &[Lanes], out: &mut [Lanes]| {
        scaled.iter_mut().zip(values).zip(&scales).for_each(|((to, own), scale)| *to = own.map(|value| value * scale));
        for (node, out) in out.iter_mut().enumerate().filter(|(node, _)| !is_fixed(*node)) {
            let sum = graph.neighbours(node).fold([0.0; LANES], |sum, other| add(sum, [1.0; LANES], scaled[other]));
            *out = add(values[node], [-alpha.unwrap_or(1.0) * scales[node]; LANES], sum);
        }
    };

    let mut tallies = vec![Tally::default(); graph.nodes()];
    for first in (0..classes as u32).step_by(LANES) {
        let seed = |node: usize| {
            let size = if alpha.is_some() { 1.0 } else { scales[node].recip() };
            from_fn(|lane| if graph.labels[node] == Some(first + lane as u32) { size } else { 0.0 })
        };
        let seeds: Vec<Lanes> = (0..graph.nodes()).map(seed).collect();
        let (mut scores, mut residual) = (vec![[0.0; LANES]; graph.nodes()], seeds);
        if alpha.is_none() {
            std::mem::swap(&mut scores, &mut residual);
            apply(&scores, &mut residual);
            residual.as_flattened_mut().iter_mut().for_each(|value| *value = -*value);
        }
        solve(&mut apply, &mut scores, residual);
        for (tally, own) in tallies.iter_mut().zip(scores) {
            own.into_iter()
                .zip(first..classes as u32)
                .for_each(|(score, class)| tally.add(class, score.max(0.0) as f32));
        }
    }
    let mut tallies = Vec::from_iter(tallies.into_iter().map(|tally| (tally.total >= LEAST_SCORE).then_some(tally)));
    graph.flood(&mut tallies, |_| true);
    Matrix::of_rows(tallies.into_iter().map(|tally| tally.unwrap_or_default().decision()))
}

fn add(sum: Lanes, factors: Lanes, terms: Lanes) -> Lanes {
    from_fn(|lane| sum[lane] + factors[lane] * terms[lane])
}

fn dot(a: &[Lanes], b: &[Lanes]) -> Lanes {
    a.iter().zip(b).fold([0.0; LANES], |sum, (&a, &b)| add(sum, a, b))
}

/// Conjugate gradients, from `solution` and its `residual`.
fn solve(mut apply: impl FnMut(&[Lanes], &mut [Lanes]), solution: &mut [Lanes], mut residual: Vec<Lanes>) {
    let (mut direction, mut product) = (residual.clone(), vec![[0.0; LANES]; solution.len()]);
    let mut size = dot(&residual, &residual);
    let enough = size.map(|size| size * TOLERANCE * TOLERANCE);
    for _ in 0..MOST_STEPS {
        let open: [bool; LANES] = from_fn(|lane| size[lane] > enough[lane]);
        if !open.contains(&true) {
            break;
        }
        note_progress();
        let ratio = |a: Lanes, b: Lanes| -> Lanes { from_fn(|lane| if open[lane] { a[lane] / b[lane] } else { 0.0 }) };
        apply(&direction, &mut product);
        let length = ratio(size, dot(&direction, &product));
        solution.iter_mut().zip(&direction).for_each(|(own, &along)| *own = add(*own, length, along));
        residual.iter_mut().zip(&product).for_each(|(own, &along)| *own = add(*own, length.map(|value| -value), along));
        let before = std::mem::replace(&mut size, dot(&residual, &residual));
        let kept = ratio(size, before);
        direction.iter_mut().zip(&residual).for_each(|(own, &fresh)| *own = add(fresh, kept, *own));
    }
}
