//! The right-hand matrix of a product, in strips of columns that a tile reads from end to end.
//!
//! In place, its rows are a power of two apart, so a strip falls into a few sets of each cache and keeps evicting itself.

use wide::f32x4;

use super::{
    plan::{Direction, Geometry},
    product::widest_tile,
};
use crate::{SimdLevel, buffer::Scratch};

/// The columns in a strip: one cache line.
pub const STRIP: usize = 16;

/// Whether a matrix of this `width` is read as it lies. One that a tile spans is a single strip already.
pub fn is_in_place(width: usize, level: SimdLevel) -> bool {
    width.is_multiple_of(STRIP) && width <= widest_tile(level)
}

/// Floats in a packed matrix.
pub fn len(rows: usize, columns: usize) -> usize {
    rows * columns.next_multiple_of(STRIP)
}

/// Each tap's matrix, from the channels that are read to those that are written, as `[strips, rows, STRIP]`. Going
/// backward, the taps are in reverse, which makes the input gradient at stride 1 a convolution like any other.
pub fn kernel(Geometry { inputs, outputs, .. }: Geometry, direction: Direction, kernel: &[f32]) -> Scratch {
    let taps = kernel.chunks(inputs * outputs);
    let each = if direction == Direction::Forward { len(inputs, outputs) } else { len(outputs, inputs) };
    let mut packed = Scratch::new(taps.len() * each);
    match direction {
        Direction::Forward => taps.zip(packed.chunks_mut(each)).for_each(|(tap, to)| rows(tap, outputs, to)),
        Direction::Backward => taps.rev().zip(packed.chunks_mut(each)).for_each(|(tap, to)| columns(tap, outputs, to)),
    }
    packed
}

/// Packs a matrix of this `width`.
pub fn rows(matrix: &[f32], width: usize, packed: &mut [f32]) {
    let (count, lines) = (matrix.len() / width, packed.as_chunks_mut::<STRIP>().0);
    for (row, values) in matrix.chunks(width).enumerate() {
        let (whole, rest) = values.as_chunks::<STRIP>();
        whole.iter().enumerate().for_each(|(strip, line)| lines[strip * count + row] = *line);
        if !rest.is_empty() {
            let line = &mut lines[whole.len() * count + row];
            *line = [0.0; STRIP];
            line[..rest.len()].copy_from_slice(rest);
        }
    }
}

/// Packs its transpose.
fn columns(matrix: &[f32], width: usize, packed: &mut [f32]) {
    for (rows, strip) in matrix.chunks(STRIP * width).zip(packed.chunks_mut(STRIP * width)) {
        let lines = strip.as_chunks_mut::<STRIP>().0;
        let (quads, done) = (rows.len() / width / 4, width / 4 * 4);
        for (group, rows) in rows.chunks_exact(4 * width).enumerate() {
            let [a, b, c, d] = std::array::from_fn(|row| rows[row * width..][..done].as_chunks::<4>().0);
            for ((((a, b), c), d), lines) in a.iter().zip(b).zip(c).zip(d).zip(lines.as_chunks_mut::<4>().0) {
                let block = f32x4::transpose([a, b, c, d].map(|part| f32x4::from_array(*part)));
                // By reference, since an array's own iterator goes through the stack.
                for (line, part) in lines.iter_mut().zip(&block) {
                    line.as_chunks_mut().0[group] = part.to_array();
                }
            }
        }
        for (column, line) in lines.iter_mut().enumerate().skip(if 4 * quads == STRIP { done } else { 0 }) {
            for (row, value) in line.iter_mut().enumerate().skip(if column < done { 4 * quads } else { 0 }) {
                *value = rows.get(row * width + column).copied().unwrap_or(0.0);
            }
        }
    }
}
