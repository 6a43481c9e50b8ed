//! Exact nearest neighbours, with no matrix of distances.
//!
//! The nearest `x` to `q` has the largest `x.q - |x|^2 / 2`. Those are computed in tiles that stay in registers, and a
//! tile is looked at only if it beats the worst neighbour that one of its queries has so far.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use crate::{
    cpu::{current_level, for_each_part, note_progress},
    rows::Rows,
    simd::{Lanes, Vector},
};

/// Queries in a part that a core takes.
const PART: usize = 256;
/// The candidates that all of a part's queries go through before the next, so that they stay in the cache.
const BLOCK_BYTES: usize = 128 << 10;
/// A tile is this many candidates by two registers of queries.
const HEIGHT: usize = 6;

/// For each of the `queries`, its `count` nearest other rows and their squared distances, from the nearest. Rounding
/// is least if the columns are centred.
pub fn nearest(values: &[f32], width: usize, queries: Range<usize>, count: usize) -> Vec<(u32, f32)> {
    assert!(count < values.len() / width, "each row has enough others");
    let (rows, level) = (Rows::default(), current_level());
    let row = |index: usize| &values[index * width..][..width];
    let offsets: Vec<_> = values.chunks(width).map(|row| -0.5 * rows.dot(row, row)).collect();
    let mut found = vec![(0, f32::NEG_INFINITY); queries.len() * count];
    for_each_part(found.chunks_mut(PART * count).zip(queries.step_by(PART)), |(best, first)| {
        level.dispatch(Search { values, offsets: &offsets, width, first, count, best });
        for (own, query) in best.chunks_mut(count).zip(first..) {
            own.iter_mut().for_each(|(other, score)| *score = rows.distance(row(query), row(*other as usize)));
            own.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
        }
        note_progress();
    });
    found
}

struct Search<'a> {
    values: &'a [f32],
    offsets: &'a [f32],
    width: usize,
    /// The row of the first query.
    first: usize,
    count: usize,
    /// For each query, rows and their scores, from the best.
    best: &'a mut [(u32, f32)],
}

impl WithSimd for Search<'_> {
    type Output = ();

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Loops over constants unroll, so the arrays become registers.
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (Self { values, offsets, width, .. }, lanes) = (&self, Lanes::up_to(simd, S::F32_LANES));
        let (values, offsets, width, wide) = (*values, *offsets, *width, 2 * S::F32_LANES);
        let queries = self.best.len() / self.count;
        let mut panels = vec![0.0; queries.next_multiple_of(wide) * width];
        // The lanes past the last query can never be beaten.
        let mut worst = vec![f32::INFINITY; queries.next_multiple_of(wide)];
        for (query, row) in values[self.first * width..].chunks(width).take(queries).enumerate() {
            let column = panels[query / wide * wide * width + query % wide..].iter_mut().step_by(wide);
            column.zip(row).for_each(|(to, value)| *to = *value);
            worst[query] = f32::NEG_INFINITY;
        }

        let (total, block) = (offsets.len(), (BLOCK_BYTES / 4 / width).next_multiple_of(HEIGHT).max(4 * HEIGHT));
        let mut scores = [0.0; 32];
        for start in (0..total).step_by(block) {
            for (index, (panel, worst)) in panels.chunks(wide * width).zip(worst.chunks_mut(wide)).enumerate() {
                for top in (start..total.min(start + block)).step_by(HEIGHT) {
                    let (mut sums, mut rows) = ([[Vector::splat(simd, 0.0); 2]; HEIGHT], [values.as_ptr(); HEIGHT]);
                    for r in 0..HEIGHT {
                        let row = (top + r).min(total - 1);
                        (sums[r], rows[r]) = ([Vector::splat(simd, offsets[row]); 2], values[row * width..].as_ptr());
                    }
                    for (column, own) in panel.chunks_exact(wide).enumerate() {
                        let own = [lanes.load(own, 0), lanes.load(own, S::F32_LANES)];
                        for r in 0..HEIGHT {
                            // SAFETY: a panel has `width` columns, and so has each row that has an offset.
                            let value = Vector::splat(simd, unsafe { *rows[r].add(column) });
                            sums[r] = [value.mul_add(own[0], sums[r][0]), value.mul_add(own[1], sums[r][1])];
                        }
                    }
                    let mut most = sums[0];
                    for r in 1..HEIGHT {
                        most = [most[0].max(sums[r][0]), most[1].max(sums[r][1])];
                    }
                    let lead = (most[0] - lanes.load(worst, 0)).max(most[1] - lanes.load(worst, S::F32_LANES));
                    if lead.largest() > 0.0 {
                        for r in 0..HEIGHT {
                            lanes.store(&mut scores, 0, sums[r][0]);
                            lanes.store(&mut scores, S::F32_LANES, sums[r][1]);
                            self.offer(top + r, &scores, index * wide, worst);
                        }
                    }
                }
            }
        }
    }
}

impl Search<'_> {
    /// Takes the `scores` of one `row` for the queries from `first_query` on. A tie goes to the earlier row.
    #[inline(always)]
    fn offer(&mut self, row: usize, scores: &[f32], first_query: usize, worst: &mut [f32]) {
        for ((&score, worst), query) in scores.iter().zip(worst).zip(first_query..) {
            if score > *worst && row != self.first + query && row < self.offsets.len() {
                let own = &mut self.best[query * self.count..][..self.count];
                let place = own.partition_point(|other| other.1 >= score);
                own.copy_within(place..self.count - 1, place + 1);
                own[place] = (row as u32, score);
                *worst = own[self.count - 1].1;
            }
        }
    }
}
