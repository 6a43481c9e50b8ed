//! Greedy k-center (Gonzalez 1985), the core-set of Sener and Savarese 2018: the next centre is the row farthest from all
//! the centres so far.
//!
//! A row's distance can only fall. So it is compared with further centres only while it might be the farthest, and most
//! rows meet few of them.

use std::{cmp::Reverse, collections::BinaryHeap};

use kshot_kernels::{Rows, note_progress};

use super::Matrix;

/// A row goes through this many centres before it looks whether it still leads, since it is in the cache by then.
const AT_A_TIME: usize = 8;

#[derive(Clone)]
pub struct Farthest<'a> {
    rows: &'a Matrix,
    pub centres: Vec<usize>,
    /// For each other row: the bits of its squared distance so far, its number, and how many centres it has met.
    bounds: BinaryHeap<(u32, Reverse<usize>, usize)>,
}

impl<'a> Farthest<'a> {
    pub fn new(rows: &'a Matrix, centres: Vec<usize>) -> Self {
        let mut is_centre = vec![false; rows.count()];
        centres.iter().for_each(|&row| is_centre[row] = true);
        let others = (0..rows.count()).filter(|&row| !is_centre[row]);
        Self { rows, centres, bounds: others.map(|row| (f32::INFINITY.to_bits(), Reverse(row), 0)).collect() }
    }

    /// Makes the farthest row a centre, that many times.
    pub fn grow(&mut self, count: usize) {
        for _ in 0..count {
            let next = self.next();
            self.centres.extend(next.map(|(row, _)| row));
        }
    }
}

/// The rows that are no centres with their squared distances, from the farthest. A tie goes to the earlier row.
impl Iterator for Farthest<'_> {
    type Item = (usize, f32);

    fn next(&mut self) -> Option<Self::Item> {
        let math = Rows::default();
        note_progress();
        loop {
            let (bits, Reverse(row), mut met) = self.bounds.pop()?;
            let (mut distance, rival) = (f32::from_bits(bits), self.bounds.peek().map_or(0, |bound| bound.0));
            if met == self.centres.len() {
                return Some((row, distance));
            }
            for some in self.centres[met..].chunks(AT_A_TIME) {
                let each = some.iter().map(|&centre| math.distance(self.rows.row(row), self.rows.row(centre)));
                (distance, met) = (each.fold(distance, f32::min), met + some.len());
                if distance.to_bits() < rival {
                    break;
                }
            }
            self.bounds.push((distance.to_bits(), Reverse(row), met));
        }
    }
}
