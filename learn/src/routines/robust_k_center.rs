//! Robust k-center (Sener and Savarese 2018): the least radius within which the centres cover all but some outliers.
//!
//! It bisects between a lower bound and the best radius found, which starts as the greedy one. An integer program says
//! whether a radius can be had. The program holds only the rows that some answer has left uncovered, and gains more until
//! an answer covers the whole pool (Chen and Chen 2009), so no matrix of all distances is made. Distances are squared.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use kshot_kernels::Rows;
use kshot_proto::v1::{Cover, RobustKCenter};
use microlp::{ComparisonOp, Error, OptimizationDirection, Problem, SolveOptions};

use super::{Matrix, k_center::Farthest};

/// Of branch and bound, in one program.
const MOST_NODES: u64 = 200;
/// About how many pivots a node takes.
const PIVOTS: u64 = 50;
/// For an effort of 1, in pivots times the program's coefficients. Unlike time, that is the same on every machine.
const WORK: f64 = 5e8;
/// The rows of the program, times those of the pool.
const MOST_DISTANCES: usize = 1 << 27;
/// Rows that the program gains at a time, besides as many as there are outliers.
const GROWTH: usize = 8;

struct Search<'a> {
    rows: &'a Matrix,
    labelled: Vec<usize>,
    budget: usize,
    outliers: usize,
    /// The rows of the program: each with its distance to the nearest labelled row, and to every row.
    watched: Vec<(usize, f32, Vec<f32>)>,
}

enum Verdict {
    Centres(Vec<usize>),
    Impossible,
    Undecided,
}

/// The rows to label, and then the radius, a lower bound of it, and whether time ran out.
pub fn cover(rows: &Matrix, labelled: &[u32], Cover { budget, robust }: Cover) -> [Matrix; 2] {
    let (labelled, budget) = (labelled.iter().map(|&row| row as usize).collect(), budget as usize);
    let outliers = (robust.unwrap_or_default().outliers() * rows.count() as f64) as usize;
    let mut search = Search { rows, labelled, budget, outliers, watched: Vec::new() };
    let (mut best, mut radius) = search.complete(Vec::new());
    // The greedy radius is at most twice the least, if nothing may be left out.
    let mut least = if outliers == 0 { radius / 4.0 } else { 0.0 };
    let timed_out = robust.is_some_and(|options| search.bisect(options, &mut best, [&mut least, &mut radius]));
    let bounds = [radius.sqrt(), least.min(radius).sqrt(), timed_out.into()];
    [Matrix::of_rows(best.into_iter().map(|row| [row as f32])), Matrix::of_rows([bounds])]
}

impl<'a> Search<'a> {
    fn around(&self, centres: &[usize]) -> Farthest<'a> {
        Farthest::new(self.rows, [&self.labelled, centres].concat())
    }

    /// Spends the rest of the budget greedily. Gives all the new centres, and their radius.
    fn complete(&self, centres: Vec<usize>) -> (Vec<usize>, f32) {
        let mut farthest = self.around(&centres);
        farthest.grow(self.budget - centres.len());
        let radius = farthest.nth(self.outliers).map_or(0.0, |(_, distance)| distance);
        (farthest.centres.split_off(self.labelled.len()), radius)
    }

    /// Gives whether time ran out.
    fn bisect(&mut self, options: RobustKCenter, best: &mut Vec<usize>, [least, radius]: [&mut f32; 2]) -> bool {
        let deadline = Instant::now() + Duration::from_secs_f64(options.seconds());
        best.clone().into_iter().for_each(|row| self.watch(row));
        // Radii below this are either impossible or too hard to decide.
        let mut floor = *least;
        let mut work = (options.effort() * WORK) as u64;
        while work > 0 {
            // Whatever the program, its round reads the pool and the watched distances.
            work = work.saturating_sub((self.rows.count() * (self.rows.width + self.watched.len())) as u64 + 10_000);
            if floor >= *radius || (self.watched.len() + GROWTH + self.outliers) * self.rows.count() > MOST_DISTANCES {
                break;
            }
            let Some(time) = deadline.checked_duration_since(Instant::now()) else { return true };
            let tried = floor.midpoint(*radius).min(radius.next_down());
            match self.decide(tried, time, &mut work) {
                Verdict::Centres(centres) => {
                    let uncovered = self.around(&centres).take_while(|&(_, distance)| distance > tried);
                    let is_new = |row: &usize| self.watched.iter().all(|own| own.0 != *row);
                    let new: Vec<_> =
                        uncovered.map(|(row, _)| row).filter(is_new).take(GROWTH + self.outliers).collect();
                    let (centres, own) = self.complete(centres);
                    if own > tried {
                        new.into_iter().for_each(|row| self.watch(row));
                    }
                    if own < *radius {
                        (*best, *radius) = (centres, own);
                    }
                }
                verdict => {
                    // The program stays the same up to the next of its distances.
                    let distances = self.watched.iter().flat_map(|own| &own.2);
                    floor = distances.copied().filter(|&distance| distance > tried).fold(*radius, f32::min);
                    *least = if matches!(verdict, Verdict::Impossible) { floor } else { *least };
                }
            }
        }
        Instant::now() >= deadline
    }

    fn watch(&mut self, row: usize) {
        let (math, most) = (Rows::default(), MOST_DISTANCES / self.rows.count());
        if self.watched.len() < most {
            let distances: Vec<_> = self.rows.rows().map(|other| math.distance(self.rows.row(row), other)).collect();
            let nearest = self.labelled.iter().map(|&other| distances[other]).fold(f32::INFINITY, f32::min);
            self.watched.push((row, nearest, distances));
        }
    }

    /// Whether the budget can cover the watched rows, but for the outliers, within `radius`.
    fn decide(&self, radius: f32, time: Duration, work: &mut u64) -> Verdict {
        let open: Vec<_> = self.watched.iter().filter(|own| own.1 > radius).map(|own| own.2.as_slice()).collect();
        if open.is_empty() {
            return Verdict::Centres(Vec::new());
        }
        let (mut program, candidates) = (Problem::new(OptimizationDirection::Minimize), candidates(&open, radius));
        let chosen: Vec<_> = candidates.iter().map(|_| program.add_binary_var(1.0)).collect();
        // With whole centres, a row that none covers must be left out wholly.
        let left_out: Vec<_> = open.iter().map(|_| program.add_var(0.0, (0.0, 1.0))).collect();
        for (distances, &own) in open.iter().zip(&left_out) {
            let covering = candidates.iter().zip(&chosen).filter(|&(&row, _)| distances[row] <= radius);
            let terms = covering.map(|(_, &chosen)| chosen).chain([own]).map(|variable| (variable, 1.0));
            program.add_constraint(Vec::from_iter(terms), ComparisonOp::Ge, 1.0);
        }
        for (variables, most) in [(&chosen, self.budget), (&left_out, self.outliers)] {
            program.add_constraint(
                Vec::from_iter(variables.iter().map(|&own| (own, 1.0))),
                ComparisonOp::Le,
                most as f64,
            );
        }
        let size =
            open.iter().map(|own| 1 + candidates.iter().filter(|&&row| own[row] <= radius).count() as u64).sum::<u64>();
        let (mut options, nodes) = (SolveOptions::default(), (*work / (PIVOTS * size)).clamp(1, MOST_NODES));
        // Any answer will do.
        (options.time_limit, options.node_limit, options.mip_gap) = (Some(time), Some(nodes), 1.0);
        let outcome = program.solve_with(options);
        *work = work.saturating_sub(size * outcome.as_ref().map_or(nodes * PIVOTS, |own| own.stats().lp_iterations));
        match outcome.map(|outcome| outcome.into_solution()) {
            Ok(Ok(solution)) => {
                let picked = candidates.into_iter().zip(chosen).filter(|&(_, own)| solution.var_value(own) > 0.5);
                Verdict::Centres(picked.map(|(row, _)| row).collect())
            }
            Err(Error::Infeasible) => Verdict::Impossible,
            _ => Verdict::Undecided,
        }
    }
}

/// The rows that are worth a variable: no other covers all that one of them does, and more. Of those that cover the
/// same, it is the one whose farthest such row is nearest.
fn candidates(open: &[&[f32]], radius: f32) -> Vec<usize> {
    let mut patterns = HashMap::<Vec<u64>, (f32, usize)>::new();
    for row in 0..open[0].len() {
        let (mut covered, mut reach) = (vec![0_u64; open.len().div_ceil(64)], 0.0_f32);
        for (index, distances) in open.iter().enumerate().filter(|(_, distances)| distances[row] <= radius) {
            covered[index / 64] |= 1 << (index % 64);
            reach = reach.max(distances[row]);
        }
        let best = patterns.entry(covered).or_insert((reach, row));
        *best = if reach < best.0 { (reach, row) } else { *best };
    }
    let mut patterns = Vec::from_iter(patterns.into_iter().map(|(covered, (_, row))| (covered, row)));
    patterns.sort_by_cached_key(|(covered, row)| (covered.iter().map(|word| word.count_zeros()).sum::<u32>(), *row));
    let mut kept: Vec<(Vec<u64>, usize)> = Vec::new();
    for (covered, row) in patterns {
        if !kept.iter().any(|(other, _)| covered.iter().zip(other).all(|(own, other)| own & !other == 0)) {
            kept.push((covered, row));
        }
    }
    kept.into_iter().map(|(_, row)| row).collect()
}
