//! Sums whose rounding does not depend on who adds what, or when.
//!
//! The blocks of a meta-batch are the leaves of one binary tree, in which a node covers an aligned run of `2^level`
//! blocks. Workers sum subtrees and the coordinator sums those, both with this code.

use std::{collections::HashMap, ops::Range, sync::Mutex};

use crate::Workforce;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subtree {
    level: u32,
    index: usize,
}

impl Subtree {
    pub fn leaf(index: usize) -> Self {
        Self { level: 0, index }
    }

    /// Its leaves, in a tree that has `leaves` of them.
    pub fn leaves(self, leaves: usize) -> Range<usize> {
        self.index << self.level..leaves.min((self.index + 1) << self.level)
    }

    /// Cuts a tree into the subtrees, all of one level, that the workforce would finish soonest.
    pub fn cut(leaves: usize, workforce: Workforce) -> Vec<Self> {
        // In quarters of a block's time, of which sending a task and its sum is taken to cost one.
        let time = |&level: &u32| {
            let rounds = leaves.div_ceil(1 << level).div_ceil(workforce.workers());
            rounds * (4 * leaves.min(1 << level).div_ceil(workforce.threads_each()) + 1)
        };
        let whole = leaves.next_power_of_two().ilog2();
        let level = if workforce.workers() == 1 { whole } else { (0..=whole).rev().min_by_key(time).unwrap_or(whole) };
        (0..leaves.div_ceil(1 << level)).map(|index| Self { level, index }).collect()
    }
}

/// A sum in progress. Threads may add to it at once.
pub struct TreeSum {
    leaves: usize,
    /// Sums that wait for their siblings.
    waiting: Mutex<HashMap<Subtree, Vec<f32>>>,
}

impl TreeSum {
    pub fn new(leaves: usize) -> Self {
        Self { leaves, waiting: Mutex::default() }
    }

    /// Takes the sum of a subtree, and gives the total if that was the last part missing.
    pub fn add(&self, mut node: Subtree, mut sum: Vec<f32>) -> Option<Vec<f32>> {
        while node.leaves(self.leaves).len() < self.leaves {
            let sibling = Subtree { index: node.index ^ 1, ..node };
            if !sibling.leaves(self.leaves).is_empty() {
                let mut waiting = self.waiting.lock().expect("nothing panics while holding it");
                let Some(other) = waiting.remove(&sibling) else {
                    waiting.insert(node, sum);
                    return None;
                };
                drop(waiting);
                // Addition commutes exactly, so it does not matter which of the two came first.
                sum.iter_mut().zip(other).for_each(|(sum, other)| *sum += other);
            }
            node = Subtree { level: node.level + 1, index: node.index / 2 };
        }
        Some(sum)
    }
}

#[cfg(test)]
mod tests {
    use kshot_data::Rng;

    use super::*;

    /// Adds `parts` in an order drawn from `rng`, and checks that only the last completes the sum.
    fn total(leaves: usize, parts: Vec<(Subtree, Vec<f32>)>, rng: &mut Rng) -> Vec<f32> {
        let tree = TreeSum::new(leaves);
        let order = rng.choose(parts.len(), parts.len());
        let mut totals: Vec<_> = order.into_iter().map(|i| tree.add(parts[i].0, parts[i].1.clone())).collect();
        let last = totals.pop().unwrap().unwrap();
        assert!(totals.iter().all(Option::is_none));
        last
    }

    #[test]
    fn no_cut_and_no_order_changes_a_bit() {
        for leaves in 1..=70 {
            let mut rng = Rng::new(1, "tree", leaves as u64);
            let blocks: Vec<Vec<f32>> =
                (0..leaves).map(|_| (0..8).map(|i| rng.within(10f32.powi(i))).collect()).collect();
            let sum_of = |blocks: &[Vec<f32>], rng: &mut Rng| {
                total(
                    blocks.len(),
                    blocks.iter().cloned().enumerate().map(|(i, b)| (Subtree::leaf(i), b)).collect(),
                    rng,
                )
            };
            let expected = sum_of(&blocks, &mut rng);
            assert!((expected[0] - blocks.iter().map(|block| block[0]).sum::<f32>()).abs() < 1e-4);
            for (workers, threads) in [(0, 0), (2, 2), (3, 3), (3, 12), (7, 7), (100, 100)] {
                let cut = Subtree::cut(leaves, Workforce { workers, threads });
                let parts = cut.iter().map(|&node| (node, sum_of(&blocks[node.leaves(leaves)], &mut rng))).collect();
                assert_eq!(total(leaves, parts, &mut rng), expected, "{leaves} leaves on {workers} workers");
            }
        }
    }

    #[test]
    fn cuts_use_only_the_workers_that_help() {
        let tasks = |leaves, workers, threads| Subtree::cut(leaves, Workforce { workers, threads }).len();
        assert_eq!([tasks(32, 1, 2), tasks(32, 2, 2), tasks(32, 3, 3), tasks(32, 50, 50)], [1, 2, 8, 32]);
        assert_eq!(tasks(4, 3, 48), 1);
    }
}
